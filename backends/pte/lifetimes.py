"""Which bytes of a method's arenas hold what, and when."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unclone.backends.pte import calls
from unclone.backends.pte.first_call import start_of_every_call
from unclone.backends.pte.reader import Method, Tensor


@dataclass(frozen=True)
class Occupant:
    """Arena bytes that hold one value from instruction `first` to `last`, both included."""

    mem_id: int
    offset: int
    size: int
    first: int
    last: int
    producer: str  # an operator, a backend, "input", "state" or "scratch"
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Peak:
    """The first instruction at which the most distinct bytes are in use."""

    instruction: int
    nbytes: int


class Lifetimes:
    """Follows each cell of the arenas from a write to its last read.

    A cell is the bytes between two neighbouring tensor boundaries.
    """

    def __init__(self, method: Method) -> None:
        self.end = max(len(method.instructions) - 1, 0)
        events = list(self._events(method))
        bounds = sorted(
            {(t.mem_id, t.offset + size) for _, _, t, _ in events for size in (0, t.nbytes)}
        )
        self.cell_at = {bound: cell for cell, bound in enumerate(bounds)}
        self.widths = np.diff([offset for _, offset in bounds] + [0])
        self.values: list[tuple[Tensor, str, int]] = []
        self.owner = np.full(len(bounds), -1)
        self.written = np.zeros(len(bounds), dtype=int)
        self.last_read = np.zeros(len(bounds), dtype=int)
        self.is_state = np.zeros(len(bounds), dtype=bool)
        self.value_ends = np.zeros(len(events), dtype=int)
        self.change = np.zeros(self.end + 2, dtype=int)
        self._find_state(events)
        for time, loop, tensor, producer in events:
            cells = self._cells(tensor)
            if producer is None:
                self._read(cells, time, loop)
            elif not self.is_state[cells].all():
                self._retire(cells, time)
                self.owner[cells] = len(self.values)
                self.written[cells] = self.last_read[cells] = time
                self.values.append((tensor, producer, time))
        self._retire(slice(None), self.end + 1)

    def _events(self, method: Method) -> Iterator[tuple[int, range, Tensor, str | None]]:
        """(time, outermost loop around it, planned tensor, its producer or None for a read)."""
        loops = [range(0)] * (self.end + 1)
        for time, instruction in enumerate(method.instructions):
            if instruction.kind == "jump" and instruction.target <= time:
                loop = range(instruction.target, time + 1)
                loops[loop.start : loop.stop] = [loop] * len(loop)
        # A view or a branch's result stands for whichever tensors it may point at.
        aliases: dict[int, set[int]] = {}

        def touch(
            time: int, indices: list[int], producer: str | None
        ) -> Iterator[tuple[int, range, Tensor, str | None]]:
            for index in indices:
                for tensor in map(method.tensor, sorted(aliases.get(index, {index}))):
                    if tensor.mem_id is not None and tensor.nbytes:
                        yield time, loops[time], tensor, producer

        yield from touch(0, [t for i in method.inputs for t in method.tensors_in(i)], "input")
        for call in calls.decode(method)[start_of_every_call(method) :]:
            time, instruction = call.position, call.instruction
            yield from touch(time, calls.tensors_read(method, call), None)
            if calls.overwrites_unread(call) or not call.in_place:
                yield from touch(time, calls.tensors_written(method, call), call.op)
            for mem_id, offset, size in instruction.scratch:
                scratch = Tensor("uint8", (size,), (0,), mem_id=mem_id, offset=offset)
                yield time, loops[time], scratch, "scratch"
            if call.repoints is not None and call.repoints != (source := call.inputs[0]):
                if method.tensors_in(source):
                    aliases.setdefault(call.repoints, set()).update(aliases.get(source, {source}))
        yield from touch(self.end, [t for i in method.outputs for t in method.tensors_in(i)], None)

    def _cells(self, tensor: Tensor) -> slice:
        return slice(
            self.cell_at[tensor.mem_id, tensor.offset],
            self.cell_at[tensor.mem_id, tensor.offset + tensor.nbytes],
        )

    def _find_state(self, events: list[tuple[int, range, Tensor, str | None]]) -> None:
        """State is what has a first value or a name in the file, or is read before any write."""
        seen = np.zeros_like(self.is_state)
        found: list[Tensor] = []
        for _, _, tensor, producer in events:
            cells = self._cells(tensor)
            if tensor.has_data or tensor.name or (producer is None and not seen[cells].any()):
                found.append(tensor)
            seen[cells] = True
        for tensor in sorted(dict.fromkeys(found), key=lambda tensor: -tensor.nbytes):
            if not self.is_state[self._cells(tensor)].all():
                self.is_state[self._cells(tensor)] = True
                self.value_ends[len(self.values)] = self.end
                self.values.append((tensor, "state", 0))

    def _read(self, cells: slice, time: int, loop: range) -> None:
        # What comes from before a loop is needed again in its next turn.
        until = np.where(self.written[cells] < loop.start, loop.stop - 1, time) if loop else time
        self.last_read[cells] = np.maximum(self.last_read[cells], until)

    def _retire(self, cells: slice, overwritten: int) -> None:
        held = (self.owner[cells] >= 0) & ~self.is_state[cells]
        last_read, widths = self.last_read[cells][held], self.widths[cells][held]
        np.maximum.at(self.value_ends, self.owner[cells][held], last_read)
        # Bytes that an instruction both reads and overwrites count once, for the new value.
        np.add.at(self.change, self.written[cells][held], widths)
        np.subtract.at(self.change, np.minimum(last_read + 1, overwritten), widths)

    def peak(self) -> Peak:
        live = self.change.cumsum()
        return Peak(int(live.argmax()), int(live.max() + self.widths[self.is_state].sum()))

    def live_at(self, time: int) -> list[Occupant]:
        """The values in use at `time`, largest first. Values that share their bytes count once."""
        live = [one for one in self.occupants() if one.first <= time <= one.last]
        distinct, reached = [], (0, 0)
        for one in sorted(live, key=lambda one: (one.mem_id, one.offset, -one.size, -one.first)):
            if (end := (one.mem_id, one.offset + one.size)) > reached:
                reached = end
                distinct.append(one)
        return sorted(distinct, key=lambda one: -one.size)

    def occupants(self) -> list[Occupant]:
        """The arenas' values. A tensor that nothing writes is part of another, and left out."""
        return [
            Occupant(
                t.mem_id or 0, t.offset, t.nbytes, first, int(last), producer, t.shape, t.dtype
            )
            for (t, producer, first), last in zip(self.values, self.value_ends, strict=False)
        ]
