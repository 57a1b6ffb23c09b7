"""Checks a call's arguments. ExecuTorch's bindings accept any tensor that has few enough bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends import pte
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.core.errors import UncloneError

_MOST_REMEMBERED_SHAPES = 4096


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


class ShapeRules:
    """Which dimensions are fixed, bounded or tied together. A .pte keeps only upper bounds."""

    def __init__(
        self, program: ExportedProgram, labels: Sequence[str], declared: dict[Any, Any]
    ) -> None:
        self._labels = labels
        self._ranges = {**program.range_constraints, **declared}
        self._shapes = {
            position: [
                s.node.expr if isinstance(s, torch.SymInt) else sympy.Integer(s) for s in fake.shape
            ]
            for position, fake in enumerate(user_inputs(program)[: len(labels)])
            if isinstance(fake, Tensor)
        }
        self._accepted: set[tuple[torch.Size, ...]] = set()

    def require(self, inputs: Sequence[Any]) -> None:
        shapes = tuple(inputs[position].shape for position in self._shapes)
        if shapes in self._accepted:
            return
        dimensions = [
            (f"Dimension {dim} of {self._labels[position]}", rule, size)
            for position, rules in self._shapes.items()
            for dim, (rule, size) in enumerate(zip(rules, inputs[position].shape, strict=True))
        ]
        known: dict[sympy.Symbol, int] = {}
        for label, rule, size in sorted(dimensions, key=lambda entry: not entry[1].is_Symbol):
            needed = rule.subs(known)
            if needed.is_Integer and needed != size:
                raise UncloneError(f"{label} is {size}, but with these inputs it must be {needed}.")
            if len(needed.free_symbols) != 1:
                continue
            (symbol,) = needed.free_symbols
            roots = [size] if needed.is_Symbol else sympy.solve(needed - size, symbol)
            # Export writes "at least 2" for any size, and itself accepts 0 and 1.
            least = self._ranges[symbol].lower if symbol in self._ranges else 0
            if not roots or roots[0] % 1 or (least > 2 and roots[0] < least):
                raise UncloneError(f"{label} is {size}, which the exported program does not allow.")
            known[symbol] = int(roots[0])
        if len(self._accepted) < _MOST_REMEMBERED_SHAPES:
            self._accepted.add(shapes)
