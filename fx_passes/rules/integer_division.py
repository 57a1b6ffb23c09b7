"""Integer `%` and its relatives, in terms of floor division, which the runtime gets right.

The runtime's `remainder` takes the dividend's sign, as C does, where Python takes the divisor's.
Its `fmod` and its truncating division go through a double, which cannot hold every int64.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_WRONG_SIGN = "the runtime's kernel gives a negative operand's remainder the wrong sign"
_ROUNDED = "the runtime's kernel rounds integers above 2**53"


@rule(Dialect.EDGE, exact=True)
def divide_by_flooring(rewriter: Rewriter) -> None:
    for node in rewriter.calls("remainder", "fmod", "div"):
        if not shapes.is_tensor(node):
            continue
        dtype = shapes.value(node).dtype
        if ops.kind(node) == "remainder" and dtype in _SIGNED:
            _replace(rewriter, node, _remainder(rewriter, node), _WRONG_SIGN)
        elif dtype == torch.int64 and ops.arguments(node).get("rounding_mode") != "floor":
            _replace(rewriter, node, _truncated(rewriter, node), _ROUNDED)
    for node in rewriter.calls("mod"):
        _remainder_of_numbers(rewriter, node)


def _replace(rewriter: Rewriter, node: Node, new: Node, reason: str) -> None:
    if not shapes.same_layout(shapes.value(new), shapes.value(node)):
        new = rewriter.clone(new, node)
    rewriter.replace(node, new, "rewritten", reason)


def _operands(rewriter: Rewriter, node: Node) -> list[Node]:
    """As tensors of the result's dtype."""
    dtype = shapes.value(node).dtype
    return [rewriter.as_tensor(operand, dtype, node) for operand in node.args[:2]]


def _left_over(build: Builder, dividend: Node, divisor: Node, quotient: Node) -> Node:
    return build(aten.sub.Tensor, dividend, build(aten.mul.Tensor, quotient, divisor))


def _floored(build: Builder, dividend: Node, divisor: Node) -> Node:
    return build(aten.div.Tensor_mode, dividend, divisor, rounding_mode="floor")


def _remainder(rewriter: Rewriter, node: Node) -> Node:
    build, number = rewriter.before(node), node.args[1]
    if isinstance(number, int) and number > 0 and number.bit_count() == 1:
        dividend = rewriter.as_tensor(node.args[0], shapes.value(node).dtype, node)
        return build(aten.bitwise_and.Scalar, dividend, number - 1)
    dividend, divisor = _operands(rewriter, node)
    return _left_over(build, dividend, divisor, _floored(build, dividend, divisor))


def _truncated(rewriter: Rewriter, node: Node) -> Node:
    """Truncating gives one more than flooring where the quotient is negative and not whole."""
    build = rewriter.before(node)
    dividend, divisor = _operands(rewriter, node)
    floored = _floored(build, dividend, divisor)
    is_inexact = build(aten.ne.Tensor, build(aten.mul.Tensor, floored, divisor), dividend)
    is_low = build(aten.logical_and.default, build(aten.lt.Scalar, floored, 0), is_inexact)
    quotient = build(aten.add.Tensor, floored, rewriter.as_tensor(is_low, torch.int64, node))
    return quotient if ops.kind(node) == "div" else _left_over(build, dividend, divisor, quotient)


def _remainder_of_numbers(rewriter: Rewriter, node: Node) -> None:
    """`%` between sizes, or numbers that are read from tensors, has the same fault.

    `(a % b + b) % b` is right with either sign rule, and tracing still knows its bounds.
    """
    if all(statically_known_true(shapes.scalar(number) >= 0) for number in node.args):
        return
    build, divisor = rewriter.before(node), node.args[1]
    shifted = build(operator.add, build(operator.mod, *node.args), divisor)
    node.update_arg(0, shifted)
    rewriter.note(node, "rewritten", _WRONG_SIGN)
