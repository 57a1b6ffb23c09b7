"""Bilinear `grid_sample` as four lookups of whole pixels, which XNNPACK weighs and adds.

The portable kernel works out the same neighbours and weights again for each channel. Zero padding
is left alone, since Arm has a vectorized kernel for that, which is faster than this form.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_BILINEAR_AT_BORDERS = (0, 1)
# Pixels are numbered in float32, which is exact up to this.
_MOST_PIXELS = 1 << 24
_OPERATORS = 40


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def sample_whole_pixels(rewriter: Rewriter) -> None:
    for node in rewriter.calls("grid_sampler_2d"):
        image, grid, mode, padding, _ = ops.arguments(node).values()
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
            form = functools.partial(_sampled, rewriter, node)
            common.replace(rewriter, image, node, form, "looking up whole pixels is faster")


def _sampled(rewriter: Rewriter, node: Node, build: Builder, image: Node) -> Node:
    _, grid, _, _, aligns_corners = ops.arguments(node).values()
    batch, channels, height, width = shapes.value(image).shape
    add, multiply = (functools.partial(build, op) for op in (aten.add.Tensor, aten.mul.Tensor))

    def constant(numbers: object) -> Node:
        return common.constant(rewriter, torch.as_tensor(numbers), node, torch.float32)

    # One more row and column of zeros, so that the last ones have neighbours too.
    row, plane = width + 1, (height + 1) * (width + 1)
    by_pixels = build.permute(image, [0, 2, 3, 1])
    framed = build(aten.constant_pad_nd.default, by_pixels, [0, 0, 0, 1, 0, 1], 0.0)
    pixels, points = build.view(framed, [batch * plane, channels]), common.elements(grid) // 2
    pairs = build.view(common.in_order(build, grid, [0, 1, 2, 3]), [points, 2])
    positions, lows, weights = build.permute(pairs, [1, 0]), [], []
    for axis, size in enumerate((width, height)):
        at = build(aten.slice.Tensor, positions, 0, axis, axis + 1)
        at = add(multiply(at, constant([(size - aligns_corners) / 2])), constant([(size - 1) / 2]))
        at = build(aten.clamp.default, at, 0, size - 1)
        lows.append(build(aten.floor.default, at))
        beyond = build(aten.sub.Tensor, at, lows[-1])
        weights.append([build(aten.sub.Tensor, constant([1.0]), beyond), beyond])
    numbers = build.view(add(multiply(lows[1], constant([row])), lows[0]), [batch, points // batch])
    numbers = add(numbers, constant(torch.arange(batch)[:, None] * plane))
    numbers = rewriter.as_tensor(numbers, torch.int64, node)
    # A NaN in the grid must not become an index outside the image.
    numbers = build(aten.clamp.default, numbers, 0, batch * plane - row - 2)
    terms = []
    for down, across in itertools.product(range(2), repeat=2):
        shifted = build(aten.add.Scalar, numbers, down * row + across)
        found = build.view(build(aten.embedding.default, pixels, shifted), [points, channels])
        weight = multiply(weights[0][across], weights[1][down])
        terms.append(multiply(found, build.view(weight, [points, 1])))
    total = build.view(functools.reduce(add, terms), [*shapes.value(grid).shape[:3], channels])
    return build.permute(total, [0, 3, 1, 2])
