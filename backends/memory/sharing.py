"""Decides which values share storage, for one schedule.

There is one definition of a conflict: a write lands on bytes that another value still needs.
It has two exemptions. A move whose ends coincide writes nothing. And a kernel may overwrite,
exactly, an operand that it reads for the last time and element by element.

The next call's inputs count as writes too, for a result that the caller may hand straight back.
And the old value of state is needed for as long as the call may still fail: see `failures.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from unclone.backends.memory import failures, outgraph
from unclone.backends.memory.model import Body, Home, Move, Step, Value
from unclone.backends.memory.moves import is_interchangeable
from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.alias import Refusal

# Values are indexed by spans of this many steps, so that long chains merge in linear time.
_SPAN = 16


@dataclass(eq=False)
class Storage:
    values: list[Value]
    # The value that was here before planning, if any: an input, state or a constant.
    anchor: Value | None
    mem_id: int | None
    spans: dict[int, list[Value]] = field(default_factory=lambda: defaultdict(list))


class Sharing:
    def __init__(self, body: Body, schedule: Sequence[Step], alignment: int) -> None:
        self.body = body
        self.schedule = schedule
        self._alignment = alignment
        # The call starts at time 0 and ends after the last step.
        self.time = {step: position for position, step in enumerate(schedule, start=1)}
        self.end = len(schedule) + 1
        self.life = {value: self._life(value) for value in body.values}
        self.offset = dict.fromkeys(body.values, 0)
        self.storage: dict[Value, Storage] = {}
        self.refusals: dict[Step, Refusal] = {}
        self._moves_into: dict[Value, list[Move]] = defaultdict(list)
        for move in (move for step in schedule for move in step.moves):
            self._moves_into[move.target].append(move)
        for value in body.values:
            if value.previous:
                storage = self.storage[value.previous]
            else:
                storage = Storage([], value if value.home else None, value.spec.mem_id)
            self._join(storage, value)

    def _life(self, value: Value) -> tuple[int, int]:
        start = self.time[value.producer] if value.producer else 0
        if value.outlives_call:
            return start, self.end
        return start, max([start, *(self.time[reader] for reader in value.readers)])

    def _join(self, storage: Storage, value: Value) -> None:
        self.storage[value] = storage
        storage.values.append(value)
        for span in self._spans(value):
            storage.spans[span].append(value)

    def _spans(self, value: Value) -> range:
        start, end = self.life[value]
        return range(start // _SPAN, end // _SPAN + 1)

    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(self.storage.values()))

    def is_elided(self, move: Move) -> bool:
        return self._coincide(move.source, move.target, move.source_offset - move.target_offset)

    def reused(self, step: Step) -> Value | None:
        """The operand on which the step's first result lies."""
        if step.moves or not step.results or step.results[0].previous:
            return None
        return next((v for v in step.reads if self._coincide(v, step.results[0], 0)), None)

    def _coincide(self, base: Value, value: Value, offset: int) -> bool:
        same = self.storage[base] is self.storage[value]
        return same and self.offset[value] == self.offset[base] + offset

    def share_views(self) -> None:
        """Only what ExecuTorch's own planning does."""
        for step in self.schedule:
            if ops.kind(step.node) == "view":
                for move in step.moves:
                    self._elide(move)

    def share_all(self, pieces: bool = True) -> None:
        for attempt in self.attempts(pieces):
            attempt()

    def attempts(self, pieces: bool) -> list[Callable[[], None]]:
        """Each chance to share, the most valuable first: updates, then copies, then other reuse.

        Each attempt checks for conflicts itself, so any other order is as safe.
        """
        moves = sorted((m for step in self.schedule for m in step.moves), key=lambda m: -m.size)
        whole = [m for m in moves if m.source.nbytes == m.target.nbytes]
        chances: list[Move | Step] = [move for move in whole if move.step.is_write_back]
        chances += [step for step in self.schedule if ops.kind(step.node) in ops.SCATTERS]
        chances += _towards_state_first(whole)
        # By size, so that a small view does not stand in the way of reusing its large base.
        sized: list[tuple[int, Move | Step]] = [(m.size, m) for m in moves if pieces]
        sized += [(s.results[0].nbytes, s) for s in self.schedule if s.overwritable]
        chances += [chance for _, chance in sorted(sized, key=lambda pair: -pair[0])]
        chances += moves if pieces else whole
        return [
            *(partial(self._carry_in_place, at) for at in range(len(self.body.carries))),
            *(
                partial(self._elide, c) if isinstance(c, Move) else partial(self._reuse, c)
                for c in chances
            ),
            *(partial(self._give_away, donor) for donor in self.body.donated),
            *(partial(self._lay_on_taker, result) for result in self.body.last_taker),
        ]

    def _elide(self, move: Move) -> None:
        if move.required:
            self.refusals[move.step] = Refusal(move.required)
        elif not self.is_elided(move):
            offset = move.source_offset - move.target_offset
            if refusal := self._merge(move.source, move.target, offset):
                self.refusals[move.step] = refusal

    def _reuse(self, step: Step) -> None:
        for operand in step.overwritable:
            if self.reused(step) or step.moves or not _fits_exactly(operand, step.results[0]):
                continue
            if refusal := self._merge(operand, step.results[0], 0):
                self.refusals[step] = refusal

    def _carry_in_place(self, position: int) -> None:
        """The loop still copies the next value to its carry, but then onto itself."""
        carry, following = self.body.carries[position], self.body.results[position]
        if following is None or not _fits_exactly(carry, following):
            return
        # Elide the views between the two first. Otherwise each would count as a write to the carry.
        value = following
        while value.producer and ops.kind(value.producer.node) == "view" and value.producer.moves:
            self._elide(value.producer.moves[0])
            value = value.producer.moves[0].source
        for move in (m for step in carry.readers for m in step.moves):
            if ops.kind(move.step.node) == "view":
                self._elide(move)
        self._merge(carry, following, 0)

    def _lay_on_taker(self, result: Value) -> None:
        """Put a result exactly on the input as which it may be handed back. That saves space."""
        taker = self.body.last_taker[result]
        ours, theirs = self.storage[result], self.storage[taker]
        if ours.anchor is None and ours.mem_id == theirs.mem_id:
            self._merge(taker, result, 0)

    def _give_away(self, donor: Value) -> None:
        """Move outputs, and then temporaries, into the time when a donated input is free."""
        fitting = [v for v in self.body.values if v.nbytes == donor.nbytes and v.producer]
        for value in sorted(fitting, key=lambda v: not v.is_returned):
            if self.storage[value].anchor is None:
                self._merge(donor, value, 0)

    def _merge(self, base: Value, value: Value, offset: int) -> Refusal | None:
        """Put `value` at `offset` from `base`, with all that shares its storage, if safe."""
        kept, moved = self.storage[base], self.storage[value]
        shift = self.offset[base] + offset - self.offset[value]
        if kept is moved:
            return Refusal("its source and its result are needed at different places of one buffer")
        if moved.anchor or (not kept.anchor and len(moved.values) > len(kept.values)):
            kept, moved, shift = moved, kept, -shift
        refusal = self._why_not_at_home(kept, moved, shift)
        if refusal:
            return refusal
        for member in moved.values:
            self.offset[member] += shift
            self.storage[member] = kept
        refusal = next(self._conflicts(kept, moved), None)
        for member in moved.values:
            if refusal:
                self.offset[member] -= shift
                self.storage[member] = moved
            else:
                self._join(kept, member)
        if not refusal and kept.mem_id is None:
            kept.mem_id = moved.mem_id
        return refusal

    def _why_not_at_home(self, kept: Storage, moved: Storage, shift: int) -> Refusal | None:
        if shift % self._alignment:
            return Refusal(f"its place would not be aligned to {self._alignment} bytes")
        anchor = kept.anchor
        if moved.mem_id not in (None, kept.mem_id) and (anchor or kept.mem_id is not None):
            return Refusal("its source and its result are pinned to different memories")
        if anchor is None:
            return None
        assert anchor.home is not None
        if moved.anchor:
            assert moved.anchor.home is not None
            return Refusal(f"it copies between {anchor.home.value} and {moved.anchor.home.value}")
        for value in moved.values:
            start = self.offset[value] + shift
            lies_inside = 0 <= start <= anchor.nbytes - value.nbytes
            if anchor.home is not Home.MUTATED_INPUT and not lies_inside:
                return Refusal(f"a larger tensor would have to lie around {anchor.home.value}")
            if not anchor.home.is_planned and not self._can_point_at(anchor, value, kept, moved):
                return Refusal(f"only a whole view can point into {anchor.home.value}")
            if value.is_returned and not self._may_return_from(anchor, value):
                return Refusal(f"an output would share storage with {anchor.home.value}")
            is_an_output = anchor.home is Home.CALLER and anchor.producer
            is_sealed = anchor.home is Home.READ_ONLY or is_an_output
            if is_sealed and not self._is_view(value, kept, moved):
                return Refusal(f"it would write to {anchor.home.value}")
        return None

    def _can_point_at(self, anchor: Value, value: Value, kept: Storage, moved: Storage) -> bool:
        """A tensor can share memory outside the arena only by pointing at its start, as a view."""
        if value.producer is None or value.producer.bodies or len(value.producer.moves) > 1:
            return False
        if value.needs_address:
            return False
        if is_interchangeable(anchor, value):
            return True
        moves = self._moves_into[value]
        # Such a view takes its pointer from its own source, so it may be shorter than the anchor.
        if anchor.producer is None and self._is_view(value, kept, moved) and moves[0].view_sizes:
            return not moves[0].required
        sizes = moves[0].view_sizes if moves else shapes.view_sizes(value.fake.shape)
        return (
            sizes is not None
            and value.fake.dtype == anchor.fake.dtype
            and shapes.equal(value.fake.numel(), anchor.fake.numel())
        )

    def _may_return_from(self, anchor: Value, value: Value) -> bool:
        if anchor.home is Home.BRANCH_RESULT or anchor.producer:
            return False
        if anchor.home is Home.CARRY:
            places = [at for at, result in enumerate(self.body.results) if result is value]
            return places == [self.body.carries.index(anchor)] and _fits_exactly(anchor, value)
        is_new_contents = any(
            step.is_write_back and step.results[0].original() is anchor for step in value.readers
        )
        if is_new_contents or value.stands_apart:
            return is_new_contents and not value.stands_apart
        return anchor in self.body.donated

    def _is_view(self, value: Value, kept: Storage, moved: Storage) -> bool:
        moves = self._moves_into[value]
        return bool(moves) and self.storage[moves[0].source] in (kept, moved)

    def _conflicts(self, kept: Storage, moved: Storage) -> Iterator[Refusal]:
        for value in moved.values:
            nearby = (other for span in self._spans(value) for other in kept.spans.get(span, ()))
            for other in dict.fromkeys(nearby):
                for written, needed in ((value, other), (other, value)):
                    if self._clobbers(written, needed, kept):
                        yield self._describe(written, needed)
        if kept.anchor and kept.anchor.changes_after is not None:
            yield from self._changes_too_early(kept.anchor.changes_after, moved)
        body = self.body
        for value in moved.values:
            pairs = [(value, result) for result in body.last_taker] if value in body.turns else []
            pairs += [(given, value) for given in body.turns] if value in body.last_taker else []
            if any(self._spoils_handed_back(*pair) for pair in pairs):
                yield Refusal("an output would lie on an input that the next call sets before it")

    def _changes_too_early(self, checks: list[Step], moved: Storage) -> Iterator[Refusal]:
        last = max(checks, key=self.time.__getitem__, default=None)
        for value in moved.values:
            writer, moves = value.producer, self._moves_into[value]
            if writer is None or (moves and all(map(self.is_elided, moves))):
                continue
            is_risky_loop = writer.bodies and failures.may_fail(writer)
            if is_risky_loop or (last and self.time[writer] <= self.time[last]):
                failing = origin.describe((writer if is_risky_loop or not last else last).node)
                yield Refusal(f"a call that fails in {failing} must leave the state as it was")

    def _spoils_handed_back(self, given: Value, result: Value) -> bool:
        taker = self.body.last_taker[result]
        if self.storage[given] is not self.storage[result]:
            return False
        shift = self.offset[result] - self.offset[given]
        if given is taker and not shift:
            return False
        comes_first = self.body.turns[given] <= self.body.turns[taker]
        return comes_first and -result.nbytes < shift < given.nbytes

    def _clobbers(self, written: Value, needed: Value, storage: Storage) -> bool:
        time, (start, end) = self.life[written][0], self.life[needed]
        if not start <= time <= end:
            return False
        low, high = self.offset[needed], self.offset[needed] + needed.nbytes
        base = self.offset[written]
        spans = [
            (base + move.target_offset, base + move.target_offset + move.size)
            for move in self._moves_into[written]
            if move.required or not self.is_elided(move)
        ]
        if not self._moves_into[written]:
            spans = [(base, base + written.nbytes)]
        if not any(first < high and low < last for first, last in spans):
            return False
        step = written.producer
        if step is None or step.moves or time != end or spans != [(low, high)]:
            return True
        if step.backend and storage.anchor:
            return not (
                _fits_exactly(needed, written) and _delegate_may_overwrite(step, needed, written)
            )
        is_first = written is step.results[0]
        return not (is_first and needed in step.overwritable and _fits_exactly(needed, written))

    def _describe(self, written: Value, needed: Value) -> Refusal:
        reader = max(needed.readers, key=self.time.__getitem__, default=None)
        writer = written.producer.node if written.producer else written.node
        return Refusal(
            "the old value is still needed after the write",
            "finish reading the old value before the update, or copy only the part you read",
            write=origin.describe(writer) if writer else None,
            read="the caller"
            if needed.outlives_call or reader is None
            else origin.describe(reader.node),
        )


def _fits_exactly(operand: Value, result: Value) -> bool:
    return (
        operand.fake.dtype == result.fake.dtype
        and shapes.written_alike(operand.fake.shape, result.fake.shape)
        and shapes.same_layout(operand.fake, result.fake)
    )


def _delegate_may_overwrite(step: Step, operand: Value, result: Value) -> bool:
    assert step.backend
    # A literal in a body has no spec, but takes its place among the arguments.
    given = [node.meta.get(compat.SPEC) for node in ops.nodes_in(step.node.args[1:])]
    given += outgraph.specs(step.node)
    inputs, outputs = ([i for i, s in enumerate(given) if s is v.spec] for v in (operand, result))
    return step.backend.may_overwrite(step.delegate.processed_bytes, inputs, outputs)


def _towards_state_first(moves: list[Move]) -> list[Move]:
    """Elide the views around an update first, or a copy of the old value could block them."""

    def leads_to_update(move: Move) -> bool:
        readers = move.target.readers
        feeds = any(
            move.target in s.overwritable and ops.kind(s.node) in ops.SCATTERS for s in readers
        )
        return feeds or any(s.is_write_back or any(v.previous for v in s.results) for s in readers)

    return sorted(moves, key=lambda move: not leads_to_update(move))
