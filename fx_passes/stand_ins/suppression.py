"""Non-maximum suppression as a loop over blocks of boxes, in order of their scores.

A block is compared with the boxes that were kept so far, a block of those at a time, and then with
itself. The loop ends with the boxes, or once as many are kept as the program goes on to read.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, shapes, size_bounds
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.stand_ins import ordering
from unclone.fx_passes.stand_ins.padding import as_size, filled_up, first_rows

TORCHVISIONS, OURS = "torchvision::nms", "unclone::nms"
# A few matrices of this side fit into a core's cache. Smaller ones are too short for threads.
_BLOCK = 256
# How long a chain of boxes, each of which drops the next, one turn can follow.
_ROUNDS = 5


@functools.cache
def operator() -> Any:
    """`nms` in which only boxes of one group drop each other, and that keeps at most `most`."""
    schema = (
        "(Tensor boxes, Tensor scores, float iou_threshold, Tensor? groups, int? most) -> Tensor"
    )
    defined = torch.library.custom_op(OURS, _in_eager, mutates_args=(), schema=schema)

    @defined.register_fake
    def _(boxes: Tensor, scores: Tensor, *_: Any) -> Tensor:
        count = torch.library.get_ctx().new_dynamic_size()
        return scores.new_empty(count, dtype=torch.int64)

    return torch.ops.unclone.nms.default


def _in_eager(
    boxes: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None, most: int | None
) -> Tensor:
    groups = torch.zeros_like(scores) if groups is None else groups
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        (own,) = torch.where(groups == group)
        is_kept[own[torch.ops.torchvision.nms(boxes[own], scores[own], iou_threshold)]] = True
    order = scores.argsort(stable=True, descending=True)
    return order[is_kept[order]][:most]


def stop_at_the_cap(nodes: Iterable[Node]) -> None:
    """Tell each `nms` how many of its results are read, as 100 are in `kept[:100]`.

    All become our own operator, since each trace of torchvision's would claim two results again.
    """
    for node in nodes:
        if ops.kind(node) in (TORCHVISIONS, OURS):
            given, most = ops.arguments(node), _rows_read(node)
            node.args = *list(given.values())[:3], given.get("groups"), given.get("most") or most
            node.target, node.kwargs = operator(), {}


def _rows_read(rows: Node) -> int | None:
    """None if that may be all."""
    counts: list[Any] = []
    for user in rows.users:
        match ops.kind(user), user.args:
            case "slice", (_, 0, int() | None as start, int(end), *_) if min(start or 0, end) >= 0:
                counts.append(end if end <= size_bounds.MOST_OF_A_SIZE else None)
            case "index", (source, [_]) if source is not rows:
                counts.append(_rows_read(user))
            case "sym_size", (_, 0):
                counts += map(_rows_counted, user.users)
            case _:
                return None
    return None if None in counts else max(counts, default=None)


def _rows_counted(user: Node) -> int | None:
    """Beyond how many rows their number makes no difference to this use of it."""
    match ops.kind(user), user.args:
        case ("sym_min", (int(count), _) | (_, int(count))) | ("ge", (_, int(count))):
            return count
        case "sym_constrain_range_for_size", _ if not user.kwargs:
            return 0
    return None


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    groups: Tensor | None = None,
    most: int | None = None,
) -> Tensor:
    if not iou_threshold >= 0:
        raise UncloneError(f"The threshold of `nms` is {iou_threshold}. Give one of 0 or more.")
    if not (bound := shapes.upper_bound(scores.shape[0])):
        return scores.new_zeros(0, dtype=torch.int64)
    size, cap = min(_BLOCK, bound), min(most or bound, bound)
    order = ordering.sort(scores, descending=True)[1]
    table = _table(boxes, groups).index_select(0, order)
    # A last block may overshoot the cap, and one more place takes the boxes that are dropped.
    room = cap + 2 * size

    def goes_on(start: Tensor, compared: Tensor, count: Tensor, *others: Tensor) -> Tensor:
        return ((start < others[-1]) & (count < cap))[0]

    def turn(
        start: Tensor,
        compared: Tensor,
        count: Tensor,
        waiting: Tensor,
        kept: Tensor,
        *given: Tensor,
    ) -> tuple[Tensor, ...]:
        """`waiting` is 1 for the block's boxes that none of the first `compared` has dropped."""
        table, is_earlier, total = given
        steps = torch.arange(size)
        own, is_last = start + steps, compared >= count
        rivals = own.where(is_last, kept.index_select(0, compared + steps))
        drops = _drops(table.index_select(1, own), table.index_select(1, rivals), iou_threshold)
        survives, is_settled = _among_themselves(waiting, drops * is_earlier)
        is_settled = is_settled & is_last
        is_kept = is_settled & survives & (own < total)
        counts = count + is_kept.cumsum(0)
        return (
            start + is_settled.sum(),
            (compared + size) * ~is_last,
            counts[-1:].clone(),
            _left_by(torch.ones_like(waiting), waiting, drops).masked_fill(is_last, 1),
            kept.index_put(((counts - 1).where(is_kept, room - 1),), own),
        )

    # Until it is filled, a place in `kept` names a box without area.
    first = *(order.new_zeros(1) for _ in range(3)), table.new_ones(1, 1, size)
    places = torch.arange(size, dtype=table.dtype)
    is_earlier = (places[None, None] - places[:, None]).clamp(0, 1)
    columns = filled_up(table, bound + size).T.contiguous()
    operands = columns, is_earlier, torch.full((1,), scores.shape[0])
    _, _, count, _, kept = torch.ops.higher_order.while_loop(
        goes_on, turn, (*first, torch.full((room,), bound)), operands
    )
    return filled_up(order, bound)[first_rows(kept, as_size(count.clamp(max=cap), cap))]


def _table(boxes: Tensor, groups: Tensor | None) -> Tensor:
    """A row for each box: its sides, its area, and its group if it has one."""
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    areas = (boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])
    table = torch.cat([boxes, areas], 1)
    # A box without a finite area overlaps no other. As zeros it does the same, and brings no NaN.
    table = table.where(areas.abs() < torch.inf, 0)
    if groups is None:
        return table
    numbers = groups.to(table.dtype)
    is_exact = (numbers.to(groups.dtype) == groups) & (numbers.abs() < torch.inf)
    compat.assert_tensor(is_exact.all(), "the boxes' dtype can hold the number of each group")
    return torch.cat([table, numbers[:, None]], 1)


def _drops(boxes: Tensor, rivals: Tensor, iou_threshold: float) -> Tensor:
    """By rival and box: 1 or more if that drops this, else 0. XNNPACK has no comparison."""
    one, other = boxes[:, None].split(1), rivals[:, :, None].split(1)
    width, height = (
        (one[at + 2].minimum(other[at + 2]) - one[at].maximum(other[at])).relu() for at in (0, 1)
    )
    shared = width * height
    # A box without area shares none, and so any union above 0 will do for it.
    own_area, area = (x[4].clamp(min=torch.finfo(boxes.dtype).tiny) for x in (one, other))
    union = area + own_area - shared
    limit = iou_threshold if boxes.dtype == torch.float64 else _float32_below(iou_threshold)
    drops = (shared / union - limit).relu().ceil()
    return drops if len(one) == 5 else (drops - (one[5] - other[5]).abs().ceil() * 2).relu()


def _left_by(rivals: Tensor, waiting: Tensor, drops: Tensor) -> Tensor:
    return (waiting - rivals.bmm(drops)).relu()


def _among_themselves(waiting: Tensor, drops: Tensor) -> tuple[Tensor, Tensor]:
    """Which boxes survive, and for which that is certain.

    A box's fate depends only on earlier ones. So a guess is right up to the first box at which
    another round changes it.
    """
    guess = waiting
    for _ in range(_ROUNDS):
        before, guess = guess, _left_by(guess, waiting, drops)
    return guess.flatten() > 0, (guess != before).flatten().cumsum(0) == 0


def _float32_below(number: float) -> float:
    """torchvision compares a float32 with a double, which is the same as comparing it with this."""
    near = numpy.float32(number)
    return float(near if float(near) <= number else numpy.nextafter(near, numpy.float32("-inf")))
