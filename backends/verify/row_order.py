"""Pairs up the rows of two results that may list them in different orders, as a detector's do."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from unclone.backends.verify.closeness import distance

_MOST_ROWS, _WIDEST_ROW = 4096, 1024
# A row's counterpart is this many times as near to it as the row in its own place.
_MUCH_NEARER = 10


class Reordered(NamedTuple):
    # The result in the other's order. A row without a counterpart is taken from the other.
    tensor: Tensor
    rows: int
    moved: int
    unpaired: int


def reordered(actual: Tensor, expected: Tensor) -> Reordered | None:
    """None unless most rows that differ are the other's, in another place."""
    if actual.shape != expected.shape or actual.is_complex() or not actual.numel():
        return None
    if actual.dim() > 1 and actual.is_floating_point() and actual.shape[-1] > _WIDEST_ROW:
        return None
    # Errors far below the values themselves come from arithmetic, not from order.
    largest = expected.double().abs().nan_to_num(posinf=0).max()
    if distance(actual, expected).max() * _MUCH_NEARER <= largest:
        return None
    # Single floats always have near neighbours, so those are not rows.
    dims = range(actual.dim() - actual.is_floating_point())
    found = (_along(actual, expected, dim) for dim in dims if 1 < actual.shape[dim] <= _MOST_ROWS)
    return next((one for one in found if one and one.moved > one.unpaired), None)


def _along(actual: Tensor, expected: Tensor, dim: int) -> Reordered | None:
    """The dimensions before `dim` are batches."""
    count = actual.shape[dim]
    batches = expected.shape[:dim].numel()
    if batches * count > _MOST_ROWS * 8 or expected.shape[dim + 1 :].numel() > _WIDEST_ROW:
        return None
    ours, theirs = (one.reshape(batches, count, -1) for one in (actual, expected))
    result, moved, unpaired = ours.clone(), 0, 0
    for got, wanted, rows in zip(ours, theirs, result, strict=True):
        errors = distance(got, wanted).amax(1).nan_to_num(posinf=1e300)
        places = errors.nonzero().flatten()
        one, other = (x[places].double().nan_to_num() for x in (wanted, got))
        gaps = torch.cdist(one, other, torch.inf)
        for at, place in enumerate(places.tolist()):
            gap, nearest = gaps[at].min(0)
            if gap * _MUCH_NEARER <= errors[place]:
                rows[place], gaps[:, nearest], moved = got[places[nearest]], torch.inf, moved + 1
            elif errors[place] * _MUCH_NEARER > errors.max():
                rows[place], unpaired = wanted[place], unpaired + 1
    return Reordered(result.reshape(actual.shape), batches * count, moved, unpaired)
