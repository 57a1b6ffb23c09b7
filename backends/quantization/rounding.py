"""Rounds a weight to integers with scales, in the formats that XNNPACK reads.

torchao's GPTQ needs CUDA and has no such format. Its HQQ does not know that XNNPACK stores the
scales of groups as bfloat16, nor which columns matter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unclone.fx_passes.core.lazy_weights import lazily, pieces

# The scales that are tried put a group's extreme value this many steps beyond the last integer.
_CLIPPED_STEPS = torch.linspace(-0.75, 2.5, 14).tolist()
_SMALLEST_SCALE = 1e-20
# So that a piece of the weight stays in the processor's cache while its scales are tried.
_PIECE_ELEMENTS = 1 << 18
# Rows are independent, so a large weight is rounded in parts of this size.
_PART_ELEMENTS = 1 << 24
_BLOCK_COLUMNS = 64
# The share by which each column's own moment is raised, so that they can always be factored.
_DAMPING = 0.1


class Precision(NamedTuple):
    bits: int
    # Weights for each scale. 0 is a whole row.
    group: int = 0
    # Whether the layer's input is rounded to 8 bits at run time, so that it computes in integers.
    is_dynamic: bool = False
    # Or whether its input and its result are, with ranges that are fixed in the file.
    is_static: bool = False

    @property
    def bounds(self) -> tuple[int, int]:
        # Some Arm kernels add two products in 16 bits, which -128 could overflow.
        return (-8, 7) if self.bits == 4 else (-127, 127)

    @property
    def has_short_scales(self) -> bool:
        return self.bits == 4 and self.is_dynamic


class Rounded(NamedTuple):
    precision: Precision
    # With the weight's shape.
    integers: Tensor
    # By rows and groups.
    scales: Tensor

    @property
    def name(self) -> str:
        """Such as `8da4w/32`."""
        bits, group, is_dynamic, is_static = self.precision
        inputs = "8da" * is_dynamic + "8a" * is_static
        return f"{inputs}{bits}w{f'/{group}' * (self.scales.shape[1] > 1)}"

    def with_scales(self, scales: Tensor) -> Rounded:
        """With other scales for its rows, which are no smaller."""
        integers = (self.integers.flatten(1) * (self.scales / scales)).round().to(torch.int8)
        return self._replace(integers=integers.view_as(self.integers), scales=scales)

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        def read(rows: Any) -> Tensor:
            scales = self.scales[rows]
            groups = self.integers[rows].flatten(1).unflatten(1, (scales.shape[1], -1)).float()
            return groups.mul_(scales[..., None]).reshape(-1, *shape[1:]).to(dtype)

        shape = tuple(self.integers.shape)
        return lazily(shape, dtype, lambda: read) if len(shape) == 2 else read(slice(None))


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
        correlations = moments[backwards[:, None], backwards].div_(mean_energy).div_(spread)
        correlations.div_(spread[:, None]).fill_diagonal_(1 + _DAMPING)
        factor = torch.linalg.cholesky(correlations).mul_(spread[:, None])
        del correlations
        # Row i says how much of column i's error each later column takes up.
        self.shares = factor.div_(factor.diagonal().clone()).flip(0, 1)


def round_weight(weight: Tensor, precision: Precision, inputs: InputStatistics | None) -> Rounded:
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), []
    for rows, part in pieces(weight, _PART_ELEMENTS if inputs else 0):
        flat, own = _rounded(part.detach().float().flatten(1), precision, inputs)
        integers[rows] = flat.reshape(part.shape)
        scales.append(own)
    return Rounded(precision, integers, torch.cat(scales))


def _rounded(
    weight: Tensor, precision: Precision, inputs: InputStatistics | None
) -> tuple[Tensor, Tensor]:
    rows, width = weight.shape
    groups = weight.view(rows, -1, precision.group or width)
    importance = (inputs.importance if inputs else torch.ones(width)).view(groups.shape[1:])
    runs = groups.split(max(1, _PIECE_ELEMENTS // width))
    scales = torch.cat([_best_scales(run, importance, precision) for run in runs])
    if inputs:
        return _compensated(weight, scales, precision, inputs), scales
    return (groups / scales[..., None]).round_().clamp_(*precision.bounds).flatten(1), scales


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
    # Among 255 integers, a step more or less changes little.
    for steps in _CLIPPED_STEPS[:: 4 if precision.bits == 8 else 1]:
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
    (low, high), width = precision.bounds, weight.shape[1]
    groups = (inputs.order // (precision.group or width)).tolist()
    # Each holds its column's weights at first.
    errors, integers = weight.T[inputs.order].contiguous(), torch.empty(weight.T.shape)
    # A model has a million columns, and a call of NumPy costs a fifth of one of torch.
    own_errors, own_integers, own_scales = (
        errors.numpy(),
        integers.numpy(),
        scales.T.contiguous().numpy(),
    )
    for start in range(0, width, _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        columns = errors[block].addmm(inputs.shares[:start, block].T, errors[:start]).numpy()
        shares = inputs.shares[block, block].T.contiguous().numpy()
        for step, column in enumerate(columns):
            at = start + step
            column += shares[step, :step] @ own_errors[start:at]
            steps = np.rint(column / own_scales[groups[at]])
            np.minimum(np.maximum(steps, low), high, out=own_integers[at])
            own_errors[at] -= own_integers[at] * own_scales[groups[at]]
    return integers[inputs.order.argsort()].T


def rounded_by_rows(x: Tensor) -> Tensor:
    """`x` as a dynamically quantized layer sees it: 256 steps over each row's range and zero."""
    span = x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)
    step = (span / 255).clamp(min=1e-30)
    return (x / step).round() * step
