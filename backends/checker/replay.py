"""Run one method's instructions on the symbolic machine, and judge each read and write."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from unclone.backends.checker import operators, xnnpack
from unclone.backends.checker.entry import Entry
from unclone.backends.checker.evaluator import Evaluation, Evaluator
from unclone.backends.checker.findings import Finding
from unclone.backends.checker.flow import Block, Branch, Loop
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.machine import (
    NOWHERE,
    Choice,
    Fork,
    Place,
    Space,
    Span,
    coalesce,
    places,
    with_places,
)
from unclone.backends.checker.overlap import Access, Overlaps
from unclone.backends.checker.terms import UNDEFINED, Operand, cut, make_form
from unclone.backends.pte import Method, ValueList
from unclone.backends.pte.calls import Decoded
from unclone.backends.pte.xnnpack_operators import BACKEND

MAX_FINDINGS = 20  # for one method; the later ones mostly follow from the first


class Replay:
    """With an intent, each computation must be one of the intent's, on the same operands.

    Without one, a tensor must still hold what was last written or read through it. State and the
    caller's tensors are exempt from that, since any write to them may be an update.
    """

    def __init__(
        self,
        method: Method,
        entry: Entry,
        evaluator: Evaluator,
        intent: Intent | None,
        read_only_inputs: Collection[Space],
    ) -> None:
        self.findings: list[Finding] = []
        self.writes: list[tuple[int | None, Span]] = [
            (None, entry.places[index].span) for index in method.inputs if index in entry.places
        ]
        self.position: int | None = None
        self.diverged = False
        self._method, self._machine, self._evaluator = method, entry.machine, evaluator
        self._intent, self._read_only_inputs = intent, read_only_inputs
        self._overlaps = Overlaps(method, entry.machine)
        self._state = coalesce(entry.places[index].span for index in entry.state)
        self._suspect: Finding | None = None
        self._forks = itertools.count()
        self._depth = 0
        self._rehearsing = False

    def report(self, kind: str, message: str) -> None:
        finding = Finding(self._method.name, self.position, kind, message)
        wanted = not self._rehearsing and len(self.findings) < MAX_FINDINGS
        if wanted and finding not in self.findings:
            self.findings.append(finding)

    def diverge(self, kind: str, message: str) -> None:
        """Report the first difference from the intent. All later values would differ too."""
        if self.diverged or self._rehearsing:
            return
        self.diverged = True
        if self._suspect:  # a copy can carry a wrong value a long way before it shows
            self.findings.append(self._suspect)
        else:
            self.report(kind, message)

    def last_writer(self, span: Span) -> int | None:
        return next((at for at, written in reversed(self.writes) if written.overlaps(span)), None)

    def describe(self, span: Span) -> str:
        writer = self.last_writer(span)
        if writer is None:
            return f"{span}, which no instruction has written"
        return f"{span}, last written by instruction {writer} ({self._op_at(writer)})"

    def run(self, block: Block) -> None:
        for before, item in zip((None, *block), block, strict=False):
            self.position = item.position
            if isinstance(item, Branch):
                self._branch(item)
            elif isinstance(item, Loop):
                self._loop(item)
            elif item.instruction.kind == "move":
                self._machine.bind(item.instruction.args[1], self._machine.values[item.inputs[0]])
            elif item.instruction.kind == "free":
                self._point(item.inputs[0], lambda p: Place(p.span._replace(space=NOWHERE), p.form))
            elif item.op == operators.POINT_AT:
                self._view(item)
            elif item.op == operators.RESIZE and _points(before, item.results[0]):
                self._cut_down(item)
            else:
                self._call(item)

    def read(self, index: int, reader: str, may_have_changed: bool = False) -> Any:
        """The operand, scalar or tuple at a value, with its bytes checked."""
        machine = self._machine
        value = machine.values[index]
        if isinstance(value, ValueList):
            return tuple(None if i < 0 else self.read(i, reader) for i in value.items)
        if not isinstance(value, Place | Choice):
            return value
        operand = machine.read(value)
        for place in places(value):
            content = operand.content if place is value else machine.load(place)
            if content == place.expected:
                continue
            if any(piece[0] == UNDEFINED for piece in content):
                self._read_undefined(place, reader)
            elif may_have_changed or self._is_updatable(place.span):
                continue
            elif place.expected is not None:
                self._read_overwritten(place, reader)
            elif place is value:
                machine.bind(index, Place(place.span, place.form, content))
        return operand

    def _op_at(self, position: int) -> str:
        return self._method.instructions[position].op

    def _is_updatable(self, span: Span) -> bool:
        return span.space[0] in ("input", "constant") or any(map(span.overlaps, self._state))

    def _is_silent(self) -> bool:
        return self.diverged or self._rehearsing or len(self.findings) >= MAX_FINDINGS

    def _read_undefined(self, place: Place, reader: str) -> None:
        if self._is_silent():
            return
        if place.span.space == NOWHERE:
            kind, what = "undefined", "a tensor that has no memory"
        elif place.expected is not None:  # it was written, so a loop or one branch has spoilt it
            kind, what = "wrong-value", self.describe(place.span)
        else:
            kind, what = "undefined", f"{place.span}, of which not all is written on every run"
        (self.diverge if self._intent else self.report)(kind, f"{reader} reads {what}")

    def _read_overwritten(self, place: Place, reader: str) -> None:
        if self._is_silent() or self._suspect:
            return
        message = f"{reader} reads a value that has been overwritten: {self.describe(place.span)}"
        if self._intent:
            self._suspect = Finding(self._method.name, self.position, "wrong-value", message)
        else:
            self.report("wrong-value", message)

    def _point(self, index: int, change: Any) -> None:
        self._machine.bind(index, with_places(self._machine.values[index], change))

    def _view(self, call: Decoded) -> None:
        machine, (source, size, target) = self._machine, call.instruction.args
        base = machine.values[source]
        args = (machine.read(base), self.read(size, call.op))
        declared = places(machine.values[target])[0].form
        form = self._evaluator.call(call.op, args, (declared,)).results[0].form
        is_input = source in self._method.inputs

        def view(place: Place) -> Place:
            # The run-time sizes are equal, so the smaller bound holds for both.
            nbytes = min(form.nbytes, place.form.nbytes)
            span = place.span._replace(stop=place.span.start + nbytes)
            expected = None if is_input or not place.expected else cut(place.expected, 0, nbytes)
            return Place(span, form._replace(nbytes=nbytes), expected, place.path, place.cut_from)

        machine.bind(target, with_places(base, view))

    def _cut_down(self, call: Decoded) -> None:
        """A view of a whole tensor gets fewer rows, and so stands for a slice. No byte changes."""
        machine, index = self._machine, call.results[0]
        wanted, whole = self.read(call.inputs[0], call.op), machine.read(machine.values[index])
        form = whole.form._replace(shape=whole.form.bounds, dynamic=False)
        dims = [dim for dim, size in enumerate(form.shape) if wanted[dim : dim + 1] != (size,)]
        is_leading = len(dims) == 1 and not form.layout and set(form.bounds[: dims[0]]) <= {1}
        if not is_leading or len(wanted) != len(form.shape) or whole.form.shape != form.shape:
            self._call(call)
            return
        source = Operand(whole.content, form)
        args = source, dims[0], 0, wanted[dims[0]], 1
        outcome = self._evaluator.call(operators.SLICE, args, (whole.form,))
        if self._intent:
            self._require_meant(outcome, call.op, [(0, place) for place in self._places_in(index)])
        part, form = outcome.results[0]
        self._point(index, lambda p: Place(p.span, form, part, p.path, (machine.load(p), part)))

    def _places_in(self, index: int) -> list[Place]:
        value = self._machine.values[index]
        if isinstance(value, ValueList):
            return [place for item in value.items if item >= 0 for place in self._places_in(item)]
        return places(value) if isinstance(value, Place | Choice) else []

    def _scratch_arguments(self, call: Decoded) -> dict[int, Place]:
        """By position. The kernel may write them, and reads nothing that they held."""
        positions = (
            self._intent.scratch_arguments.get(call.op, ())
            if self._intent
            else operators.known_scratch(call.op, len(call.inputs))
        )
        given = {
            at: self._machine.values[call.inputs[at]]
            for at in positions
            if 0 <= at < len(call.inputs)
        }
        return {at: value for at, value in given.items() if isinstance(value, Place)}

    def _call(self, call: Decoded) -> None:
        machine, name = self._machine, call.instruction.op
        shape_only = operators.short_name(call.op) in operators.SHAPE_ONLY
        lent = self._scratch_arguments(call)
        args = [
            Operand((), lent[position].form)
            if position in lent
            else machine.read(machine.values[index])
            if shape_only and not position
            else self.read(index, name)
            for position, index in enumerate(call.inputs)
        ]
        targets = [self._places_in(index) for index in call.results]
        declared = [args[0].form] if call.in_place else [t[0].form if t else None for t in targets]
        outcome = self._evaluator.call(call.op, args, declared)
        mutated = self._intent.mutating_ops.get(call.op, ()) if self._intent else ()
        reads = [
            (position, place)
            for position, index in enumerate(call.inputs)
            if position or not (shape_only or call.in_place)
            if position not in mutated and position not in lent
            for place in self._places_in(index)
        ]
        # A scalar that the intent lacks is harmless until a tensor is computed from it.
        if self._intent and any(targets):
            self._require_meant(outcome, name, reads)
        scratch = [_scratch_place(*entry) for entry in call.instruction.scratch] + [*lent.values()]
        targets += [self._places_in(call.inputs[position]) for position in mutated]
        self._check_accesses(call, outcome, reads, targets + [[place] for place in scratch])
        # The file alone does not say which other tensors are meant to see an update in place.
        keeps_content = call.in_place and not self._intent and call.op != operators.COPY_INTO
        for index, result in zip(call.results, outcome.results, strict=True):
            self._write(index, args[0] if keeps_content else result)
        for position in mutated:
            if type(args[position]) is Operand:
                after = self._evaluator.mutated(outcome, position, args[position])
                self._write(call.inputs[position], after)
        for place in scratch:
            self.writes.append((self.position, place.span))
            machine.forget(place.span)
        if call.repoints is not None:
            machine.bind(call.repoints, machine.values[call.inputs[0]])

    def _require_meant(self, outcome: Evaluation, name: str, reads: Sequence[Access]) -> None:
        if outcome.only_moves or self._evaluator.is_meant(outcome.term) or self._is_silent():
            return
        sources = "".join(f"; it reads {self.describe(place.span)}" for _, place in reads[:4])
        self.diverge("wrong-value", f"{name} does not get the operands that were meant{sources}")

    def _check_accesses(
        self,
        call: Decoded,
        outcome: Evaluation,
        reads: Sequence[Access],
        targets: list[list[Place]],
    ) -> None:
        name = call.instruction.op
        writes = [
            (result, place._replace(form=value.form) if type(value) is Operand else place)
            for result, (group, value) in enumerate(itertools.zip_longest(targets, outcome.results))
            for place in group
        ]
        moved = [r.content for r in outcome.results] if outcome.only_moves and writes else None
        for fault in self._overlaps.faults(call, reads, writes, moved):
            self.report("overlap", f"{name} {fault}")
        for _, (span, form, *_) in writes:
            if not form.nbytes:
                continue
            if span.space == NOWHERE:
                self.report("ownership", f"{name} writes a tensor that has no memory")
            elif span.space[0] == "constant":
                self.report("ownership", f"{name} writes to a constant")
            elif span.space in self._read_only_inputs:
                position = self._method.inputs.index(int(span.space[1]))
                message = f"{name} writes to input {position}, which is neither donated nor mutated"
                self.report("ownership", message)
        if name == BACKEND:
            for _, (span, form, *_) in reads:
                kind, mem_id = span.space
                if kind == "arena" and form.nbytes:
                    spare = self._method.arenas.get(int(mem_id), 0) - span.stop
                    if 0 <= spare < xnnpack.OVER_READ:
                        message = f"XNNPACK may read {xnnpack.OVER_READ} bytes past {span}"
                        self.report("padding", f"{message}, and the arena has {spare} more")

    def _write(self, index: int, result: Any) -> None:
        machine = self._machine
        if type(result) is not Operand:
            machine.bind(index, result)
            return

        def write(place: Place) -> Place:
            form, content = place.form, result.content
            if form.nbytes != result.form.nbytes:  # the sides of a branch can differ in bounds
                content = cut(content, 0, form.nbytes)
            if form.nbytes:
                self.writes.append((self.position, place.span))
                machine.write(place, content)
            if form.shape != result.form.shape:
                form = form._replace(shape=result.form.shape)
            return Place(place.span, form, content, place.path)

        self._point(index, write)

    def _branch(self, branch: Branch) -> None:
        predicate = self._evaluator.predicate(self.read(branch.predicate, "a branch"))
        fork = Fork(next(self._forks), predicate)
        sides = [
            self._machine.attempt(partial(self.run, block))
            for block in (branch.if_true, branch.if_false)
        ]
        self._machine.rejoin(fork, *sides)

    def _loop(self, loop: Loop) -> None:
        """Check one turn, knowing nothing of the bytes that turns write. It stands for all."""
        machine, evaluator, indices = self._machine, self._evaluator, loop.carries + loop.stacks
        first = [self.read(index, "a loop") for index in loop.carries]
        forms = [self._places_in(index)[0].form for index in indices]
        # A stack grows turn by turn, but its rows lie where they would at its bounds.
        stacks = [f._replace(shape=f.bounds, dynamic=False) for f in forms[len(first) :]]
        counter, variables = evaluator.loop_variables(self._depth, forms[: len(first)] + stacks)
        start = machine.values[loop.counter]
        turns = operators.UNTIL_DONE if loop.turns is None else machine.values[loop.turns]

        def turn() -> None:
            self.position = loop.position
            machine.bind(loop.counter, counter)
            for index, variable in zip(indices, variables, strict=True):
                self._point(index, partial(_with_form, variable))
                self._write(index, variable)
            self._depth += 1
            self.run(loop.body)
            self._depth -= 1

        rehearsing, draws = self._rehearsing, evaluator.draws.copy()
        self._rehearsing = True
        written = [span for span, _ in machine.attempt(turn).stores]
        self._rehearsing, evaluator.draws = rehearsing, draws
        for span in written:
            machine.forget(span)
        turn()
        self.position = loop.position
        then = [self.read(index, "the loop's next turn") for index in indices]
        outcome = evaluator.loop(turns, first, then, forms)
        if self._intent:
            self._require_meant(outcome, "the loop", [])
        for span in written:
            machine.forget(span)
        for index, result in zip(indices, outcome.results, strict=True):
            self._point(index, partial(_with_form, result))
            self._write(index, result)
        machine.bind(loop.counter, start)


def _points(item: object, index: int) -> bool:
    return isinstance(item, Decoded) and item.op == operators.POINT_AT and item.repoints == index


def _with_form(operand: Operand, place: Place) -> Place:
    return place._replace(form=operand.form)


def _scratch_place(mem_id: int, offset: int, size: int) -> Place:
    return Place(Span(("arena", mem_id), offset, offset + size), make_form("uint8", (size,), (0,)))
