"""Share items out among memory spaces, and pack each space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unclone.backends.memory.packing import Item, pack


@dataclass(frozen=True)
class Placement:
    """The (mem_id, offset) of each item, and the bytes of each arena with its padding."""

    locations: list[tuple[int, int]]
    sizes: dict[int, int]


def place(
    items: Sequence[Item],
    *,
    alignment: int,
    padding: int,
    memory_map: Any = None,
    reserved: Mapping[int, int] | None = None,
) -> Placement:
    """Choose an arena and an offset for each item."""
    if memory_map is not None:
        raise NotImplementedError("memory_map")
    sizes = dict(reserved or {})
    locations = [(1, 0)] * len(items)
    homes = [1 if item.mem_id is None else item.mem_id for item in items]
    for mem_id in sorted(set(homes)):
        members = [index for index, home in enumerate(homes) if home == mem_id]
        bases, size = pack([items[index] for index in members], alignment)
        start = -(-sizes.get(mem_id, 0) // alignment) * alignment
        for index, base in zip(members, bases, strict=True):
            locations[index] = (mem_id, start + base)
        sizes[mem_id] = start + size + (padding if size else 0)
    return Placement(locations, sizes)
