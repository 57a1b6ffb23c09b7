"""Checks a call's arguments. ExecuTorch's bindings accept any tensor that has few enough bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from unclone.backends import pte
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core.errors import UncloneError


class TensorArgument:
    """One tensor input of a method."""

    def __init__(self, label: str, described: pte.Tensor, donated: bool) -> None:
        self.label, self.donated = label, donated
        self._described = described
        self._dtype = getattr(torch, described.dtype)
        in_order = described.dim_order == tuple(range(len(described.shape)))
        self._order = None if in_order else described.dim_order

    def prepare(self, value: Any) -> Tensor:
        """A plain tensor whose bytes are as the method expects: `value`'s own if donated."""
        if not isinstance(value, Tensor):
            raise UncloneError(f"{self.label} must be a tensor, not {type(value).__name__}.")
        if not value.is_cpu or value.layout != torch.strided:
            raise UncloneError(f"{self.label} must be a dense tensor on the CPU.")
        if value.dtype != self._dtype:
            raise UncloneError(
                f"{self.label} is {value.dtype}, but the method takes {self._dtype}. "
                f"Convert it with .to({self._dtype})."
            )
        if value.shape != self._described.shape:
            self._require_within_bounds(value.shape)
        if value.requires_grad and self.donated:
            raise UncloneError(f"{self.label} is donated but requires grad. Pass .detach() of it.")
        if type(value) is not Tensor or value.requires_grad:
            value = self._plain(value)
        ordered = value if self._order is None else value.permute(self._order)
        if ordered.is_contiguous() and not (value.is_conj() or value.is_neg()):
            return value
        order = self._described.dim_order
        if self.donated:
            raise UncloneError(
                f"{self.label} is donated, so it cannot be copied, but it has strides "
                f"{list(value.stride())} where the method needs dense memory in dim order "
                f"{list(order)}. Allocate it in that layout, or lower without donating it."
            )
        return torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)

    def _plain(self, value: Tensor) -> Tensor:
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise UncloneError(
                f"{self.label} is a {type(value).__name__}, whose memory the runtime cannot read. "
                "Pass a plain tensor."
            )
        return value.detach().as_subclass(Tensor)

    def _require_within_bounds(self, shape: torch.Size) -> None:
        bounds, dynamic = self._described.shape, self._described.dynamic
        fits = len(shape) == len(bounds) and all(a <= b for a, b in zip(shape, bounds, strict=True))
        if not (dynamic and fits):
            raise UncloneError(
                f"{self.label} has shape {list(shape)}, but the method takes "
                f"{'at most ' if dynamic else ''}{list(bounds)}."
            )


class ConstantArgument:
    """An input that is not a tensor: its value was fixed at export."""

    donated = False

    def __init__(self, label: str, value: Any, in_file: Any) -> None:
        # `value` and `in_file` differ for a string, which the file records as None.
        self.label, self._value, self._in_file = label, value, in_file

    def prepare(self, value: Any) -> Any:
        # The runtime lets floats differ by 1e-4, and then computes with the exported one.
        both_nan = isinstance(value, float) and value != value and self._value != self._value
        if isinstance(value, Tensor) or not (value == self._value or both_nan):
            raise UncloneError(
                f"{self.label} was fixed at {self._value!r} when the program was exported. "
                "Pass that value, or export again with the argument as a tensor."
            )
        return self._in_file


def why_sizes_are_wrong(
    conditions: Iterable[str], inputs: Sequence[Any], names: Sequence[str]
) -> str | None:
    """The first of these `size_conditions` that the flat inputs break, and the shapes they have."""
    shapes = [list(one.shape) if isinstance(one, Tensor) else one for one in inputs]
    for condition in conditions:
        if not size_conditions.holds(condition, shapes):
            needed = size_conditions.in_words(condition, names)
            return f"it needs {needed}, and gets {dict(zip(names, shapes, strict=True))}"
    return None
