"""Takes a slice before the operators, not after: `linear(x)[:, -1:]` is `linear(x[:, -1:])`."""

from __future__ import annotations

from collections import Counter
from functools import cache

from torch.fx import Node

from unclone.fx_passes.copies import row_wise
from unclone.fx_passes.copies.broadcasts import broadcast_source
from unclone.fx_passes.core import ops, origin, shapes, walker
from unclone.fx_passes.core.axes import Feed
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.facts import Axes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "only the rows that it takes are computed"

# For each operator, the dimension along which it is sliced, and the operands that feed that.
_Sliced = dict[Node, tuple[int, list[Feed]]]


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def slice_early(rewriter: Rewriter) -> None:
    for node in reversed(list(rewriter.calls("slice", "select", "index_select"))):
        if not node.users or not shapes.value(ops.first(node)).dim():
            continue
        source = ops.first(node)
        dim = ops.arguments(node)["dim"] % shapes.value(source).dim()
        kept = 1 if ops.kind(node) == "select" else shapes.value(node).shape[dim]
        most = shapes.upper_bound(shapes.value(source).shape[dim])
        if not isinstance(kept, int) or not 0 < 2 * kept <= most or len(source.users) > 1:
            continue
        region = _only_for(rewriter, node, dim)
        if not any(ops.facts_of(member).axes is Axes.PRODUCT for member in region):
            continue
        build = rewriter.before(node)
        rows = _rebuilt(rewriter, build, region, node)[source]
        part = build(aten.squeeze.dim, rows, dim) if ops.kind(node) == "select" else rows
        rewriter.replace(node, build.laid_out_like(part, node), "rewritten", _REASON)
        # `keep_portable` and the search for a fault must still find the operator by its name.
        origin.inherit(rows, source)


def _only_for(rewriter: Rewriter, taker: Node, dim: int) -> _Sliced:
    """The operators of which nothing but the taken rows is ever read, last first."""
    region: _Sliced = {}
    # The dimensions along which each value's readers want it sliced. None stands for the whole.
    wanted: dict[Node, set[int | None]] = {ops.first(taker): {dim}}

    def admits(node: Node) -> bool:
        own, *others = wanted[node]
        if own is None or others or not (feeds := row_wise.feeding(rewriter, node, own)):
            return False
        region[node] = own, feeds
        whole = Counter(ops.nodes_in([node.args, node.kwargs])) - Counter(
            feed.operand for feed in feeds
        )
        for operand, axis in [*((f.operand, f.axis) for f in feeds), *dict.fromkeys(whole).items()]:
            wanted.setdefault(operand, set()).add(axis)
        return True

    walker.grow(rewriter, ops.first(taker), admits)
    return region


def _rebuilt(rewriter: Rewriter, build: Builder, region: _Sliced, taker: Node) -> dict[Node, Node]:
    @cache
    def part(whole: Node, dim: int) -> Node:
        """What `taker` would take of this tensor and dimension, which is kept."""
        taken = build(taker.target, whole, dim, *list(ops.arguments(taker).values())[2:])
        return build(aten.unsqueeze.default, taken, dim) if ops.kind(taker) == "select" else taken

    new: dict[Node, Node] = {}
    for node, (dim, feeds) in reversed(region.items()):
        changed = {f.argument: part(f.operand, f.axis) for f in feeds if f.operand not in new}
        if ops.kind(node) in ops.RESHAPES:
            source, sizes = changed.get("self") or new[ops.first(node)], [*shapes.value(node).shape]
            sizes[dim] = shapes.value(source).shape[feeds[0].axis]
            new[node] = build(aten.reshape.default, source, shapes.view_sizes(sizes))
            origin.inherit(new[node], node)
            continue
        if ops.schema(node) and (mask := ops.arguments(node).get("attn_mask")):
            if not shapes.equal((1, *shapes.value(mask).shape)[-2], 1):
                changed["attn_mask"] = broadcast_source(rewriter, mask)
        new[node] = walker.rebuild(build, node, new, **changed)
    return new
