"""Strided and transposed convolutions as plain ones, which can be tiled.

With a stride of s, every s-th pixel of an axis forms a phase. The phases become channels: of the
input for a strided convolution, and of the result for a transposed one.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from unclone.backends.xnnpack.winograd.layers import DenseLayer
from unclone.backends.xnnpack.winograd.sketch import (
    HEIGHT,
    WIDTH,
    Deferred,
    Sketched,
    Slide,
    Slides,
    Unwritable,
    product,
)

Plain = Callable[[Sketched, Deferred, Deferred | None, Slides], Sketched]


def taps_of_a_phase(window: Slide) -> int:
    return math.ceil(window.taps / window.stride)


def strided(image: Sketched, layer: DenseLayer, convolve: Plain) -> Sketched:
    (rows, columns), padding = layer.windows, []
    for window, size in zip(layer.windows, image.shape[1:3], strict=True):
        if size.step % window.stride:
            raise Unwritable
        needed = (window.outputs(size).bound + taps_of_a_phase(window) - 1) * window.stride
        padding.append(Slide(before=window.before, after=needed - size.bound - window.before))
    for dim, window in zip((HEIGHT, WIDTH), padding, strict=True):
        image = image.crop(dim, 0, max(-window.after, 0))
    top, left = (window._replace(after=max(window.after, 0)) for window in padding)
    image = image.padded(top, left)
    batch, height, width, inputs = image.shape
    height, width = height.over(rows.stride), width.over(columns.stride)
    image = image.reshape(batch, height, rows.stride, width, product(columns.stride, inputs))
    channels = product(rows.stride, columns.stride, inputs)
    image = image.permute(0, 1, 3, 2, 4).reshape(batch, height, width, channels)

    kernel = taps_of_a_phase(rows), taps_of_a_phase(columns)
    shape = layer.weight.shape[0], *kernel, channels.bound
    weight = layer.weight.then(
        shape, lambda own: _by_phase(own, layer.windows).transpose(0, 1, 3, 2, 4, 5).reshape(shape)
    )
    return convolve(image, weight, layer.bias, (Slide(kernel[0]), Slide(kernel[1])))


def transposed(image: Sketched, layer: DenseLayer, convolve: Plain) -> Sketched:
    """Its padding says how much of the result is cut off."""
    (rows, columns), (outputs, *_, inputs) = layer.windows, layer.weight.shape
    windows, cuts = [], []
    for window, old, new in zip(layer.windows, image.shape[1:3], layer.result[1:3], strict=True):
        taps, stride = taps_of_a_phase(window), window.stride
        skipped = min(window.before // stride, taps - 1)
        after = max(math.ceil((window.before + new) / stride) - old.bound, 0)
        windows.append(Slide(taps, before=taps - 1 - skipped, after=after))
        cuts.append(
            (window.before - skipped * stride, (old.bound + after) * stride - window.before - new)
        )

    phases = rows.stride * columns.stride
    shape = phases * outputs, windows[0].taps, windows[1].taps, inputs

    def flipped(own: np.ndarray) -> np.ndarray:
        taps = _by_phase(own, layer.windows)[:, ::-1, :, ::-1]
        return taps.transpose(2, 4, 0, 1, 3, 5).reshape(shape)

    bias = layer.bias and layer.bias.then(shape[:1], lambda own: np.tile(own, phases))
    result = convolve(image, layer.weight.then(shape, flipped), bias, (windows[0], windows[1]))
    batch, height, width, _ = result.shape
    result = result.reshape(batch, height, width, rows.stride, columns.stride * outputs)
    plane = product(height, rows.stride), product(width, columns.stride)
    result = result.permute(0, 1, 3, 2, 4).reshape(batch, *plane, outputs)
    return result.crop(HEIGHT, *cuts[0]).crop(WIDTH, *cuts[1])


def _by_phase(weight: np.ndarray, windows: Slides) -> np.ndarray:
    """As [outputs, taps down, phases down, taps across, phases across, inputs]."""
    filled = np.pad(weight, [(0, 0), *((0, -one.taps % one.stride) for one in windows), (0, 0)])
    sizes = [size for one in windows for size in (taps_of_a_phase(one), one.stride)]
    return filled.reshape(len(weight), *sizes, -1)
