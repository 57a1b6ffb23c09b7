"""Gives a loop operands of a fixed size. Its count of turns then decides what a call costs."""

from __future__ import annotations

import torch
from torch import Tensor

from unclone.fx_passes.core import compat, shapes, size_bounds


def filled_up(rows: Tensor, room: int) -> Tensor:
    """With rows of zeros behind them."""
    if isinstance(rows.shape[0], int):
        return torch.constant_pad_nd(rows, [0, 0] * (rows.dim() - 1) + [0, room - rows.shape[0]])
    return rows.new_zeros(room, *rows.shape[1:]).index_put((torch.arange(rows.shape[0]),), rows)


def first_rows(rows: Tensor, count: shapes.Size) -> Tensor:
    """Unlike a slice, it leaves tracing no doubt that there are so many."""
    return rows[:count] if isinstance(count, int) else rows.index_select(0, torch.arange(count))


def as_size(count: Tensor, most: int) -> shapes.Size:
    size = count.item()
    compat.assume(size >= 0)
    compat.assume(size <= max(most, size_bounds.TRACED_LEAST))
    return size  # type: ignore[return-value]
