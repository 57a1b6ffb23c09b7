"""Questions about shapes and layouts, answered for every allowed size and without a guard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    optimization_hint,
    statically_known_true,
)

from unclone.fx_passes.core import size_bounds

Size = int | torch.SymInt
CHANNELS_LAST = [0, 2, 3, 1]


def value(node: Node) -> Tensor:
    return node.meta["val"]


def results(node: Node) -> list[Tensor]:
    """The tensors that a node yields, whether it has one or several."""
    found = node.meta.get("val")
    found = found if isinstance(found, (list, tuple)) else [found]
    return [result for result in found if isinstance(result, Tensor)]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def fake_like(
    model: Tensor, shape: Sequence[Any], order: Sequence[int], dtype: Any = None
) -> Tensor:
    with model.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_permuted(list(shape), list(order), dtype=dtype or model.dtype)


def scalar(argument: Any) -> Any:
    """A constant or symbolic scalar argument's value."""
    return argument.meta["val"] if isinstance(argument, Node) else argument


def equal(a: Size, b: Size) -> bool:
    return statically_known_true(a == b)


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(equal(x, y) for x, y in zip(a, b, strict=True))


def expression(size: Size) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def written_alike(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """`same_sizes` by adding and multiplying alone, which is all that the checker can follow."""
    pairs = (map(expression, pair) for pair in zip(a, b, strict=True))
    return len(a) == len(b) and all(x == y or sympy.expand(x - y) == 0 for x, y in pairs)


def agree_by_chance(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two shapes are the same for the example inputs, but not for all."""
    at_example = [[s if isinstance(s, int) else s.node.hint for s in shape] for shape in (a, b)]
    return at_example[0] == at_example[1] and not same_sizes(a, b)


def is_static(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)


def is_data_dependent(tensor: Tensor) -> bool:
    return has_free_unbacked_symbols(tensor)


def may_be_zero(size: Size) -> bool:
    """Whether it depends on data, which may select nothing."""
    is_from_data = not isinstance(size, int) and has_free_unbacked_symbols(size)
    return is_from_data and not statically_known_true(size > 0)


def same_stride(a: Size, b: Size) -> bool:
    """Torch writes max(1, size) into strides, which matters only when there is no element."""
    if equal(a, b):
        return True
    if isinstance(a, int) and isinstance(b, int):
        return False
    one, other = (_without_floors(stride) for stride in (a, b))
    return bool(sympy.expand(one - other) == 0)


def _without_floors(stride: Size) -> sympy.Expr:
    return expression(stride).replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
        lambda part: part.args[1] if part.args[0] == 1 else part.args[0],
    )


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether tensors of one shape hold each element at the same place."""
    return (is_contiguous(a) and is_contiguous(b)) or all(
        equal(size, 1) or same_stride(x, y)
        for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is packed with its dimensions in this order, outermost first."""
    expected: Size = 1
    for dim in reversed(order):
        size = tensor.shape[dim]
        if equal(size, 1):
            continue
        if not same_stride(tensor.stride(dim), expected):
            return False
        expected = expected * size
    return True


def is_contiguous(tensor: Tensor) -> bool:
    return is_dense(tensor, range(tensor.dim()))


def is_standard(tensor: Tensor) -> bool:
    """Whether the runtime has this layout."""
    return is_contiguous(tensor) or (tensor.dim() == 4 and is_dense(tensor, CHANNELS_LAST))


def _at_example(stride: Size) -> int:
    """Good for sorting strides, and for nothing else: different sizes may agree at one point."""
    if isinstance(stride, int):
        return stride
    return optimization_hint(stride, fallback=8191)


def dim_order(tensor: Tensor) -> list[int]:
    if is_contiguous(tensor):
        return list(range(tensor.dim()))
    if tensor.dim() == 4 and is_dense(tensor, CHANNELS_LAST):
        return list(CHANNELS_LAST)
    strides = [_at_example(stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def is_bounded(size: Size) -> bool:
    symbol: Any = None if isinstance(size, int) else size.node
    return symbol is None or bool(symbol.shape_env.bound_sympy(symbol.expr).upper.is_Integer)


def has_a_limit(size: Size) -> bool:
    """Whether `upper_bound` holds for it. An input's size without a maximum has the example's."""
    if isinstance(size, int) or not has_free_unbacked_symbols(size):
        return True
    largest = size_bounds.largest(size)
    return largest is not None and largest <= size_bounds.MOST_OF_A_SIZE


def upper_bound(size: Size) -> int:
    if isinstance(size, int):
        return size
    largest = size_bounds.largest(size)
    return int(size.node.hint or 0) if largest is None else largest


def nbytes(node: Node) -> int:
    """The bytes of a node's results, at the largest allowed size."""
    return sum(math.prod(map(upper_bound, t.shape)) * t.element_size() for t in results(node))


def view_sizes(shape: Sequence[Size]) -> list[int] | None:
    """The shape as plain integers with -1 for a dynamic size, or None if that is ambiguous."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    ambiguous = sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes)
    return None if ambiguous else sizes


def moves_no_data(shape: Sequence[Size], permutation: Sequence[int]) -> bool:
    """Whether a permutation only moves dimensions of size 1."""
    order = [dim % len(shape) for dim in permutation if not equal(shape[dim], 1)]
    return order == sorted(order)
