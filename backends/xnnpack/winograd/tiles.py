"""Winograd's algorithm, along one axis at a time.

Along an axis, a convolution becomes one small convolution for each point, on a transformed image
with a pixel for each tile. Those may be tiled again, along the other axis or the same one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from unclone.backends.xnnpack.winograd.matrices import POINTS, UNIT_POINT, Matrices, matrices
from unclone.backends.xnnpack.winograd.products import Products
from unclone.backends.xnnpack.winograd.sketch import (
    BATCH,
    Deferred,
    Size,
    Sketched,
    Slide,
    Slides,
    Unwritable,
    along,
    cat,
    product,
)


class Tile(NamedTuple):
    """F(outputs, taps) along `dim`.

    A longer kernel is cut into pieces of `taps`. Those must equal `outputs`, so that all pieces
    read the same tiles.
    """

    dim: int
    outputs: int
    taps: int
    # Whether the points' images form one batch. That takes fewer operators, but more of the cache.
    is_batched: bool = False

    @property
    def matrices(self) -> Matrices:
        return matrices(self.outputs, self.taps)

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


@dataclass(frozen=True)
class Kernels:
    """Convolutions that each take an equal share of the batch."""

    # How much of each of the layer's own taps each of theirs has: [kernels, height, width, taps].
    mix: np.ndarray
    bias: Deferred | None
    windows: Slides


def convolve(
    image: Sketched, kernels: Kernels, tilings: Sequence[Tile], products: Products
) -> Sketched:
    if not tilings:
        return products.convolve(image, kernels.mix, kernels.bias, kernels.windows)
    tiling, *inner = tilings
    dim, tile = tiling.dim, tiling.outputs
    window = kernels.windows[dim - 1]
    length = window.outputs(image.shape[dim])
    # With a dilation of d, a tile's outputs lie d apart, and tiles must fill each other's gaps.
    if length.step % tile or math.gcd(tile, window.dilation) > 1:
        raise Unwritable
    mixes = _transformed(kernels.mix, tiling)
    pieces = Slide(mixes.shape[1 + dim], dilation=window.dilation)
    small = Kernels(
        mixes[0], None, along(dim, pieces if pieces.taps > 1 else Slide(), kernels.windows)
    )
    tiles = _tiles(window, image.shape[dim], tiling, pieces.taps)
    # Lazily, so that each image is used while it is still in the cache.
    images = (image.filtered(dim, row, tiles) for row in tiling.matrices.input)

    if tiling.is_batched:
        small = replace(small, mix=np.concatenate(list(mixes)))
        results = convolve(cat(list(images), BATCH), small, inner, products)
        whole = _untiled_at_once(results, image.shape[BATCH], tiling, window.dilation)
        return whole.crop(dim, 0, -length.bound % tile).plus_bias(kernels.bias)

    def at_point(number: int, own: Sketched) -> Sketched:
        bias = kernels.bias if number == UNIT_POINT else None
        return convolve(own, replace(small, mix=mixes[number], bias=bias), inner, products)

    outputs = _outputs([at_point(*numbered) for numbered in enumerate(images)], tile)
    return _interleaved(outputs, dim, window.dilation).crop(dim, 0, -length.bound % tile)


def _transformed(mix: np.ndarray, tiling: Tile) -> np.ndarray:
    """For each point, a mix with one tap for each piece of the kernel."""
    taps = np.moveaxis(mix, tiling.dim, -1)
    filling = np.zeros((*taps.shape[:-1], -taps.shape[-1] % tiling.taps))
    pieces = np.concatenate([taps, filling], -1).reshape(*taps.shape[:-1], -1, tiling.taps)
    return np.moveaxis(pieces @ tiling.matrices.weight.T, [-1, -2], [0, 1 + tiling.dim])


def _early_tiles(tile: int, dilation: int) -> int:
    """How many tiles start before the first output, and reach past it."""
    return (tile - 1) * dilation // tile


def _tiles(window: Slide, size: Size, tiling: Tile, pieces: int) -> Slide:
    """The pixels of each tile. It has as much padding at its end as adds no further tile."""
    tile, dilation = tiling.outputs, window.dilation
    early = _early_tiles(tile, dilation)
    count = early + window.outputs(size).over(tile).bound + (pieces - 1) * dilation
    before = window.before + early * tile
    after = count * tile + dilation * (tiling.points - 1) - size.bound - before
    return Slide(tiling.points, tile, dilation, before, after)


def _outputs(results: Sequence[Sketched], count: int) -> list[Sketched]:
    """The output matrix times the results. Opposite points share their sum and difference."""
    *finite, at_infinity = results
    at = dict(zip(POINTS, finite, strict=False))
    even_and_odd = {
        point: (own + at[-point], own - at[-point]) if -point in at else (own, own)
        for point, own in at.items()
        if point > 0
    }
    ends = {0: [at[0]], count - 1: [at_infinity]}

    def output(power: int) -> Sketched:
        terms = [pair[power % 2] * point**power for point, pair in even_and_odd.items()]
        return functools.reduce(operator.add, terms + ends.get(power, []))

    return list(map(output, range(count)))


def _interleaved(outputs: Sequence[Sketched], dim: int, dilation: int) -> Sketched:
    """From each tile's first output, each tile's second and so on, to pixels in their order."""
    tile, by_phase = len(outputs), {}
    for number, output in enumerate(outputs):
        tiles_later, phase = divmod(number * dilation, tile)
        by_phase[phase] = output.crop(dim, _early_tiles(tile, dilation) - tiles_later, tiles_later)
    first = by_phase[0]
    joined = cat([by_phase[phase] for phase in range(tile)], dim + 1)
    return joined.reshape(*first.resized(dim, product(first.shape[dim], tile)))


def _untiled_at_once(results: Sketched, batch: Size, tiling: Tile, dilation: int) -> Sketched:
    dim, tile, shape = tiling.dim, tiling.outputs, results.resized(BATCH, batch)
    matrix = results.sketch.kept(Deferred.of(tiling.matrices.output[None]))
    outputs = matrix @ results.reshape(1, tiling.points, product(*shape))
    if dilation > 1:
        each = [outputs.crop(1, at, tile - 1 - at).reshape(*shape) for at in range(tile)]
        return _interleaved(each, dim, dilation)
    outputs = outputs.reshape(tile, product(*shape[: dim + 1]), product(*shape[dim + 1 :]))
    shape[dim] = product(shape[dim], tile)
    return outputs.permute(1, 0, 2).reshape(*shape)
