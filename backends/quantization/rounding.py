"""Rounds a weight to integers with scales, in the formats that XNNPACK reads.

torchao's GPTQ needs CUDA and has no such format. Its HQQ does not know that XNNPACK stores the
scales of groups as bfloat16, nor which columns matter.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# The scales that are tried put a group's extreme value this many steps beyond the last integer.
_CLIPPED_STEPS = torch.linspace(-0.75, 2.5, 14).tolist()
_SMALLEST_SCALE = 1e-20
# So that a piece of the weight stays in the processor's cache while its scales are tried.
_PIECE_ELEMENTS = 1 << 16
_BLOCK_COLUMNS = 64
# The share by which each column's own moment is raised, so that they can always be factored.
_DAMPING = 0.1


class Precision(NamedTuple):
    bits: int
    # Weights for each scale. 0 is a whole row.
    group: int = 0
    # Whether the layer's input is rounded to 8 bits at run time, so that it computes in integers.
    is_dynamic: bool = False

    @property
    def bounds(self) -> tuple[int, int]:
        # Some Arm kernels add two products in 16 bits, which -128 could overflow.
        return (-8, 7) if self.bits == 4 else (-127, 127)

    @property
    def has_short_scales(self) -> bool:
        return self.bits == 4 and self.is_dynamic


class Rounded(NamedTuple):
    precision: Precision
    integers: Tensor
    # By rows and groups.
    scales: Tensor

    def values(self) -> Tensor:
        groups = self.integers.view(*self.scales.shape, -1)
        return (groups * self.scales[..., None]).flatten(1)


class InputStatistics:
    """What GPTQ needs of a layer's inputs `x`, from their moments `x.T @ x`.

    `doubt` adds white noise of that many times their mean energy. It stands for the inputs that
    the samples do not show: without it, errors pile up in a column that happened to be 0.
    """

    def __init__(self, moments: Tensor, doubt: float) -> None:
        mean_energy = moments.diagonal().mean().clamp(min=1e-30)
        self.importance = moments.diagonal() / mean_energy + doubt
        # The columns that matter most go first, while many others can still make up for them.
        self.order = self.importance.argsort(descending=True, stable=True)
        # As correlations, since a few inputs of a transformer are thousands of times the rest.
        backwards = self.order.flip(0)
        spread = self.importance.sqrt()[backwards]
        correlations = moments[backwards][:, backwards].div_(mean_energy).div_(spread)
        correlations.div_(spread[:, None]).fill_diagonal_(1 + _DAMPING)
        factor = torch.linalg.cholesky(correlations).mul_(spread[:, None]).flip(0, 1)
        # Row i says how much of column i's error each later column takes up.
        self.shares = factor / factor.diagonal()


def round_weight(weight: Tensor, precision: Precision, inputs: InputStatistics | None) -> Rounded:
    weight = weight.float()
    rows, width = weight.shape
    groups = weight.view(rows, -1, precision.group or width)
    importance = (inputs.importance if inputs else torch.ones(width)).view(groups.shape[1:])
    pieces = groups.split(max(1, _PIECE_ELEMENTS // width))
    scales = torch.cat([_best_scales(piece, importance, precision) for piece in pieces])
    if inputs:
        integers = _compensated(weight, scales, precision, inputs)
    else:
        integers = (groups / scales[..., None]).round_().clamp_(*precision.bounds).flatten(1)
    return Rounded(precision, integers.to(torch.int8).contiguous(), scales)


def _best_scales(groups: Tensor, importance: Tensor, precision: Precision) -> Tensor:
    """For each group, the scale with the least squared error, weighted by `importance`."""
    low, high = precision.bounds
    least_error = torch.full(groups.shape[:-1], torch.inf)
    best = torch.ones_like(least_error)

    def integers_for(scales: Tensor) -> Tensor:
        return (groups / scales[..., None]).round_().clamp_(low, high)

    def attempt(scales: Tensor) -> None:
        scales = scales.clamp(min=_SMALLEST_SCALE)
        scales = scales.bfloat16().float() if precision.has_short_scales else scales
        errors = integers_for(scales).mul_(scales[..., None]).sub_(groups)
        error = errors.square_().mul_(importance).sum(-1)
        best.copy_(scales.where(error < least_error, best))
        least_error.copy_(error.fmin(least_error))

    largest, least = groups.amax(-1), groups.amin(-1)
    for steps in _CLIPPED_STEPS:
        attempt(torch.maximum(largest / (high + steps), least / (low - steps)))
    # Then as HQQ does: the scale that fits the chosen integers best, by least squares.
    for _ in range(2):
        integers = integers_for(best)
        weighted = integers * importance
        attempt((weighted * groups).sum(-1) / (weighted * integers).sum(-1).clamp(min=1e-30))
    return best


def _compensated(
    weight: Tensor, scales: Tensor, precision: Precision, inputs: InputStatistics
) -> Tensor:
    """GPTQ: round one column at a time, and let the columns not yet rounded take up its error.

    Say two inputs are always equal, and both weights are 0.4 steps. Rounding each gives 0 and 0.
    Here the first becomes 0 and passes its 0.4 on. The second, now 0.8, becomes 1.

    Errors are counted from the original weights (the form called LDLQ), which needs no inverse.
    """
    width = weight.shape[1]
    columns = weight.T[inputs.order].contiguous()
    scales, groups = scales.T.contiguous(), (inputs.order // (precision.group or width)).tolist()
    errors, integers = columns.clone(), torch.empty_like(columns)
    for start in range(0, width, _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, width)
        for at in range(start, end):
            column, scale = columns[at], scales[groups[at]]
            steps = torch.div(column, scale, out=integers[at]).round_().clamp_(*precision.bounds)
            error = errors[at].addcmul_(steps, scale, value=-1)
            columns[at + 1 : end].addr_(inputs.shares[at, at + 1 : end], error)
        columns[end:].addmm_(inputs.shares[start:end, end:].T, errors[start:end])
    return integers[inputs.order.argsort()].T


def rounded_by_rows(x: Tensor) -> Tensor:
    """`x` as a dynamically quantized layer sees it: 256 steps over each row's range and zero."""
    span = x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)
    step = (span / 255).clamp(min=1e-30)
    return (x / step).round() * step
