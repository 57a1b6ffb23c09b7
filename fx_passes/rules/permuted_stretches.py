"""Cancels permutes across the operators between them, such as a rotary embedding's."""

from __future__ import annotations

import heapq

from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import ops, origin, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_ANY_ORDER = ops.ELEMENTWISE | {"_to_copy"}
_ALONG_A_DIM = ("slice", "cat")


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def cancel_permutes_across(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*ops.PERMUTES):
        order = ops.permutation(node)
        if shapes.moves_no_data(shapes.value(ops.first(node)).shape, order):
            continue
        # Its users must not mind that it becomes contiguous.
        if not all(ops.kind(user) == "view" for user in node.users):
            continue
        stretch, operands = _stretch_before(rewriter, node)
        if not stretch or not all(_is_free(rewriter, operand, order) for operand in operands):
            continue
        build = rewriter.before(node)
        new = {operand: _permuted(build, operand, order) for operand in operands}
        for member in reversed(stretch):
            new[member] = _reordered(build, member, order, new)
        result = new[ops.first(node)]
        for view in list(node.users):
            sizes = list(ops.arguments(view).values())[1]
            again = rewriter.before(view)(aten.reshape.default, result, sizes)
            rewriter.replace(view, again, "rewritten", "the permutes before it cancel")


def _stretch_before(rewriter: Rewriter, permute: Node) -> tuple[list[Node], list[Node]]:
    """The operators that lead only to `permute`, last first, and the tensors that they read."""
    stretch: list[Node] = []
    operands: list[Node] = []
    seen, pending = {ops.first(permute)}, [_Latest(ops.first(permute))]
    while pending:
        node = heapq.heappop(pending).node
        is_private = all(user is permute or user in stretch for user in node.users)
        if not is_private or not _takes_any_order(rewriter, node, shapes.value(permute).dim()):
            operands.append(node)
            continue
        stretch.append(node)
        for operand in filter(shapes.is_tensor, node.all_input_nodes):
            if operand not in seen:
                seen.add(operand)
                heapq.heappush(pending, _Latest(operand))
    return stretch, operands


class _Latest:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: _Latest) -> bool:
        return self.node > other.node


def _takes_any_order(rewriter: Rewriter, node: Node, rank: int) -> bool:
    if ops.kind(node) not in (*_ANY_ORDER, *_ALONG_A_DIM) or not shapes.is_tensor(node):
        return False
    if ops.written(node) or ops.arguments(node).get("memory_format") is not None:
        return False
    if ops.kind(node) == "cat" and any(shapes.value(n).dim() != rank for n in node.all_input_nodes):
        return False
    is_stable = all(rewriter.stays_valid(n, node) for n in (node, *node.all_input_nodes))
    return is_stable and shapes.value(node).dim() == rank


def _behind(operand: Node, order: list[int]) -> tuple[Node, list[int]]:
    """What has to be permuted, and how, to give `operand` in this order."""
    if ops.kind(operand) in ops.PERMUTES and shapes.value(operand).dim() == len(order):
        inner = ops.permutation(operand)
        return ops.first(operand), [inner[dim] for dim in order]
    return operand, order


def _is_free(rewriter: Rewriter, operand: Node, order: list[int]) -> bool:
    source, order = _behind(operand, order)
    tensor = shapes.value(source)
    shape = [1] * (len(order) - tensor.dim()) + list(tensor.shape)
    is_plain = shapes.is_contiguous(tensor) and shapes.view_sizes(shape) is not None
    return is_plain and shapes.moves_no_data(shape, order) and rewriter.stays_valid(source, operand)


def _permuted(build: Builder, operand: Node, order: list[int]) -> Node:
    source, order = _behind(operand, order)
    tensor = shapes.value(source)
    # With dimensions, it would count for more in type promotion.
    if not tensor.dim():
        return source
    shape = [1] * (len(order) - tensor.dim()) + list(tensor.shape)
    return build(aten.reshape.default, source, shapes.view_sizes([shape[dim] for dim in order]))


def _reordered(build: Builder, node: Node, order: list[int], new: dict[Node, Node]) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: new.get(operand, operand))
    if ops.kind(node) in _ALONG_A_DIM:
        _, dim, *rest = ops.arguments(node).values()
        args, kwargs = (args[0], order.index(dim % len(order)), *rest), {}
    result = build(node.target, *args, **kwargs)
    origin.inherit(result, node)
    return result
