"""Give every storage an offset in one arena, so that none overlaps another while both are live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Extent:
    """Bytes [offset, offset + size) of an item, in use from step start to step end inclusive."""

    start: int
    end: int
    offset: int
    size: int


@dataclass(frozen=True)
class Item:
    """One storage: a rigid group of extents, which may overlap each other."""

    name: str
    extents: tuple[Extent, ...]
    accesses: int = 0
    mem_id: int | None = None


def most_live(items: Sequence[Item]) -> int:
    """The most distinct bytes in use at any step. No arena can be smaller."""
    live: dict[int, int] = defaultdict(int)
    for item in items:
        for step in {s for e in item.extents for s in range(e.start, e.end + 1)}:
            top = 0
            for e in sorted(item.extents, key=lambda e: e.offset):
                if e.start <= step <= e.end and e.size:
                    live[step] += max(0, e.offset + e.size - max(top, e.offset))
                    top = max(top, e.offset + e.size)
    return max(live.values(), default=0)


def pack(items: Sequence[Item], alignment: int) -> tuple[list[int], int]:
    """Each item's aligned base offset, and the arena's aligned size."""
    bases = [0] * len(items)
    placed: list[tuple[int, int, int, int]] = []
    order = sorted(
        range(len(items)), key=lambda i: -max((e.size for e in items[i].extents), default=0)
    )
    for index in order:
        extents = [e for e in items[index].extents if e.size]
        base = 0
        for low, high in sorted(
            (low - e.offset - e.size, high - e.offset)
            for e in extents
            for start, end, low, high in placed
            if start <= e.end and e.start <= end
        ):
            if low < base < high:
                base = -(-high // alignment) * alignment
        bases[index] = base
        placed += [(e.start, e.end, base + e.offset, base + e.offset + e.size) for e in extents]
    return bases, -(-max((box[3] for box in placed), default=0) // alignment) * alignment
