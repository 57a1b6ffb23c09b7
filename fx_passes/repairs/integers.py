"""Integer arithmetic that the runtime gets wrong, in terms of what it gets right.

Its `remainder` takes the dividend's sign, as C does, where Python takes the divisor's. Its `fmod`,
`pow`, rounding and truncating division go through a double, which cannot hold every int64.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor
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
        build, dtype, divisor = rewriter.before(node), shapes.value(node).dtype, node.args[1]
        if ops.kind(node) == "remainder" and dtype in _SIGNED:
            if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
                new = build(aten.bitwise_and.Scalar, build.cast(node.args[0], dtype), divisor - 1)
            else:
                new = build.trace(lambda a, b: a - a // b * b, *_operands(build, node))
            rewriter.repair(node, new, _WRONG_SIGN)
        elif dtype == torch.int64 and ops.arguments(node).get("rounding_mode") != "floor":
            function = _truncated if ops.kind(node) == "div" else _fmod
            rewriter.repair(node, build.trace(function, *_operands(build, node)), _ROUNDED)
    for node in rewriter.calls("mod"):
        _remainder_of_numbers(rewriter, node)


def _operands(build: Builder, node: Node) -> list[Node]:
    """As tensors of the result's dtype."""
    return [build.cast(operand, shapes.value(node).dtype) for operand in node.args[:2]]


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    """Truncating gives one more than flooring where the quotient is negative and not whole."""
    floored = a // b
    is_inexact = floored * b != a
    return floored + (floored < 0).logical_and(is_inexact).to(torch.int64)


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    return a - _truncated(a, b) * b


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
        whole = build.trace(lambda n, a, b: a + n * b, counted, int(start), int(step))
        rewriter.repair(node, whole, "the runtime's kernel would step by fractions")


@rule(Dialect.EDGE, exact=True)
def multiply_out_powers(rewriter: Rewriter) -> None:
    for node in rewriter.calls("pow"):
        if not shapes.is_tensor(node) or shapes.value(node).dtype not in _SIGNED:
            continue
        base, exponent = node.args
        # A double holds every power of two.
        if not (isinstance(base, int) and base.bit_count() == 1) and exponent not in (0, 1):
            build, number = rewriter.before(node), exponent if isinstance(exponent, int) else None
            rewriter.repair(node, build.trace(_power, *_operands(build, node), number), _ROUNDED)


def _power(base: Tensor, exponent: Tensor, number: int | None) -> Tensor:
    """The product of the base's repeated squares, one for each set bit of the exponent.

    `number` is the exponent, if that is known at export.
    """
    squares = [base]
    while len(squares) < (_EXPONENT_BITS if number is None else number.bit_length()):
        squares.append(squares[-1] * squares[-1])
    if number is not None:
        return functools.reduce(torch.mul, (x for n, x in enumerate(squares) if number >> n & 1))
    one = base.new_full([], 1)
    factors = [torch.where((exponent & 1 << n) == 0, one, x) for n, x in enumerate(squares)]
    # With a negative or a larger exponent, a result that fits is -1, 0 or 1.
    others = base**exponent
    others = torch.where(base == 0, base, others)
    product = functools.reduce(torch.mul, factors)
    return torch.where((exponent & -1 << _EXPONENT_BITS) == 0, product, others)
