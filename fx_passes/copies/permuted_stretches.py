"""Cancels permutes across the operators between them, such as a rotary embedding's."""

from __future__ import annotations

from functools import partial

from torch.fx import Node

from unclone.fx_passes.core import axes, ops, shapes, walker
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.facts import Axes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# Copies that work in any order of dimensions, once their `dim` is renumbered.
_COPIES = (Axes.SAME, Axes.ALONG_DIM, Axes.JOIN)


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def cancel_permutes_across(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*ops.PERMUTES):
        order = ops.permutation(node)
        if shapes.moves_no_data(shapes.value(ops.first(node)).shape, order):
            continue
        # The result becomes contiguous, which only a reshape is sure not to notice.
        if len(ops.first(node).users) > 1 or any(ops.kind(user) != "view" for user in node.users):
            continue
        admits = partial(_takes_any_order, len(order))
        stretch, operands = walker.grow(rewriter, ops.first(node), admits)
        operands = list(filter(shapes.is_tensor, operands))
        if not stretch or not all(_is_free(rewriter, operand, order) for operand in operands):
            continue
        build = rewriter.before(node)
        new = {operand: _permuted(build, operand, order) for operand in operands}
        for member in stretch:
            dim = ops.arguments(member).get("dim")
            changed = {} if dim is None else {"dim": order.index(dim % len(order))}
            new[member] = walker.rebuild(build, member, new, **changed)
        result = new[ops.first(node)]
        for view in list(node.users):
            sizes = list(ops.arguments(view).values())[1]
            again = rewriter.before(view)(aten.reshape.default, result, sizes)
            rewriter.replace(view, again, "rewritten", "the permutes before it cancel")


def _takes_any_order(rank: int, node: Node) -> bool:
    known = ops.facts_of(node)
    if not shapes.is_tensor(node) or shapes.value(node).dim() != rank:
        return False
    if not known.elementwise and not (known.copy and known.axes in _COPIES):
        return False
    keeps_axes = known.elementwise or any(axes.feeding(node, axis) for axis in range(rank))
    return keeps_axes and ops.arguments(node).get("memory_format") is None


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
    # A tensor without dimensions counts for less in type promotion, so it must not get any.
    if not tensor.dim():
        return source
    shape = [1] * (len(order) - tensor.dim()) + list(tensor.shape)
    return build(aten.reshape.default, source, shapes.view_sizes([shape[dim] for dim in order]))
