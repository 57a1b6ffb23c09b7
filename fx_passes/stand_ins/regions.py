"""torchvision's `roi_align` as a loop, so that neither graph nor memory grows with the samples."""

from __future__ import annotations

import torch
from torch import Tensor

from unclone.fx_passes.core import shapes
from unclone.fx_passes.stand_ins.padding import filled_up, first_rows

# How many values a turn looks up. They should stay in the processor's cache.
_VALUES_IN_A_TURN = 1 << 18
# How many samples a turn takes along each side of a bin.
_MOST_TAPS, _ADAPTIVE_TAPS = 4, 2


def roi_align(
    features: Tensor,
    regions: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Each turn adds a square of samples to every bin of a block of regions."""
    _, channels, height, width = features.shape
    count, pooled = regions.shape[0], (pooled_width, pooled_height)
    if not (most := shapes.upper_bound(count)):
        return features.new_zeros(0, channels, pooled_height, pooled_width)
    taps = min(sampling_ratio, _MOST_TAPS) if sampling_ratio > 0 else _ADAPTIVE_TAPS
    bins, lookups = pooled_height * pooled_width, (2 * taps) ** 2
    block = min(max(_VALUES_IN_A_TURN // (bins * lookups * shapes.upper_bound(channels)), 1), most)
    room = -(-most // block) * block

    wide = torch.promote_types(features.dtype, torch.float32)
    # A sample that counts for nothing reads a border of zeros, since 0 times infinity is NaN.
    pixels = torch.constant_pad_nd(features.permute(0, 2, 3, 1), [0, 0, 1, 0, 1, 0])
    pixels = pixels.reshape(-1, channels).to(wide)
    regions = filled_up(regions.to(wide), room)
    images = regions[:, 0].long() * ((height + 1) * (width + 1))
    grids = _grids(regions[:, 1:] * spatial_scale - 0.5 * aligned, pooled, sampling_ratio, aligned)
    squares = (grids[:, 2] / taps).ceil().long().clamp(min=1).view(-1, block, 2).amax(1)
    # As tensors, since a loop's body cannot use a dynamic size from outside.
    sizes = torch.cat([torch.full((1,), size) for size in (width, height)])

    def has_regions(first: Tensor, square: Tensor, result: Tensor, *given: Tensor) -> Tensor:
        return (first < given[-1])[0]

    def turn(first: Tensor, square: Tensor, result: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        pixels, images, grids, squares, sizes, _ = given
        own = first + torch.arange(block)
        across, down = squares.index_select(0, first // block).unbind(1)
        steps = torch.cat([square % across, square // across])[:, None] * taps + torch.arange(taps)
        grid = grids.index_select(0, own)
        (columns, x_weights), (rows, y_weights) = (
            _neighbours(steps[axis], pooled[axis], sizes[axis], grid[:, :, axis]) for axis in (0, 1)
        )
        rows = images.index_select(0, own)[:, None, None] + rows * (sizes[0] + 1)
        places = rows[:, :, None, :, None] + columns[:, None, :, None]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
        found = torch.embedding(pixels, places.view(block * bins, lookups))
        sums = weights.view(block * bins, 1, lookups).bmm(found).view(block, bins, -1).mT
        if sampling_ratio != taps:
            sums = result.index_select(0, own) + sums
        is_done = square + 1 == across * down
        return first + is_done * block, (square + 1) * ~is_done, result.index_put((own,), sums)

    start = *(images.new_zeros(1) for _ in range(2)), pixels.new_zeros(room, channels, bins)
    operands = pixels, images, grids, squares, sizes, torch.full((1,), count)
    result = torch.ops.higher_order.while_loop(has_regions, turn, start, operands)[2]
    return first_rows(result, count).unflatten(2, pooled[::-1]).to(features.dtype)


def _grids(corners: Tensor, pooled: tuple[int, int], sampling_ratio: int, aligned: bool) -> Tensor:
    """For each region: its start, the size of a bin, and a bin's samples. Each has x and then y."""
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    bins = torch.stack([extents[:, axis] / pooled[axis] for axis in (0, 1)], 1)
    counts = bins.ceil() if sampling_ratio <= 0 else torch.full_like(bins, sampling_ratio)
    return torch.stack([starts, bins, counts], 1)


def _neighbours(steps: Tensor, pooled: int, size: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, by region and bin: the two pixels around each sample, and their weights."""
    starts, bins, counts = grid[:, :, None, None].unbind(1)
    has_it = counts > steps
    counts = counts.clamp(min=1)
    at = starts + torch.arange(pooled)[:, None] * bins + (steps + 0.5) * bins / counts
    share = (has_it & (at >= -1) & (at <= size)) / counts
    at = at.clamp(min=0).minimum((size - 1).to(at.dtype))
    low = at.floor()
    weights = torch.cat([(1 - (at - low)) * share, (at - low) * share], 2)
    # The border comes first, so pixels count from 1.
    places = torch.cat([low + 1, low + 2], 2).long().minimum(size)
    return places * (weights != 0), weights
