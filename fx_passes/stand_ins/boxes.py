"""torchvision's operators on boxes. Each is a loop, so that memory does not grow with the work."""

from __future__ import annotations

import itertools
from typing import Any

import numpy
import torch
from torch import Tensor

from unclone.fx_passes.core import shapes
from unclone.fx_passes.stand_ins import ordering

while_loop = torch.ops.higher_order.while_loop


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Each turn keeps the best box that is left, and drops those that overlap it."""
    order = ordering.sort(scores, descending=True)[1]
    sides = boxes[order].to(torch.promote_types(boxes.dtype, torch.float32))
    # A loop's operands must not share storage.
    left, top, right, bottom = (side.clone() for side in _filled_up(sides).T.contiguous())
    limit = iou_threshold if sides.dtype == torch.float64 else _float32_below(iou_threshold)

    def any_left(waiting: Tensor, *_: Tensor) -> Tensor:
        return waiting.any()

    def keep_the_best(waiting: Tensor, kept: Tensor, *all_boxes: Tensor) -> tuple[Tensor, Tensor]:
        # The first that waits. `argmax` would need a cast, which costs ten times the search.
        best = waiting.max(0, keepdim=True).indices
        overlap = _overlap(all_boxes, [one.index_select(0, best) for one in all_boxes])
        is_dropped = (overlap > limit).index_put((best,), torch.ones(1, dtype=torch.bool))
        return waiting & ~is_dropped, kept.index_put((best,), torch.ones(1, dtype=torch.bool))

    waiting = _filled_up(torch.ones_like(order, dtype=torch.bool))
    first = waiting, torch.zeros_like(waiting)
    areas = (right - left) * (bottom - top)
    _, kept = while_loop(any_left, keep_the_best, first, (left, top, right, bottom, areas))
    return _filled_up(order)[ordering.places_of(kept)]


def _filled_up(rows: Tensor) -> Tensor:
    """A loop cannot take a size that depends on data, so such rows get zeros up to their bound."""
    if not shapes.is_data_dependent(rows):
        return rows
    room = rows.new_zeros(shapes.upper_bound(rows.shape[0]), *rows.shape[1:])
    return room.index_put((torch.arange(rows.shape[0]),), rows)


def _float32_below(number: float) -> float:
    """torchvision compares a float32 with a double, which is the same as comparing it with this."""
    near = numpy.float32(number)
    return float(near if float(near) <= number else numpy.nextafter(near, numpy.float32("-inf")))


def _overlap(one: Any, other: Any) -> Tensor:
    """Intersection over union, for two lists of left, top, right, bottom and area."""
    width, height = (
        (one[at + 2].minimum(other[at + 2]) - one[at].maximum(other[at])).clamp(min=0)
        for at in (0, 1)
    )
    shared = width * height
    return shared / (other[4] + one[4] - shared)


def roi_align(
    features: Tensor,
    regions: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Each turn adds one sample to every bin of every region."""
    if sampling_ratio <= 0 and shapes.is_data_dependent(regions):
        settings = spatial_scale, pooled_height, pooled_width, sampling_ratio, aligned
        padded = roi_align(features, _filled_up(regions), *settings)
        return padded.index_select(0, torch.arange(regions.shape[0]))
    _, channels, height, width = features.shape
    wide = torch.promote_types(features.dtype, torch.float32)
    pixels = features.permute(0, 2, 3, 1).reshape(-1, channels).to(wide)
    # A sample that counts for nothing reads a first pixel of zeros, since 0 times infinity is NaN.
    pixels = torch.constant_pad_nd(pixels, [0, 0, 1, 0])
    images = regions[:, 0].long() * (height * width) + 1
    # From here on, the last dimension has x and then y.
    corners = regions[:, 1:].to(wide) * spatial_scale - 0.5 * aligned
    starts, extents = corners[:, :2].clone(), corners[:, 2:] - corners[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    bins = torch.stack([extents[:, 0] / pooled_width, extents[:, 1] / pooled_height], 1)
    counts = bins.ceil() if sampling_ratio <= 0 else torch.full_like(bins, sampling_ratio)
    # As a tensor, since a loop's body cannot use a dynamic size from outside.
    sizes = torch.cat([torch.full((1,), size) for size in (width, height)])

    def sampled(x: Any, y: Any, pixels: Tensor, images: Tensor, *given: Tensor) -> Tensor:
        sizes, *grids = given
        columns, rows = (
            _neighbours(step, pooled, sizes[axis], *(grid[:, axis, None] for grid in grids))
            for axis, (step, pooled) in enumerate(((x, pooled_width), (y, pooled_height)))
        )
        total: Any = 0
        for (column, across), (row, down) in itertools.product(columns, rows):
            places = images[:, None, None] + row[:, :, None] * sizes[0] + column[:, None]
            weights = down[:, :, None] * across[:, None]
            found = torch.embedding(pixels, (places * (weights != 0)).flatten())
            total = total + found * weights.reshape(-1, 1)
        return total

    operands = pixels, images, sizes, starts, bins, counts
    if sampling_ratio > 0:
        steps = itertools.product(range(sampling_ratio), repeat=2)
        total = sum(sampled(x, y, *operands) for y, x in steps)
    else:
        most = torch.cat([counts, counts.new_zeros(1, 2)]).amax(0).long()

        def has_samples(turn: Tensor, total: Tensor, most: Tensor, *_: Tensor) -> Tensor:
            return turn < most[0] * most[1]

        def add_one(
            turn: Tensor, total: Tensor, most: Tensor, *given: Tensor
        ) -> tuple[Tensor, ...]:
            return turn + 1, total + sampled(turn % most[0], turn // most[0], *given)

        zeros = pixels.new_zeros(regions.shape[0] * pooled_height * pooled_width, channels)
        first = torch.zeros((), dtype=torch.int64), zeros
        total = while_loop(has_samples, add_one, first, (most, *operands))[1]
    by_regions = total.reshape(-1, pooled_height, pooled_width, channels).permute(0, 3, 1, 2)  # type: ignore[union-attr]
    return by_regions.contiguous().to(features.dtype)


def _neighbours(
    step: Any, pooled: int, size: Tensor, starts: Tensor, bins: Tensor, counts: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: the two pixels around this sample of each bin, each with its weight."""
    has_it = counts > step
    counts = counts.clamp(min=1)
    at = starts + torch.arange(pooled) * bins + (step + 0.5) * bins / counts
    share = (has_it & (at >= -1) & (at <= size)) / counts
    at = at.clamp(min=0).minimum((size - 1).to(at.dtype))
    low = at.floor()
    before, after = low.long(), (low.long() + 1).minimum(size - 1)
    return [(before, (1 - (at - low)) * share), (after, (at - low) * share)]
