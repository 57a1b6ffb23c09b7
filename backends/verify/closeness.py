"""When a result counts as equal to the original's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-6, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DEFAULT_TOLERANCE = 1e-4
# One flipped rounding moves an 8-bit value by a step, and later layers spread that.
_QUANTIZED_TOLERANCE = 0.04
# Larger values are taken for the fill of a mask, and must not widen the tolerance of the rest.
_LARGEST_ORDINARY = 1e8
_PIECE_ELEMENTS = 1 << 17


def _widen(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.detach().double()


def in_pieces(*tensors: Tensor, by_rows: bool = False) -> Iterator[tuple[Tensor, ...]]:
    """Of tensors of one shape. Whole logits in float64 would take gigabytes, and be slow."""
    flat = (one.flatten(0, -2) if by_rows else one.flatten() for one in tensors)
    count = max(1, _PIECE_ELEMENTS // tensors[0].shape[-1]) if by_rows else _PIECE_ELEMENTS
    return zip(*(one.split(count) for one in flat), strict=True)


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Elementwise error: zero where both are NaN or the same infinity, infinite where one is."""
    if actual.shape == expected.shape and actual.numel() > _PIECE_ELEMENTS:
        if actual.is_floating_point() and expected.is_floating_point():
            whole = torch.empty(actual.shape, dtype=torch.float64)
            for got, wanted, error in in_pieces(actual, expected, whole):
                error.copy_(distance(got, wanted))
            return whole
    actual, expected = _widen(actual), _widen(expected)
    error = (actual - expected).abs_()
    if error.sum().isfinite():
        return error
    error = error.nan_to_num(nan=torch.inf, posinf=torch.inf)
    return error.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)


def _sizes(values: Tensor) -> Tensor:
    return _widen(values).abs().nan_to_num(nan=0, posinf=0)


def _usual_tolerance(expected: Tensor, relative: float, quantized: bool) -> float:
    limit = min(_LARGEST_ORDINARY, torch.finfo(expected.dtype).max / 4)
    largest, total, count = 0.0, 0.0, 0
    for (piece,) in in_pieces(expected):
        size = _sizes(piece)
        ordinary = size.where(size < limit, 0)
        largest, total = max(largest, float(ordinary.max())), total + float(ordinary.sum())
        count += int((size < limit).sum())
    spread = _QUANTIZED_TOLERANCE * largest if quantized else relative * total / max(count, 1)
    return torch.finfo(expected.dtype).eps + spread


def kind_mismatch(actual: Any, expected: Any) -> str | None:
    """How two results differ in type, shape or dtype, or None."""
    if isinstance(actual, Tensor) != isinstance(expected, Tensor):
        return f"is a {type(actual).__name__}, expected a {type(expected).__name__}"
    if isinstance(expected, Tensor):
        if actual.shape != expected.shape:
            return f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
        if actual.dtype != expected.dtype:
            return f"has dtype {actual.dtype}, expected {expected.dtype}"
    return None


def mismatch(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    quantized: bool = False,
) -> str | None:
    """How `actual` differs from `expected`, as the end of a sentence, or None if it does not."""
    if problem := kind_mismatch(actual, expected):
        return problem
    if isinstance(expected, float) and isinstance(actual, float):
        return mismatch(torch.tensor(actual), torch.tensor(expected), rtol=rtol, atol=atol)
    if not isinstance(expected, Tensor):
        return None if actual == expected else f"is {actual!r}, expected {expected!r}"
    # torch cannot compare half-precision complex numbers.
    if expected.dtype == torch.complex32:
        return mismatch(
            torch.view_as_real(actual), torch.view_as_real(expected), rtol=rtol, atol=atol
        )
    if torch.equal(actual, expected):
        return None

    if expected.is_floating_point() or expected.is_complex():
        relative = _TOLERANCES.get(expected.dtype, _DEFAULT_TOLERANCE)
        atol = _usual_tolerance(expected, relative, quantized) if atol is None else atol
        rtol = relative if rtol is None else rtol
        pairs = in_pieces(actual, expected)
        wrong = torch.cat([distance(*pair) > atol + rtol * _sizes(pair[1]) for pair in pairs])
        wrong = (wrong.any(-1) if expected.is_complex() else wrong).view(expected.shape)
    else:
        if atol is None:
            atol = 1 if quantized and expected.dtype in (torch.int8, torch.uint8) else 0
        wrong = distance(actual, expected) > atol if atol else actual != expected
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.numpy().argmax(), wrong.shape)))
    return (
        f"differs in {int(wrong.sum()):,} of {wrong.numel():,} values, by up to "
        f"{float(distance(actual, expected).max()):.3g}; at {list(index)} it is "
        f"{actual[index].item():.8g}, expected {expected[index].item():.8g}"
    )
