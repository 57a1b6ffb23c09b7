"""Integer arithmetic that the runtime gets wrong, in terms of what it gets right.

Its `remainder` takes the dividend's sign, as C does, where Python takes the divisor's. Its `fmod`,
`pow`, rounding and truncating division go through a double, which cannot hold every int64.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.size_bounds import is_at_least

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_EXPONENT_BITS = 6
_WRONG_SIGN = "the runtime's kernel gives a negative operand's remainder the wrong sign"
_ROUNDED = "the runtime's kernel rounds integers above 2**53"


@rule(Dialect.EDGE, exact=True)
def divide_by_flooring(rewriter: Rewriter) -> None:
    for node in rewriter.calls("remainder", "fmod", "div"):
        if not shapes.is_tensor(node):
            continue
        dtype = shapes.value(node).dtype
        if ops.kind(node) == "remainder" and dtype in _SIGNED:
            rewriter.repair(node, _remainder(rewriter, node), _WRONG_SIGN)
        elif dtype == torch.int64 and ops.arguments(node).get("rounding_mode") != "floor":
            rewriter.repair(node, _truncated(rewriter, node), _ROUNDED)
    for node in rewriter.calls("mod"):
        _remainder_of_numbers(rewriter, node)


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
    if all(is_at_least(shapes.scalar(number), 0) for number in node.args):
        return
    build, divisor = rewriter.before(node), node.args[1]
    shifted = build(operator.add, build(operator.mod, *node.args), divisor)
    node.update_arg(0, shifted)
    rewriter.note(node, "rewritten", _WRONG_SIGN)


@rule(Dialect.EDGE, exact=True)
def leave_integers_unrounded(rewriter: Rewriter) -> None:
    for node in rewriter.calls("ceil", "floor", "trunc"):
        if shapes.is_tensor(node) and shapes.value(node).dtype == torch.int64:
            rewriter.repair(node, rewriter.clone(ops.first(node), node), _ROUNDED)


@rule(Dialect.EDGE, exact=True)
def count_in_whole_steps(rewriter: Rewriter) -> None:
    """For integers, PyTorch truncates a range's start and step, and the kernel each element."""
    for node in rewriter.calls("arange"):
        args, result = ops.arguments(node), shapes.value(node)
        start, step = args.get("start", 0), args.get("step", 1)
        if result.is_floating_point() or ops.nodes_in(node.args) or not (start % 1 or step % 1):
            continue
        build = rewriter.before(node)
        counted = build(aten.arange.start_step, 0, result.shape[0], dtype=result.dtype)
        whole = build(aten.add.Scalar, build(aten.mul.Scalar, counted, int(step)), int(start))
        rewriter.repair(node, whole, "the runtime's kernel would step by fractions")


@rule(Dialect.EDGE, exact=True)
def multiply_out_powers(rewriter: Rewriter) -> None:
    for node in rewriter.calls("pow"):
        if not shapes.is_tensor(node) or shapes.value(node).dtype not in _SIGNED:
            continue
        base, exponent = node.args
        # A double holds every power of two.
        if not (isinstance(base, int) and base.bit_count() == 1) and exponent not in (0, 1):
            rewriter.repair(node, _power(rewriter, node), _ROUNDED)


def _power(rewriter: Rewriter, node: Node) -> Node:
    """The product of the base's repeated squares, one for each set bit of the exponent."""
    build, number = rewriter.before(node), node.args[1]
    multiply = functools.partial(build, aten.mul.Tensor)
    base, exponent = _operands(rewriter, node)
    squares = [base]
    while len(squares) < (number.bit_length() if isinstance(number, int) else _EXPONENT_BITS):
        squares.append(multiply(squares[-1], squares[-1]))
    if isinstance(number, int):
        return functools.reduce(multiply, (x for bit, x in enumerate(squares) if number >> bit & 1))

    def has_none_of(bits: int) -> Node:
        return build(aten.eq.Scalar, build(aten.bitwise_and.Scalar, exponent, bits), 0)

    one = build.full([], 1, shapes.value(node).dtype)
    factors = [build(aten.where.self, has_none_of(1 << n), one, x) for n, x in enumerate(squares)]
    # With a negative or a larger exponent, a result that fits is -1, 0 or 1.
    others = build(aten.pow.Tensor_Tensor, base, exponent)
    others = build(aten.where.self, build(aten.eq.Scalar, base, 0), base, others)
    product = functools.reduce(multiply, factors)
    return build(aten.where.self, has_none_of(-1 << _EXPONENT_BITS), product, others)
