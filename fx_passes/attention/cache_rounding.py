"""Rounds a cache's rows for storage. A row holds one head of one token."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from unclone.fx_passes.core.builder import aten

LARGEST_INTEGER = 127
# Keeps a row of zeros from being divided by zero.
SMALLEST_SCALE = 1e-30


def narrowed(call: Callable[..., Any], rows: Any, width: int, dtype: torch.dtype) -> list[Any]:
    """[rows, width] in `dtype`, and for int8 also a float32 scale for each row.

    `call(function, *arguments)` builds a node, or computes a tensor.
    """
    if dtype != torch.int8:
        return [call(aten._to_copy.default, rows, dtype=dtype)]
    rows = call(aten._to_copy.default, rows, dtype=torch.float32)
    # XNNPACK takes a maximum only as the pooling of an image.
    images = call(aten.reshape.default, call(aten.abs.default, rows), [-1, 1, 1, width])
    peaks = call(operator.getitem, call(aten.max.dim, images, 3, True), 0)
    peaks = call(aten.reshape.default, peaks, [-1, 1])
    scales = call(aten.mul.Scalar, peaks, 1 / LARGEST_INTEGER)
    scales = call(aten.clamp.default, scales, SMALLEST_SCALE)
    steps = call(aten.div.Tensor, rows, scales)
    steps = call(aten.clamp.default, steps, -LARGEST_INTEGER, LARGEST_INTEGER)
    integers = call(aten.round.default, steps)
    return [call(aten._to_copy.default, integers, dtype=dtype), scales]
