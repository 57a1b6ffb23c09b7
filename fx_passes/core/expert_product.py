"""An operator that multiplies each row with its own expert's weight, until planning.

It stays one operator for all experts, so that no trace grows with their number. No `.pte` holds it.

    rows     [rows, inputs]
    indices  [rows], each row's expert
    weights  [experts, outputs, inputs]
    scales   [experts, outputs, groups], if the weights are integers of so many `bits`
    is_dynamic   whether each row is rounded to 8 bits first
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unclone.fx_passes.core import quantization

KIND = "unclone::experts"
_ARGUMENTS = (
    "Tensor rows, Tensor indices, Tensor weights, Tensor? scales, int bits, bool is_dynamic"
)
_INT8 = (torch.int8, *quantization.range_of(8))


def linear(
    rows: Tensor, weight: Tensor, scaling: tuple[Tensor, ...], bits: int, is_dynamic: bool
) -> Tensor:
    """One expert, as torchao would export it. `scaling` is empty, or scales and zero points."""
    torchao, width = torch.ops.torchao, weight.shape[1]
    if scaling:
        block, bounds = [1, width // scaling[0].shape[1]], quantization.range_of(bits)
        weight = torchao.dequantize_affine(weight, block, *scaling, torch.int8, *bounds, rows.dtype)
    if is_dynamic:
        own = torchao.choose_qparams_affine(
            rows, "ASYMMETRIC", [1, width], *_INT8, None, None, torch.int8
        )
        integers = torchao.quantize_affine(rows, [1, width], *own, *_INT8)
        rows = torchao.dequantize_affine(integers, [1, width], *own, *_INT8, rows.dtype)
    return functional.linear(rows, weight)


def routed(
    rows: Tensor, indices: Tensor, sizes: tuple[int, ...], expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`expert` gets its number and its rows. `sizes` are those of the weights."""
    indices, result = torch.arange(sizes[0])[indices], rows.new_empty(len(rows), sizes[1])
    for number in indices.unique().tolist():
        result[indices == number] = expert(number, rows[indices == number])
    return result


def _compute(
    rows: Tensor, indices: Tensor, weights: Tensor, scales: Tensor | None, *how: Any
) -> Tensor:
    def expert(number: int, own: Tensor) -> Tensor:
        scaling = () if scales is None else with_zero_points(scales[number])
        return linear(own, weights[number], scaling, *how)

    return routed(rows, indices, weights.shape, expert)


def with_zero_points(scales: Tensor) -> tuple[Tensor, Tensor]:
    return scales, torch.zeros_like(scales, dtype=torch.int8)


def _fake(rows: Tensor, indices: Tensor, weights: Tensor, *_: Any) -> Tensor:
    return rows.new_empty([rows.shape[0], weights.shape[1]])


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("unclone", "FRAGMENT")
    library.define(f"experts({_ARGUMENTS}) -> Tensor")
    library.define(f"experts.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)")
    library.impl("experts", _compute, "CPU")
    torch.library.register_fake(KIND, _fake, lib=library)
    return library


def operator() -> Any:
    """Registered on first use, so that importing the package changes nothing in torch."""
    _library()
    return torch.ops.unclone.experts.default
