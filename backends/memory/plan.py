"""Chooses a schedule and a sharing for a body and those inside it, and lists what to pack."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from unclone.backends.memory import outgraph, schedules
from unclone.backends.memory.model import Body, Home, Step, Value
from unclone.backends.memory.packing.geometry import loads
from unclone.backends.memory.packing.packer import Extent, Item, most_live, shape_of
from unclone.backends.memory.sharing import Sharing, Storage
from unclone.fx_passes.core import ops, origin

# Bands go to the fast memory ahead of whole tensors.
_BANDS_FIRST = 1 << 16


@dataclass(eq=False)
class Plan:
    sharing: Sharing
    nested: dict[Step, list[Plan]] = field(default_factory=dict)

    @property
    def duration(self) -> int:
        """Its length in the packer's time steps, with those of the bodies that it calls."""
        inside = sum(plan.duration for plans in self.nested.values() for plan in plans)
        return self.sharing.end + 1 + inside

    def items(self, clock: int = 0) -> Iterator[tuple[Storage, int, Item]]:
        """Each storage that needs arena space, its lowest offset, and its shape in time."""
        begins, ends = self._ticks(clock)
        for step in filter(self.nested.__contains__, self.sharing.schedule):
            start = begins[self.sharing.time[step]] + 1
            for plan in self.nested[step]:
                yield from plan.items(start)
                start += plan.duration
        sharing = self.sharing
        for storage in sharing.storages():
            home = storage.anchor.home if storage.anchor else None
            if home not in (None, Home.STATE, Home.MUTATED_INPUT):
                continue
            lowest = min(sharing.offset[value] for value in storage.values)
            extents = [
                Extent(start, end, sharing.offset[value] - lowest, value.nbytes)
                for value in storage.values
                for start, end in self._times(value, home is Home.STATE, begins, ends)
            ]
            accesses = sum(v.nbytes * (1 + len(v.readers)) for v in storage.values)
            if holds_only_bands(storage):
                accesses *= _BANDS_FIRST
            name = _name(max(storage.values, key=lambda value: value.nbytes))
            yield storage, lowest, Item(name, tuple(extents), accesses, storage.mem_id)

    def _ticks(self, clock: int) -> tuple[list[int], list[int]]:
        """When the call, each step and the return begin, and when they end."""
        begins, ends = [clock], [clock]
        for step in [*self.sharing.schedule, None]:
            begins.append(ends[-1] + 1)
            inside = self.nested.get(step, ()) if step else ()
            ends.append(begins[-1] + sum(plan.duration for plan in inside))
        return begins, ends

    def live_during_steps(self) -> list[int]:
        begins, ends = self._ticks(0)
        shapes = [shape_of(item, 1) for _, _, item in self.items()]
        live = loads(shapes, max([ends[-1], *(box.stop for shape in shapes for box in shape)]) + 1)
        return [
            max(live[begin : end + 1]) for begin, end in zip(begins[1:-1], ends[1:], strict=False)
        ]

    def _times(
        self, value: Value, is_state: bool, begins: list[int], ends: list[int]
    ) -> Iterator[tuple[int, int]]:
        """When `value`'s bytes are in use, until the next call's inputs have been copied in."""
        body, (start, end) = self.sharing.body, self.sharing.life[value]
        turns, next_call = body.turns if body.last_taker else {}, ends[-1] + 1
        if is_state:
            yield begins[0], ends[-1] + len(turns)
        elif value in body.last_taker:
            yield begins[start], next_call + turns[body.last_taker[value]]
        else:
            yield begins[start], ends[end]
        if value in turns:
            yield next_call + turns[value], next_call + turns[value]

    def peak(self) -> int:
        return most_live([item for _, _, item in self.items()])

    def update_cost(self) -> int:
        """Bytes copied only because an update is not in place."""
        sharing = self.sharing
        return sum(
            step.results[0].nbytes
            for step in sharing.schedule
            if (step.is_write_back and not any(map(sharing.is_elided, step.moves)))
            or (ops.kind(step.node) in ops.SCATTERS and not sharing.reused(step))
        )

    def copied(self) -> int:
        moves = (move for step in self.sharing.schedule for move in step.moves)
        return sum(move.size for move in moves if not self.sharing.is_elided(move))


def holds_only_bands(storage: Storage) -> bool:
    return all(v.producer and outgraph.is_band(v.producer.node) for v in storage.values)


def _name(value: Value) -> str:
    node = value.producer.node if value.producer else value.node
    assert node is not None
    if not value.producer:
        return node.name
    module = origin.of(node).module
    return origin.describe(node) + (f" in {module}" if module else "")


def best_plan(body: Body, alignment: int, pieces: bool = True) -> Plan:
    """Prefer updates in place, since a copied update costs time too. Then prefer a low peak."""
    nested = {
        s: [best_plan(b, alignment, pieces) for b in s.bodies] for s in body.steps if s.bodies
    }
    plans = []
    for schedule in schedules.candidates(body):
        sharing = Sharing(body, schedule, alignment)
        sharing.share_all(pieces)
        plans.append(Plan(sharing, nested))
    if len(plans) == 1:
        return plans[0]
    return min(plans, key=lambda plan: (plan.update_cost(), plan.peak(), plan.copied()))


def plain_plan(body: Body, alignment: int) -> Plan:
    """The order and the sharing that ExecuTorch's own planning would have."""
    sharing = Sharing(body, schedules.as_given(body), alignment)
    sharing.share_views()
    nested = {s: [plain_plan(b, alignment) for b in s.bodies] for s in body.steps if s.bodies}
    return Plan(sharing, nested)
