"""The ways in which a layer could be written."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unclone.backends.xnnpack.winograd import phases, tiles
from unclone.backends.xnnpack.winograd.layers import DenseLayer
from unclone.backends.xnnpack.winograd.matrices import POINTS
from unclone.backends.xnnpack.winograd.products import ComputingProducts, Products
from unclone.backends.xnnpack.winograd.sketch import (
    HEIGHT,
    WIDTH,
    Deferred,
    Sketch,
    Sketched,
    Slides,
)
from unclone.backends.xnnpack.winograd.tiles import Kernels, Tile

_TILES = (2, 3, 4, 5, 6)
# Sketching a layer takes time and memory that grow with the square of its kernel's taps.
_MOST_TAPS = 256
# The most that rounding errors may grow, by `Matrices.amplification`. In float32 that admits
# F(4, 3) along both axes, but not F(6, 3). In float16 it admits four points along one.
_MOST_AMPLIFICATION = {"fp32": 14, "fp16": 1.5}
# A sum's error grows with the root of its terms. In float32, a longer one leaves less for tiles.
_USUAL_TERMS = 256


class Scheme(NamedTuple):
    """The outermost tiling is first."""

    tilings: tuple[Tile, ...] = ()
    unfolds: bool = False
    computes_weights: bool = False

    def __str__(self) -> str:
        if not self.tilings:
            return "a matrix product" if self.unfolds else "a plain convolution of its phases"
        names = " × ".join(f"F({one.outputs}, {one.taps})" for one in self.tilings)
        weights = " on weights that each call transforms" if self.computes_weights else ""
        return f"Winograd's {names}{weights}"


def schemes_for(layer: DenseLayer) -> Iterator[Scheme]:
    """Some may turn out to be `Unwritable`."""
    if math.prod(window.taps for window in layer.windows) > _MOST_TAPS:
        return
    is_half = layer.image.dtype == "fp16"
    # A float16 matrix product can crash the weight cache of a core without half precision.
    may_unfold = not is_half and layer.delegate.costs.convolution_slowdown > 1
    has_phases = any(window.stride > 1 for window in layer.windows) or layer.is_transposed
    is_dilated = any(window.dilation > 1 for window in layer.windows)
    if may_unfold and not (layer.is_transposed and is_dilated):
        yield Scheme(unfolds=True)
    if has_phases and is_dilated:
        return
    if has_phases:
        yield Scheme()
    if is_half and layer.delegate.costs.widens_half_sums:
        return
    # Transforming the weights takes as long on a small input, which would lose by it.
    ways_to_weights = (False,) if any(size.step for size in layer.shape) else (False, True)
    kernel = list(map(phases.taps_of_a_phase, layer.windows))
    for first, left in _tilings(kernel):
        pairs = (((first, second), rest) for second, rest in _tilings(left) if _suit(first, second))
        for tilings, rest in [((first,), left), *pairs]:
            amplification = math.prod(one.matrices.amplification for one in tilings)
            if not is_half:
                amplification *= math.sqrt(max(layer.weight.shape[-1] / _USUAL_TERMS, 1))
            if amplification > _MOST_AMPLIFICATION[layer.image.dtype]:
                continue
            if max(rest) > 1 or is_half:
                yield from (Scheme(tilings, unfolds) for unfolds in {False, may_unfold})
            else:
                for batched, computes in itertools.product(_batchings(tilings), ways_to_weights):
                    yield Scheme(batched, computes_weights=computes)


def _tilings(kernel: Sequence[int]) -> Iterator[tuple[Tile, list[int]]]:
    """Each with the kernel that is left."""
    for dim, tile in itertools.product((HEIGHT, WIDTH), _TILES):
        whole = kernel[dim - 1]
        for taps in {whole, min(tile, whole)}:
            if taps > 1 and tile + taps - 2 <= len(POINTS):
                left = [*kernel[: dim - 1], math.ceil(whole / taps), *kernel[dim:]]
                yield Tile(dim, tile, taps), left


def _suit(first: Tile, second: Tile) -> bool:
    """Other pairs are hardly ever the best, and pricing them takes time."""
    if first.dim == second.dim:
        return first.outputs == 4 and second.outputs in (2, 4)
    return first.dim < second.dim and {first.outputs, second.outputs} in ({2}, {3}, {4}, {2, 4})


def _batchings(tilings: Sequence[Tile]) -> Iterator[tuple[Tile, ...]]:
    for count in range(len(tilings) + 1):
        yield tuple(one._replace(is_batched=at < count) for at, one in enumerate(tilings))


def sketched(layer: DenseLayer, scheme: Scheme) -> Sketch:
    sketch, plain = Sketch(layer.operator), functools.partial(_convolve, scheme)
    image = sketch.given(layer.image, layer.shape)
    if layer.is_transposed:
        result = phases.transposed(image, layer, plain)
    elif (scheme.tilings or not scheme.unfolds) and any(
        window.stride > 1 for window in layer.windows
    ):
        result = phases.strided(image, layer, plain)
    else:
        result = plain(image, layer.weight, layer.bias, layer.windows)
    sketch.finish(result)
    return sketch


def _convolve(
    scheme: Scheme, image: Sketched, weight: Deferred, bias: Deferred | None, windows: Slides
) -> Sketched:
    products = Products(weight, scheme.unfolds)
    if scheme.computes_weights:
        products = ComputingProducts(weight, False, math.prod(one.points for one in scheme.tilings))
    _, height, width, _ = weight.shape
    as_they_are = np.eye(height * width).reshape(1, height, width, -1)
    return tiles.convolve(image, Kernels(as_they_are, bias, windows), scheme.tilings, products)
