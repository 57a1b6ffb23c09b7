"""Rounds a cache's rows for storage. A row holds one head of one token."""

from __future__ import annotations

import torch
from torch import Tensor

LARGEST_INTEGER = 127
# Keeps a row of zeros from being divided by zero.
SMALLEST_SCALE = 1e-30


def narrowed(rows: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """[rows, width] in `dtype`, and for int8 also a float32 scale for each row."""
    if dtype != torch.int8:
        return [rows.to(dtype)]
    rows = rows.to(torch.float32)
    # XNNPACK takes a maximum only as the pooling of an image.
    peaks = rows.abs().reshape(-1, 1, 1, rows.shape[1]).max(3, keepdim=True)[0].reshape(-1, 1)
    scales = (peaks * (1 / LARGEST_INTEGER)).clamp(min=SMALLEST_SCALE)
    return [(rows / scales).clamp(-LARGEST_INTEGER, LARGEST_INTEGER).round().to(dtype), scales]
