"""The geometry that the packers share: boxes in the plane of time and address."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple


class Box(NamedTuple):
    """Bytes [low, high) during times [start, stop)."""

    start: int
    stop: int
    low: int
    high: int


# Disjoint boxes that move as one, in order of start. Addresses are relative to the shape's base.
Shape = tuple[Box, ...]


def align_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def height(shape: Shape) -> int:
    return max([box.high for box in shape], default=0)


def area(shape: Shape) -> int:
    return sum([(box.stop - box.start) * (box.high - box.low) for box in shape])


def disjoint(boxes: Sequence[Box]) -> Shape:
    """The union of the boxes. Each resulting box lasts as long as its run of bytes is unchanged."""
    if len(boxes) < 2:
        return tuple(boxes)
    boxes = _join_chains(boxes)
    if len(boxes) == 1:
        return tuple(boxes)

    addresses = sorted({address for box in boxes for address in (box.low, box.high)})
    changes: dict[int, list[tuple[range, int]]] = defaultdict(list)
    for box in boxes:
        strips = range(bisect_left(addresses, box.low), bisect_left(addresses, box.high))
        changes[box.start].append((strips, 1))
        changes[box.stop].append((strips, -1))

    depth = [0] * len(addresses)  # How many boxes cover the strip above each address.
    edges: set[int] = set()  # The addresses at which a covered strip meets an uncovered one.
    opened: dict[tuple[int, int], int] = {}
    union = []
    for time in sorted(changes):
        for strips, change in changes[time]:
            for strip in strips:
                if depth[strip] == 0 or depth[strip] + change == 0:
                    edges ^= {addresses[strip], addresses[strip + 1]}
                depth[strip] += change
        ordered = sorted(edges)
        runs = set(zip(ordered[::2], ordered[1::2], strict=True))
        for run in opened.keys() ^ runs:
            if run in runs:
                opened[run] = time
            else:
                union.append(Box(opened.pop(run), time, *run))
    return tuple(sorted(union))


def _join_chains(boxes: Iterable[Box]) -> list[Box]:
    """Join boxes that hold the same bytes with no gap in time, as in-place operators do."""
    joined: list[Box] = []
    for box in sorted(boxes, key=lambda box: (box.low, box.high, box.start)):
        last = joined[-1] if joined else None
        if last and (last.low, last.high) == (box.low, box.high) and box.start <= last.stop:
            joined[-1] = Box(last.start, max(last.stop, box.stop), box.low, box.high)
        else:
            joined.append(box)
    return joined


def roofline(shape: Shape) -> Shape:
    """The shape with everything beneath it filled in: boxes from address 0, without gaps in time.

    The skyline stacks from the bottom up and cannot reach under an overhang, so it uses this.
    """
    if len(shape) == 1 and shape[0].low == 0:
        return shape
    times = sorted({time for box in shape for time in (box.start, box.stop)})
    tops = [0] * (len(times) - 1)
    for box in sorted(shape, key=lambda box: box.high):
        first, last = bisect_left(times, box.start), bisect_left(times, box.stop)
        tops[first:last] = [box.high] * (last - first)
    steps = (Box(times[index], times[index + 1], 0, top) for index, top in enumerate(tops))
    return tuple(sorted(_join_chains(steps)))


def in_sections(shapes: Sequence[Shape]) -> tuple[list[Shape], int]:
    """Renumber time as coarsely as leaves the same boxes overlapping, and count the sections.

    A section is a moment at which a box has started since the last section and one is about to
    stop. Every other moment holds a subset of some section's boxes.
    """
    starts = sorted(box.start for shape in shapes for box in shape)
    stops = {box.stop for shape in shapes for box in shape}
    moments = sorted({starts[bisect_left(starts, stop) - 1] for stop in stops})
    renumbered = [
        tuple(
            Box(bisect_left(moments, start), bisect_right(moments, stop - 1), low, high)
            for start, stop, low, high in shape
        )
        for shape in shapes
    ]
    return renumbered, len(moments)


def loads(shapes: Iterable[Shape], sections: int) -> list[int]:
    """The bytes in use in each section."""
    changes = [0] * (sections + 1)
    for shape in shapes:
        for start, stop, low, high in shape:
            changes[start] += high - low
            changes[stop] -= high - low
    return list(accumulate(changes[:-1]))
