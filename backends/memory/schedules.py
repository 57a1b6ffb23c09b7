"""Orders in which a body's steps can run. The planner tries each and keeps the best."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from unclone.backends.memory.model import Body, Step, Value
from unclone.fx_passes.core import ops
from unclone.fx_passes.core.reachability import reachable


@dataclass
class _Update:
    """What a step needs in order to write in place."""

    readers: set[Step] = field(default_factory=set)
    # What is copied if it runs before one of them.
    nbytes: int = 0


def as_given(body: Body) -> list[Step]:
    return _list_schedule(body.steps, {step: step.rank for step in body.steps})


def candidates(body: Body) -> Iterator[list[Step]]:
    """The given order first, so that it wins a tie."""
    given = as_given(body)
    yield given
    updates = _reads_before_writes(body)
    seen = [given]
    for order, frugal in ((given, False), (given, True), (_depth_first(given), True)):
        priority = {step: position for position, step in enumerate(order)}
        schedule = _list_schedule(body.steps, priority, updates, frugal)
        if schedule not in seen:
            seen.append(schedule)
            yield schedule


def _depth_first(steps: Sequence[Step]) -> list[Step]:
    """Compute each value just before its first use, the operand that needs more room first."""
    need: dict[Step, int] = {}
    for step in steps:
        own = sum(value.nbytes for value in (*step.reads, *step.results))
        need[step] = max([own, *(need[earlier] for earlier in step.after)])
    awaited = {earlier for step in steps for earlier in step.after}
    order: dict[Step, None] = {}
    pending = [(step, False) for step in reversed(steps) if step not in awaited]
    while pending:
        step, ready = pending.pop()
        if ready:
            order[step] = None
        elif step not in order:
            pending.append((step, True))
            by_need = sorted(step.after, key=lambda s: (need[s] - _size(s), -s.rank))
            pending += [(earlier, False) for earlier in by_need]
    return list(order)


def _size(step: Step) -> int:
    return sum(value.nbytes for value in step.results)


def _copies_of(value: Value) -> Iterator[Value]:
    """The values that hold all of `value`'s bytes, linked to it by moves in either direction."""

    def linked(value: Value) -> Iterator[Value]:
        steps = [*value.readers, *filter(None, [value.producer])]
        for move in (move for step in steps if not step.is_write_back for move in step.moves):
            if value in (move.source, move.target) and move.source.nbytes == move.target.nbytes:
                yield from (move.source, move.target)

    return reachable([value], linked)


def _reads_before_writes(body: Body) -> dict[Step, _Update]:
    """For each step that could update in place, the other readers of what it would overwrite."""
    updates: list[tuple[Step, Value]] = []
    for step in body.steps:
        if ops.kind(step.node) in ops.SCATTERS:
            updates += [(step, value) for value in step.overwritable]
        elif step.is_write_back:
            old = step.results[0].previous
            assert old is not None
            producers = (value.producer for value in _copies_of(step.reads[0]))
            updates += [(p, old) for p in producers if p and not p.moves]
            updates += [(p, old) for p in _overwriting_readers(old)]
        else:
            updates += [(step, value.previous) for value in step.results if value.previous]
    for value in body.donated:
        updates += [(step, value) for step in _overwriting_readers(value)[-1:]]
    needs: dict[Step, _Update] = defaultdict(_Update)
    readers: dict[Value, set[Step]] = {}
    for writer, old in updates:
        if old not in readers:
            copies = list(_copies_of(old))
            found = {reader for copy in copies for reader in copy.readers}
            # A step that may fail needs the old state too.
            found.update(step for copy in copies for step in copy.changes_after or ())
            readers.update(dict.fromkeys(copies, found))
        if others := readers[old] - {writer}:
            needs[writer].readers |= others
            needs[writer].nbytes = max(needs[writer].nbytes, old.nbytes)
    return needs


def _overwriting_readers(value: Value) -> list[Step]:
    """The reader that could compute its result on top of `value`, if there is exactly one."""
    steps = [s for s in value.readers if value in s.overwritable and _size(s) == value.nbytes]
    return steps if len(steps) == 1 else []


def _list_schedule(
    steps: Sequence[Step],
    priority: Mapping[Step, int],
    updates: Mapping[Step, _Update] | None = None,
    frugal: bool = False,
) -> list[Step]:
    """Run ready steps by priority.

    An update waits until the old value has been read. If only waiting updates are left, the
    smallest runs, as a copy. With `frugal`, a step that adds no live bytes runs at once.
    """
    updates = updates or {}
    followers: dict[Step, list[Step]] = defaultdict(list)
    waiters: dict[Step, list[Step]] = defaultdict(list)
    for step in steps:
        for earlier in step.after:
            followers[earlier].append(step)
    for step, update in updates.items():
        for reader in update.readers:
            waiters[reader].append(step)
    blocked = {step: len(step.after) for step in steps}
    waiting = Counter({step: len(update.readers) for step, update in updates.items()})
    unread = Counter(value for step in steps for value in step.reads)
    by_priority = {priority[step]: step for step in steps}
    ready: list[tuple[int, int]] = []
    done: dict[Step, None] = {}

    def offer(step: Step) -> None:
        if blocked[step] or step in done:
            return
        freed = sum(v.nbytes for v in step.reads if unread[v] == 1 and _can_die(v))
        is_free = freed >= _size(step) or (bool(step.moves) and len(step.reads) == 1)
        urgency = 2 + updates[step].nbytes if waiting[step] else 0 if frugal and is_free else 1
        heapq.heappush(ready, (urgency, priority[step]))

    for step in steps:
        offer(step)
    while ready:
        step = by_priority[heapq.heappop(ready)[1]]
        if step in done:
            continue
        done[step] = None
        for value in step.reads:
            unread[value] -= 1
            if frugal and unread[value] == 1:
                offer(next(reader for reader in value.readers if reader not in done))
        for later in waiters[step]:
            waiting[later] -= 1
            offer(later)
        for later in followers[step]:
            blocked[later] -= 1
            offer(later)
    assert len(done) == len(steps), "the steps depend on each other in a cycle"
    return list(done)


def _can_die(value: Value) -> bool:
    return not value.outlives_call and value.original().home is None
