"""Moves a slice of a row-wise result up, so that the other rows are never computed."""

from __future__ import annotations

import heapq
from collections.abc import Callable

from torch.fx import Node

from unclone.fx_passes.core import ops, origin, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.rules import row_wise
from unclone.fx_passes.rules.broadcasts import broadcast_source
from unclone.fx_passes.rules.row_wise import Steps

_REASON = "only the rows that it takes are computed"

Take = Callable[[Builder, Node, int], Node]


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def slice_early(rewriter: Rewriter) -> None:
    for node in reversed(list(rewriter.calls("slice", "select", "index_select"))):
        if not node.users or not shapes.value(ops.first(node)).dim():
            continue
        source = ops.first(node)
        dim = ops.arguments(node)["dim"] % shapes.value(source).dim()
        kept = 1 if ops.kind(node) == "select" else shapes.value(node).shape[dim]
        most = shapes.upper_bound(shapes.value(source).shape[dim])
        if not isinstance(kept, int) or not 0 < 2 * kept <= most:
            continue
        region = _only_for(rewriter, node, dim)
        if not any(ops.kind(member) in row_wise.PRODUCTS for member in region):
            continue
        build = rewriter.before(node)
        rows = _rebuilt(rewriter, build, region, _taker(node))[source]
        part = build(aten.squeeze.dim, rows, dim) if ops.kind(node) == "select" else rows
        rewriter.replace(node, build.laid_out_like(part, node), "rewritten", _REASON)
        # It still is that operator, for `keep_portable` and the search for a fault.
        origin.inherit(rows, source)


def _taker(node: Node) -> Take:
    """Does to another tensor and dimension what `node` does, but keeps that dimension."""
    rest = list(ops.arguments(node).values())[2:]
    if ops.kind(node) != "select":
        return lambda build, whole, dim: build(node.target, whole, dim, *rest)
    return lambda build, whole, dim: build(
        aten.unsqueeze.default, build(node.target, whole, dim, *rest), dim
    )


def _only_for(rewriter: Rewriter, taker: Node, dim: int) -> dict[Node, tuple[int, Steps]]:
    """The operators of which nothing but the taken rows is ever read, last first."""
    region: dict[Node, tuple[int, Steps]] = {}
    wanted: dict[Node, set[int | None]] = {ops.first(taker): {dim}}
    order = {node: -position for position, node in enumerate(rewriter.graph.nodes)}
    pending = [(order[ops.first(taker)], ops.first(taker))]
    while pending:
        _, node = heapq.heappop(pending)
        (own, *others) = wanted[node]
        if own is None or others or not all(u is taker or u in region for u in node.users):
            continue
        is_stable = all(rewriter.stays_valid(n, node) for n in (node, *node.all_input_nodes))
        steps = row_wise.steps_of(rewriter, node, own) if is_stable else None
        if not steps:
            continue
        region[node] = own, steps
        for position, argument in enumerate(node.args):
            for operand in ops.nodes_in(argument):
                if operand not in wanted:
                    heapq.heappush(pending, (order[operand], operand))
                wanted.setdefault(operand, set()).add(steps.get(position))
    return region


def _rebuilt(
    rewriter: Rewriter, build: Builder, region: dict[Node, tuple[int, Steps]], take: Take
) -> dict[Node, Node]:
    new: dict[Node, Node] = {}
    parts: dict[tuple[Node, int], Node] = {}

    def part(whole: Node, dim: int) -> Node:
        if whole not in new and (whole, dim) not in parts:
            parts[whole, dim] = take(build, whole, dim)
        return new.get(whole) or parts[whole, dim]

    for node, (dim, steps) in reversed(region.items()):
        args = list(node.args)
        for position, along in steps.items():
            (operand,) = ops.nodes_in(args[position])
            is_mask = ops.kind(node) == "scaled_dot_product_attention" and position
            args[position] = (
                broadcast_source(rewriter, operand) if is_mask else part(operand, along)
            )
        if ops.kind(node) in ops.RESHAPES:
            (source,) = ops.nodes_in(args[0])
            sizes = list(shapes.value(node).shape)
            sizes[dim] = shapes.value(source).shape[steps[0]]
            new[node] = build(aten.reshape.default, source, shapes.view_sizes(sizes))
        else:
            new[node] = build(node.target, *args, **node.kwargs)
        origin.inherit(new[node], node)
    return new
