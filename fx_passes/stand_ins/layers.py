"""Layers in which the data chooses the weights, or the pixels that they meet."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.core import shapes


def grouped_mm(
    rows: Tensor, weights: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Tensor:
    """A few rows each look their matrix up. Of many, each meets all, and then keeps one product."""
    if bias is not None or dtype not in (None, rows.dtype) or weights.dim() != 3:
        return NotImplemented
    if ends is None:
        return rows.bmm(weights)
    count, groups = rows.shape[0], weights.shape[0]
    places = torch.arange(count)
    # PyTorch leaves the rows behind the last group undefined.
    own = (places[:, None] >= ends[:-1]).sum(1)
    if shapes.upper_bound(count) <= shapes.upper_bound(groups):
        return rows[:, None].bmm(weights.index_select(0, own))[:, 0]
    products = rows.expand(groups, -1, -1).bmm(weights)
    return products.flatten(0, 1).index_select(0, own * count + places)


def deform_conv2d(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    """Samples the image for each tap. The taps then count as channels of a 1x1 convolution."""
    strides, pads, dilations = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    batch, channels, *sides = x.shape
    kernel, result = weight.shape[2:], offsets.shape[2:]
    wide = torch.promote_types(x.dtype, torch.float32)
    offsets = offsets.to(wide).reshape(batch * offset_groups, *kernel, 2, *result)

    def places(axis: int) -> Tensor:
        """From -1 to 1, as `grid_sample` takes them."""
        taps = torch.arange(kernel[axis]).view(-1, *[1] * (3 - axis)) * dilations[axis]
        steps = torch.arange(result[axis]).view(-1, *[1] * (1 - axis)) * strides[axis]
        pixels = offsets[:, :, :, axis] + (taps + steps - pads[axis])
        return (pixels * 2 + 1) / sides[axis] - 1

    grid = torch.stack([places(1), places(0)], -1).flatten(1, 3)
    images = x.to(wide).reshape(batch * offset_groups, -1, *sides)
    samples = torch.nn.functional.grid_sample(images, grid, align_corners=False)
    if has_mask:
        samples = samples * mask.reshape(batch * offset_groups, 1, -1, result[1])
    samples = samples.reshape(batch, channels * kernel[0] * kernel[1], *result).to(x.dtype)
    return torch.conv2d(samples, weight.flatten(1)[:, :, None, None], bias, groups=groups)
