"""Chooses an activation's int8 range by what rounding and clipping it do to the model's result."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from unclone.backends.quantization.plan import Grid
from unclone.backends.quantization.sensitivity import tapped

# A value's bin is its bfloat16. So bins are under 1% wide, and no pass must find the range first.
_BINS = 1 << 16
_VALUES = torch.arange(_BINS).to(torch.int16).view(torch.bfloat16).double()
# Zero is always on the grid.
_COUNTED = _VALUES.isfinite() & (_VALUES != 0)
# An end of the range is tried at these shares of the extreme value.
_SHARES = 2 ** (torch.arange(1, -48, -1).double() / 8)
# A gradient says nothing of large changes, nor of values that no sample cared about. So each value
# counts for at least this share of the mean. And errors from clipping have one sign, and add up.
_LEAST_WEIGHT, _CLIPPING = 0.1, 4.0
# The largest sample is compared with the largest but so many. A range grows by the square root of
# their ratio, up to this one. Without that, EfficientNet is far off on one photograph in fifty.
_RARE_SAMPLES, _MOST_RATIO = 3, 2.0
_SMALLEST_SCALE = 1e-12


class Histogram:
    def __init__(self) -> None:
        # By bin: how many values there were, and the sum of their squared gradients.
        self.counts, self.effects = torch.zeros(_BINS), torch.zeros(_BINS)
        self._extremes: list[float] = []

    @property
    def reach(self) -> float:
        """How many times as far as the samples other inputs may go.

        Where a few samples go far beyond the rest, others will go beyond those.
        """
        extremes = sorted(self._extremes, reverse=True) or [0.0]
        usual = extremes[min(_RARE_SAMPLES, len(extremes) - 1)]
        return min(extremes[0] / usual, _MOST_RATIO) ** 0.5 if 0 < usual < torch.inf else 1.0

    @property
    def has_a_range(self) -> bool:
        return bool(self.counts[_COUNTED].any())

    def add(self, value: Tensor) -> Tensor:
        """Gives a copy. A backward pass through that adds the gradient."""
        bins = value.detach().bfloat16().view(torch.int16).flatten()

        def tally(weights: Tensor | None) -> Tensor:
            return (bins.int() & _BINS - 1).bincount(weights, _BINS)

        def add_effect(gradient: Tensor) -> None:
            self.effects += tally(gradient.flatten().square()).nan_to_num(0, 0)

        self.counts += tally(None)
        self._extremes += [float(value.detach().abs().max())] if value.numel() else []
        return tapped(value, add_effect)


def best_grid(histograms: Iterable[Histogram]) -> tuple[Grid, float]:
    """For values that share a range. With what it adds to the error, summed over the samples."""
    histograms = list(histograms)
    pairs = torch.stack([torch.stack([one.counts, one.effects]) for one in histograms])
    counts, effects = pairs.sum(0).double()
    if not (used := (counts > 0) & _COUNTED).any():
        return Grid(1.0, 0), 0.0
    reach = max(one.reach for one in histograms)
    values, counts, effects = _VALUES[used] * reach, counts[used], effects[used]
    mean = effects.sum() / counts.sum()
    weights = effects + _LEAST_WEIGHT * mean * counts if mean else counts

    def ends(sign: int) -> tuple[Tensor, Tensor]:
        tried = (sign * values).max().clamp(min=0) * _SHARES
        beyond = (sign * values - tried[:, None]).clamp(min=0)
        return tried, _CLIPPING * beyond.square() @ weights

    (below, clipped_below), (above, clipped_above) = ends(-1), ends(1)
    steps = ((below[:, None] + above) / 255).clamp(min=_SMALLEST_SCALE)
    errors = clipped_below[:, None] + clipped_above + weights.sum() * steps.square() / 12
    low, high = divmod(int(errors.argmin()), len(_SHARES))
    scale = float(steps[low, high].float())
    grid = Grid(scale, min(round(float(below[low]) / scale) - 128, 127))
    return grid, float(errors[low, high]) if mean else 0.0
