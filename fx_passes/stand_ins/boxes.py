"""torchvision's `nms` as a loop, so that memory does not grow with the work."""

from __future__ import annotations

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
