"""Share items out among memory spaces, and pack each space. See docs/internals/packing.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from unclone.backends.memory.packing.geometry import Shape, height, in_sections, loads
from unclone.backends.memory.packing.packer import Item, most_live, pack_shapes, shape_of
from unclone.backends.memory.packing.selection import select
from unclone.fx_passes.core.errors import UncloneError

if TYPE_CHECKING:
    from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap

DEFAULT_MEM_ID = 1
MOST_NAMES_IN_AN_ERROR = 10
# Bounds on trying again after the last bank overflows. Items are counted once for each try.
MOST_RETRIES = 6
MOST_ITEMS_RETRIED = 3_000


class NoRoom(UncloneError):
    """The banks are too small for the items."""


@dataclass(frozen=True)
class Placement:
    """The (mem_id, offset) of each item, and the bytes of each arena with its padding."""

    locations: list[tuple[int, int]]
    sizes: dict[int, int]


@dataclass(frozen=True)
class _Arena:
    """The bases of some items, by index."""

    mem_id: int
    bases: Mapping[int, int]
    size: int


@dataclass
class _Overflow(Exception):
    """Items that have nowhere to go but this bank, and do not fit in it."""

    bank: Bank
    needed: int
    culprits: list[tuple[int, int]]  # (index, bytes) of what is live at the peak, largest first.

    @property
    def shortfall(self) -> int:
        return self.needed - self.bank.size


def place(
    items: Sequence[Item],
    *,
    alignment: int,
    padding: int,
    memory_map: TargetMemoryMap | None = None,
) -> Placement:
    """Choose an arena and an offset for each item.

    `padding` follows each arena that holds any bytes. Without a `memory_map`, unpinned items go to
    arena 1. With one, the most-accessed items go to its first bank and the rest spill to the later
    ones; if they cannot, UncloneError gives the shortfall and the items that cause it.
    """
    arenas = []
    if memory_map is not None:
        arenas = _Banks(items, memory_map.banks, alignment, padding).fill()

    banked = {index for arena in arenas for index in arena.bases}
    unbounded: dict[int, list[int]] = {}
    for index, item in enumerate(items):
        if index not in banked:
            mem_id = DEFAULT_MEM_ID if item.mem_id is None else item.mem_id
            unbounded.setdefault(mem_id, []).append(index)
    for mem_id, members in unbounded.items():
        bases, size = pack_shapes([shape_of(items[index], alignment) for index in members])
        arenas.append(_Arena(mem_id, dict(zip(members, bases, strict=True)), size))

    locations = [(DEFAULT_MEM_ID, 0)] * len(items)
    sizes = {}
    for arena in arenas:
        for index, base in arena.bases.items():
            locations[index] = (arena.mem_id, base)
        if arena.bases:
            sizes[arena.mem_id] = arena.size + padding if arena.size else 0
    return Placement(locations, dict(sorted(sizes.items())))


class _Banks:
    """Fills the banks of a memory map, fastest first."""

    def __init__(
        self, items: Sequence[Item], banks: Sequence[Bank], alignment: int, padding: int
    ) -> None:
        for bank in banks:
            if (bank.alignment or alignment) % alignment:
                raise UncloneError(
                    f"Bank {bank.name!r} has alignment {bank.alignment}, which is not a multiple "
                    f"of the program's alignment, {alignment}."
                )
        self._items = items
        self._banks = banks
        self._padding = padding
        self._alignments = {bank.mem_id: bank.alignment or alignment for bank in banks}
        self._shapes = {
            bank_alignment: [shape_of(item, bank_alignment) for item in items]
            for bank_alignment in self._alignments.values()
        }
        self._unpinned = [index for index, item in enumerate(items) if item.mem_id is None]
        self._pins = {
            bank.mem_id: [index for index, item in enumerate(items) if item.mem_id == bank.mem_id]
            for bank in banks
        }

    def fill(self) -> list[_Arena]:
        try:
            pinned = [self._pack(bank, self._pins[bank.mem_id]) for bank in self._banks]
        except _Overflow as overflow:
            raise NoRoom(self._explain(overflow, pins_alone=True)) from None

        overflows: list[_Overflow] = []
        for weights in self._weightings(overflows):
            try:
                return self._fill_by(weights, pinned)
            except _Overflow as overflow:
                overflows.append(overflow)
        nearest = min(overflows, key=lambda overflow: overflow.shortfall)
        raise NoRoom(self._explain(nearest, pins_alone=False))

    def _weightings(self, overflows: Sequence[_Overflow]) -> Iterator[list[int]]:
        """What each item is worth in a fast bank. After an overflow, fitting outranks speed."""
        # Add 1, so that an item without counted accesses is still worth a place in a fast bank.
        accesses = [item.accesses + 1 for item in self._items]
        yield accesses
        if len(self._banks) == 1 or self._is_hopeless():
            return
        per_byte = sum(accesses)
        relieving = accesses.copy()
        for _ in range(min(MOST_RETRIES, MOST_ITEMS_RETRIED // len(self._items))):
            for index, size in overflows[-1].culprits:
                relieving[index] += size * per_byte
            yield relieving
        yield [height(shape) ** 2 + 1 for shape in self._shapes_in(self._banks[-1])]

    def _is_hopeless(self) -> bool:
        indices = chain(self._unpinned, *self._pins.values())
        return most_live([self._items[i] for i in indices]) > sum(map(self._room, self._banks))

    def _fill_by(self, weights: Sequence[int], pinned: Sequence[_Arena]) -> list[_Arena]:
        arenas = []
        waiting = self._unpinned
        for bank, pins in zip(self._banks, pinned, strict=True):
            arena = pins
            if waiting and bank is self._banks[-1]:
                arena = self._pack(bank, [*pins.bases, *waiting])
            elif waiting:
                shapes = self._shapes_in(bank)
                bases = select(shapes, weights, pins.bases, waiting, self._room(bank))
                size = max((base + height(shapes[i]) for i, base in bases.items()), default=0)
                arena = _Arena(bank.mem_id, bases, size)
            arenas.append(arena)
            waiting = [index for index in waiting if index not in arena.bases]
        return arenas

    def _shapes_in(self, bank: Bank) -> list[Shape]:
        return self._shapes[self._alignments[bank.mem_id]]

    def _room(self, bank: Bank) -> int:
        return max(0, bank.size - self._padding)

    def _pack(self, bank: Bank, members: Sequence[int]) -> _Arena:
        shapes = [self._shapes_in(bank)[index] for index in members]
        bases, size = pack_shapes(shapes)
        needed = size + self._padding if size else 0
        if needed > bank.size:
            culprits = [(members[position], size) for position, size in _live_at_peak(shapes)]
            raise _Overflow(bank, needed, culprits)
        return _Arena(bank.mem_id, dict(zip(members, bases, strict=True)), size)

    def _explain(self, overflow: _Overflow, *, pins_alone: bool) -> str:
        bank, culprits = overflow.bank, overflow.culprits
        lines = [
            f"Bank {bank.name!r} (mem_id {bank.mem_id}) is {overflow.shortfall:,} bytes short: it "
            f"has {bank.size:,} and needs {overflow.needed:,}. At its peak it holds:"
        ]
        lines += _listed(self._items, culprits)
        if self._padding:
            lines.append(f"  padding: {self._padding:,} bytes")
        if pins_alone:
            lines.append("A pinned tensor cannot spill. Give this bank more room, or remove a pin.")
        else:
            lines.append("Give a bank more room, or declare another bank.")
        return "\n".join(lines)


def describe_peak(items: Sequence[Item]) -> str:
    """A line for each of the largest items in use when the most bytes are."""
    return "\n".join(_listed(items, _live_at_peak([shape_of(item, 1) for item in items])))


def _listed(items: Sequence[Item], culprits: Sequence[tuple[int, int]]) -> list[str]:
    lines = [
        f"  {items[index].name}: {size:,} bytes{'' if items[index].mem_id is None else ', pinned'}"
        for index, size in culprits[:MOST_NAMES_IN_AN_ERROR]
    ]
    if unnamed := culprits[MOST_NAMES_IN_AN_ERROR:]:
        lines.append(f"  {len(unnamed):,} more: {sum(size for _, size in unnamed):,} bytes")
    return lines


def _live_at_peak(shapes: Sequence[Shape]) -> list[tuple[int, int]]:
    """The position and bytes of each shape in use when the most bytes are, largest first."""
    shapes, sections = in_sections(shapes)
    if not sections:
        return []
    live = loads(shapes, sections)
    peak = live.index(max(live))
    sizes = [
        sum(box.high - box.low for box in shape if box.start <= peak < box.stop) for shape in shapes
    ]
    return sorted(((i, size) for i, size in enumerate(sizes) if size), key=lambda pair: -pair[1])
