"""Give every storage an offset in one arena, so that none overlaps another while both are live.

Work is counted, never timed, so the same items always get the same plan.
See docs/internals/packing.md.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import add

from unclone.backends.memory.packing import geometry
from unclone.backends.memory.packing.first_fit import FirstFit, is_sparse
from unclone.backends.memory.packing.geometry import Box, Shape
from unclone.backends.memory.packing.skyline import stack

# The budget for first fit's further passes, in passes and in its own units of work.
REORDER_PASSES = 30
REORDER_WORK = 2_000_000


@dataclass(frozen=True)
class Extent:
    """Bytes [offset, offset + size) of an item, in use from step start to step end inclusive."""

    start: int
    end: int
    offset: int
    size: int


@dataclass(frozen=True)
class Item:
    """One storage: a rigid group of extents, which may overlap each other.

    `accesses` is the bytes read and written. `mem_id` pins the item to one arena.
    """

    name: str
    extents: tuple[Extent, ...]
    accesses: int = 0
    mem_id: int | None = None


def most_live(items: Sequence[Item]) -> int:
    """The most distinct bytes in use at any step. No arena can be smaller."""
    shapes, sections = geometry.in_sections([shape_of(item, 1) for item in items])
    return max(geometry.loads(shapes, sections), default=0)


def pack(items: Sequence[Item], alignment: int, *, effort: int = 1) -> tuple[list[int], int]:
    """Each item's aligned base offset, and the arena's aligned size.

    With `effort=0`, first fit makes one pass. Every other value means the same as 1.
    """
    return pack_shapes([shape_of(item, alignment) for item in items], reorder=effort != 0)


def shape_of(item: Item, alignment: int) -> Shape:
    """The item's bytes, widened to whole aligned blocks so that every base comes out aligned."""
    if alignment < 1:
        raise ValueError(f"alignment must be positive, not {alignment}")
    boxes = []
    for extent in item.extents:
        if extent.end < extent.start or extent.offset < 0 or extent.size < 0:
            raise ValueError(f"{item.name} has an impossible extent: {extent}")
        if extent.size:
            low = extent.offset - extent.offset % alignment
            high = geometry.align_up(extent.offset + extent.size, alignment)
            boxes.append(Box(extent.start, extent.end + 1, low, high))
    return geometry.disjoint(boxes)


def pack_shapes(shapes: Sequence[Shape], *, reorder: bool = True) -> tuple[list[int], int]:
    shapes, sections = geometry.in_sections(shapes)
    bases = [0] * len(shapes)
    # Rectangles that are always live, such as state, go to the bottom and out of the problem.
    bottom = 0
    rest = []
    for index, shape in enumerate(shapes):
        if len(shape) == 1 and shape[0][:3] == (0, sections, 0):
            bases[index] = bottom
            bottom += shape[0].high
        elif shape:
            rest.append(index)
    if not rest:
        return bases, bottom

    packed, size = _smallest([shapes[index] for index in rest], sections, reorder)
    for index, base in zip(rest, packed, strict=True):
        bases[index] = bottom + base
    return bases, bottom + size


def _smallest(shapes: Sequence[Shape], sections: int, reorder: bool) -> tuple[list[int], int]:
    """Try first fit, and the skyline if that does not reach the lower bound."""
    heights = list(map(geometry.height, shapes))
    bound = max(*geometry.loads(shapes, sections), *heights)
    # To begin with, the shapes lie end to end.
    *best, size = accumulate(heights, initial=0)
    for bases in _plans(shapes, sections, bound, reorder):
        if (top := max(map(add, bases, heights))) < size:
            best, size = bases, top
        if size == bound:
            break
    return best, size


def _plans(
    shapes: Sequence[Shape], sections: int, bound: int, reorder: bool
) -> Iterator[list[int]]:
    if is_sparse(shapes):
        first_fit = FirstFit(shapes)
        passes = min(REORDER_PASSES, REORDER_WORK // first_fit.work_per_pass) if reorder else 0
        yield from islice(first_fit.plans(bound), 1 + passes)
    yield stack([geometry.roofline(shape) for shape in shapes], sections)
