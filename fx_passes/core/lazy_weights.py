"""A matrix that takes no memory: its rows are made piece by piece, whenever an operator reads them.

A billion weights are 4 GB in float32. They stay in their checkpoint, or as integers with scales,
and a product widens only as many rows at a time as the processor's cache holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError

aten = torch.ops.aten
# Gives the rows at a slice, or at a tensor of indices.
ReadRows = Callable[[Any], Tensor]

PIECE_ELEMENTS = 1 << 20


class LazyWeight(Tensor):
    """`open_rows` is called for each operator, and what it gives is dropped afterwards."""

    open_rows: Callable[[], ReadRows]
    is_transposed: bool

    @staticmethod
    def __new__(
        cls: Any,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        open_rows: Callable[[], ReadRows],
        is_transposed: bool = False,
    ) -> Any:
        rows, width = shape
        strides = (1, rows) if is_transposed else (width, 1)
        self = compat.tensor_without_data(cls, shape, strides, dtype)
        self.open_rows, self.is_transposed = open_rows, is_transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> LazyWeight:
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = NotImplemented if kwargs else _without_widening(op, *args)
        if result is not NotImplemented:
            return result
        schema = compat.schema_of(op)
        if schema and schema.is_mutable and isinstance(args[0], cls):
            raise UncloneError(f"The model changes a large weight in place, with {op}.")
        args, kwargs = compat.pytree.tree_map_only(cls, in_memory, (args, kwargs or {}))
        return op(*args, **kwargs)

    def again(self, transposed: bool) -> LazyWeight:
        shape = tuple(self.shape)[:: -1 if transposed else 1]
        return LazyWeight(shape, self.dtype, self.open_rows, self.is_transposed != transposed)


def lazily(shape: tuple[int, ...], dtype: torch.dtype, open_rows: Callable[[], ReadRows]) -> Tensor:
    """A matrix of only one piece is simply made."""
    is_small = shape[0] * shape[1] <= PIECE_ELEMENTS
    return open_rows()(slice(None)) if is_small else LazyWeight(shape, dtype, open_rows)


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values and strides."""
    if not isinstance(tensor, LazyWeight):
        return tensor
    if tensor.is_transposed:
        return in_memory(tensor.again(transposed=True)).T
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for rows, piece in pieces(tensor):
        whole[rows] = piece
    return whole


def pieces(weight: Tensor, elements: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows of any tensor, as ordinary tensors of about so many elements."""
    is_lazy = isinstance(weight, LazyWeight) and not weight.is_transposed
    read = weight.open_rows() if is_lazy else in_memory(weight).__getitem__  # type: ignore[attr-defined]
    step = max(1, (elements or PIECE_ELEMENTS) * len(weight) // max(weight.numel(), 1))
    for start in range(0, len(weight), step):
        rows = slice(start, min(start + step, len(weight)))
        yield rows, read(rows)


def _without_widening(op: Any, *args: Any) -> Any:
    if op is aten.addmm.default and not isinstance(args[0], LazyWeight):
        product = _without_widening(aten.mm.default, *args[1:])
        return product if product is NotImplemented else product.add_(args[0])
    weight, *rest = args
    if not isinstance(weight, LazyWeight):
        return _product(*args) if op is aten.mm.default else NotImplemented
    if op in (aten.detach.default, aten.alias.default, aten.t.default):
        return weight.again(transposed=op is aten.t.default)
    if op is aten.transpose.int:
        return weight.again(transposed=(rest[0] - rest[1]) % 2 == 1)
    if op is aten.embedding.default and not weight.is_transposed:
        if bool((rest[0] < 0).any()):
            raise IndexError("index out of range in self")
        return weight.open_rows()(rest[0].flatten()).view(*rest[0].shape, weight.shape[1])
    if op is aten.slice.Tensor and rest[:1] == [0] and len(rest) > 2 and not weight.is_transposed:
        return weight.open_rows()(slice(*rest[1:]))
    return NotImplemented


def _product(x: Tensor, weight: LazyWeight) -> Tensor:
    if weight.is_transposed:
        result = x.new_empty(len(x), weight.shape[1])
        for rows, piece in pieces(weight.again(transposed=True)):
            torch.mm(x, piece.T, out=result[:, rows])
        return result
    result = x.new_zeros(len(x), weight.shape[1])
    for rows, piece in pieces(weight):
        result.addmm_(x[:, rows], piece)
    return result
