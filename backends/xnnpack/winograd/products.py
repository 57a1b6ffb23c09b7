"""The multiplications that are left after tiling, and where their weights come from."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from unclone.backends.xnnpack.winograd.sketch import (
    CHANNELS,
    HEIGHT,
    PIXELWISE,
    WIDTH,
    Deferred,
    Sketched,
    Slide,
    Slides,
    Unwritable,
    along,
    cat,
    product,
)

# The most weights that a call holds at a time, of those that it computes.
_MOST_COMPUTED = 5 << 19


@dataclass
class Products:
    """With weights that the file holds in their transformed form."""

    # The layer's own, as [outputs, height, width, inputs].
    weight: Deferred
    # Whether to copy each window's pixels together, and so use the kernel of a matrix product.
    unfolds: bool

    def convolve(
        self, image: Sketched, mix: np.ndarray, bias: Deferred | None, windows: Slides
    ) -> Sketched:
        """`mix` is as in `tiles.Kernels`."""
        (outputs, *_, inputs), (count, *kernel, _) = self.weight.shape, mix.shape

        def mixed(own: np.ndarray) -> np.ndarray:
            return mix.reshape(count, 1, math.prod(kernel), -1) @ own.reshape(outputs, -1, inputs)

        weight = self.weight.then((count, outputs, math.prod(kernel), inputs), mixed)
        if count > 1:
            weights = image.sketch.packed(
                weight.reshape(count, outputs, math.prod(kernel) * inputs)
            )
            return _multiplied(_unfolded(image, windows), weights).plus_bias(bias)
        if self.unfolds:
            weight = weight.reshape(outputs, 1, 1, math.prod(kernel) * inputs)
            return _unfolded(image, windows).convolve(weight, bias, PIXELWISE)
        weight = weight.reshape(outputs, *kernel, inputs)
        if windows == PIXELWISE and image.tensor.dtype == "fp16":
            # Without padding, XNNPACK would make it a linear layer. See `schemes_for`.
            return image.convolve(weight, bias, along(HEIGHT, Slide(after=1))).crop(HEIGHT, 0, 1)
        return image.convolve(weight, bias, windows)


@dataclass
class ComputingProducts(Products):
    """With weights that each call transforms. The file does not grow, and on a large image the
    time hardly counts.
    """

    # How many kernels there will be, and those that have been asked for.
    total: int = 0
    _mixes: list[np.ndarray] = field(default_factory=list)
    _all: Sketched | None = None

    def convolve(
        self, image: Sketched, mix: np.ndarray, bias: Deferred | None, windows: Slides
    ) -> Sketched:
        (outputs, *_, inputs), count, first = self.weight.shape, len(mix), len(self._mixes)
        if windows != PIXELWISE:
            raise Unwritable
        self._mixes += list(mix[:, 0, 0])
        blocks = math.ceil(self.total * outputs * inputs / _MOST_COMPUTED)
        if count == self.total:
            ranges = np.array_split(np.arange(outputs), min(blocks, outputs))
            tables = (self._table(image, some).reshape(count, len(some), inputs) for some in ranges)
            return cat([_multiplied(image, table) for table in tables], CHANNELS).plus_bias(bias)
        if blocks > 1:
            raise Unwritable
        self._all = self._all or self._table(image, np.arange(outputs))
        own = self._all.crop(0, first, self.total - first - count)
        if count == 1:
            return image.linear(own.reshape(outputs, inputs)).plus_bias(bias)
        return _multiplied(image, own.reshape(count, outputs, inputs)).plus_bias(bias)

    def _table(self, image: Sketched, outputs: np.ndarray) -> Sketched:
        """For some outputs, a row of weights for each kernel."""
        _, height, width, inputs = self.weight.shape
        shape = len(outputs) * inputs, height * width
        taps = self.weight.then(
            shape, lambda own: own[outputs].transpose(0, 3, 1, 2).reshape(shape)
        )
        mixes = Deferred((self.total, height * width), functools.partial(np.stack, self._mixes))
        return image.sketch.kept(mixes).linear(image.sketch.packed(taps))


def _unfolded(image: Sketched, windows: Slides) -> Sketched:
    """A pixel for each window, with the channels of all its taps."""
    for dim in (WIDTH, HEIGHT):
        if (window := windows[dim - 1]) != Slide():
            image = cat([image.filtered(dim, one, window) for one in np.eye(window.taps)], CHANNELS)
    return image


def _multiplied(image: Sketched, weights: Sketched) -> Sketched:
    """Each share of the batch by its own matrix of [outputs, inputs]."""
    (batch, height, width, inputs), (count, outputs, _) = image.shape, weights.shape
    rows = image.reshape(count, product(batch.over(count.bound), height, width), inputs)
    # XNNPACK packs the right operand, in every call unless that is stored.
    if weights.tensor in image.sketch.weights or outputs.bound < 2 * rows.shape[1].bound:
        return rows.times_transposed(weights).reshape(batch, height, width, outputs)
    return weights.times_transposed(rows).permute(0, 2, 1).reshape(batch, height, width, outputs)
