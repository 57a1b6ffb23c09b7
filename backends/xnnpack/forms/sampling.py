"""Bilinear `grid_sample` as four lookups of whole pixels, which XNNPACK weighs and adds.

The portable kernel works out the same neighbours and weights again for each channel. Zero padding
is left alone, since Arm has a vectorized kernel for that, which is faster than this form.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import Tensor

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_BILINEAR_AT_BORDERS = (0, 1)
# Pixels are numbered in float32, which is exact up to this.
_MOST_PIXELS = 1 << 24
_OPERATORS = 40
_REASON = "looking up whole pixels is faster"


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def sample_whole_pixels(rewriter: Rewriter) -> None:
    for node in rewriter.calls("grid_sampler_2d"):
        image, grid, mode, padding, aligns_corners = ops.arguments(node).values()
        tensors = [shapes.value(one) for one in (image, grid, node)]
        if (mode, padding) != _BILINEAR_AT_BORDERS or not common.is_fit(rewriter, image, node):
            continue
        if any(one.dtype != torch.float32 or not shapes.is_static(one) for one in tensors):
            continue
        batch, channels, height, width = tensors[0].shape
        costs, results = common.costs(rewriter), common.elements(node)
        # The image is transposed and padded. Each result is looked up, weighed and added 4 times.
        spent = common.elements(image) * (costs.transposed + 1) + results * (12 + costs.transposed)
        spent += results // channels * 16 * costs.run + 2 * costs.call + _OPERATORS * costs.operator
        fits = batch * (height + 1) * (width + 1) <= _MOST_PIXELS
        if fits and common.pays(results * costs.portable_sample, spent):
            grid = common.in_order(rewriter.before(node), grid, [0, 1, 2, 3])
            common.replace(rewriter, image, node, _sampled, grid, aligns_corners, reason=_REASON)


def _sampled(image: Tensor, grid: Tensor, aligns_corners: bool) -> Tensor:
    batch, channels, height, width = image.shape

    def number(value: float) -> Tensor:
        return torch.tensor([value], dtype=torch.float32)

    # One more row and column of zeros, so that the last ones have neighbours too.
    row, plane, points = width + 1, (height + 1) * (width + 1), math.prod(grid.shape[:3])
    framed = torch.constant_pad_nd(image.permute(0, 2, 3, 1), [0, 0, 0, 1, 0, 1], 0.0)
    pixels = framed.reshape(batch * plane, channels)
    positions, lows, weights = grid.reshape(points, 2).mT, [], []
    for axis, size in enumerate((width, height)):
        at = positions[axis : axis + 1] * number((size - aligns_corners) / 2)
        at = (at + number((size - 1) / 2)).clamp(0, size - 1)
        lows.append(at.floor())
        beyond = at - lows[-1]
        weights.append([number(1) - beyond, beyond])
    numbers = (lows[1] * number(row) + lows[0]).reshape(batch, points // batch)
    numbers = (numbers + (torch.arange(batch)[:, None] * plane).float()).to(torch.int64)
    # A NaN in the grid must not become an index outside the image.
    numbers = numbers.clamp(0, batch * plane - row - 2)
    terms = []
    for down, across in itertools.product(range(2), repeat=2):
        found = torch.embedding(pixels, numbers + (down * row + across)).reshape(points, channels)
        terms.append(found * (weights[0][across] * weights[1][down]).reshape(points, 1))
    return functools.reduce(torch.add, terms).reshape(*grid.shape[:3], channels).permute(0, 3, 1, 2)
