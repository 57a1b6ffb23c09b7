"""The runtime's state, symbolically: what each byte holds and where each value points."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from unclone.backends.checker.terms import (
    UNDEFINED,
    Content,
    Form,
    Operand,
    Piece,
    Terms,
    join,
    length,
    side_by_side,
)

# ("arena", mem_id), ("constant", key), or ("input" | "output" | "buffer", key) for memory that
# the caller provides.
Space = tuple[str, int | str]
NOWHERE: Space = ("nowhere", 0)


class Span(NamedTuple):
    space: Space
    start: int
    stop: int

    def overlaps(self, other: Span) -> bool:
        return self.space == other.space and max(self.start, other.start) < min(
            self.stop, other.stop
        )

    def __str__(self) -> str:
        return f"bytes {self.start}..{self.stop} of {self.space[0]} {self.space[1]}"


class Fork(NamedTuple):
    """One execution of a branch instruction."""

    serial: int
    predicate: int


Path = tuple[tuple[Fork, bool], ...]  # innermost first


class Place(NamedTuple):
    span: Span
    form: Form
    expected: Content | None = None  # what was last written or seen through this tensor
    path: Path = ()  # within a `Choice`, the branches taken when the value points here
    # For a view that is cut down to a leading part: the whole's content, and the part's.
    cut_from: tuple[Content, Content] | None = None


class Choice(NamedTuple):
    """A tensor whose place depends on the branches taken, as a tree in postfix order."""

    nodes: tuple[Place | Fork, ...]


def places(tensor: Place | Choice) -> list[Place]:
    if isinstance(tensor, Place):
        return [tensor]
    return [node for node in tensor.nodes if isinstance(node, Place)]


def with_places(tensor: Place | Choice, change: Callable[[Place], Place]) -> Place | Choice:
    if isinstance(tensor, Place):
        return change(tensor)
    return Choice(tuple(change(n) if isinstance(n, Place) else n for n in tensor.nodes))


def coalesce(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(set(spans), key=lambda span: (str(span.space), span.start)):
        if merged and merged[-1].space == span.space and span.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


class _Bytes:
    """One address space. Each run reaches to the next, and holds a term shifted by some amount."""

    def __init__(self) -> None:
        self.starts = [0]
        self.runs = [(UNDEFINED, 0)]

    def read(self, start: int, stop: int) -> Content:
        starts, pieces = self.starts, []
        index = bisect_right(starts, start)
        while start < stop:
            end = min(stop, starts[index]) if index < len(starts) else stop
            term, shift = self.runs[index - 1]
            pieces.append((term, start + shift, end + shift))
            start, index = end, index + 1
        return join(pieces)

    def write(self, start: int, content: Content) -> None:
        starts, runs, position = [], [], start
        for term, low, high in content:
            starts.append(position)
            runs.append((term, low - position))
            position += high - low
        first, last = bisect_left(self.starts, start), bisect_right(self.starts, position)
        self.runs[first:last] = [*runs, self.runs[last - 1]]
        self.starts[first:last] = [*starts, position]


class _Merged(NamedTuple):
    """Bytes that the two sides of a fork left different."""

    fork: Fork
    if_true: int
    if_false: int
    shift: int
    value: int  # their term for a reader that may have come through either side


class Changes(NamedTuple):
    values: dict[int, Any]
    stores: list[tuple[Span, Content]]


class Machine:
    def __init__(self, terms: Terms, values: list[Any]) -> None:
        self.terms = terms
        self.values = values  # a Place, a Choice, a ValueList or a scalar
        self._spaces: defaultdict[Space, _Bytes] = defaultdict(_Bytes)
        self._merged: dict[int, _Merged] = {}
        self._undo: Changes | None = None

    def bind(self, index: int, value: Any) -> None:
        if self._undo is not None:
            self._undo.values.setdefault(index, self.values[index])
        self.values[index] = value

    def store(self, span: Span, content: Content) -> None:
        if content:
            if self._undo is not None:
                self._undo.stores.append((span, self._raw(span)))
            self._spaces[span.space].write(span.start, content)

    def forget(self, span: Span) -> None:
        self.store(span, ((UNDEFINED, span.start, span.stop),))

    def load(self, place: Place) -> Content:
        content = self._raw(place.span)
        if self._merged:
            taken = dict(place.path)
            content = join(self._resolve(piece, taken) for piece in content)
        if place.cut_from is None:
            return content
        whole, part = place.cut_from
        return (
            part if content == whole else ((self.terms.term("spoilt", content), 0, length(part)),)
        )

    def read(self, tensor: Place | Choice) -> Operand:
        if isinstance(tensor, Place):
            return Operand(self.load(tensor), tensor.form)
        stack: list[Operand] = []
        for node in tensor.nodes:
            if isinstance(node, Place):
                stack.append(Operand(self.load(node), node.form))
            else:
                stack[-2:] = [self.terms.either(node.predicate, *stack[-2:])]
        return stack[0]

    def write(self, place: Place, content: Content) -> None:
        """Store, but only on the runs on which the tensor is at this place."""
        for fork, side in place.path:
            old = self._raw(place.span)
            content = self._merge(fork, content, old) if side else self._merge(fork, old, content)
        self.store(place.span, content)

    def attempt(self, run: Callable[[], None]) -> Changes:
        """Run something, take back all that it did, and say what that was."""
        outer, undo = self._undo, Changes({}, [])
        self._undo = undo
        run()
        changes = Changes(
            {index: self.values[index] for index in undo.values},
            [(span, self._raw(span)) for span in coalesce(span for span, _ in undo.stores)],
        )
        self._undo = None
        for span, content in reversed(undo.stores):
            self.store(span, content)
        for index, value in undo.values.items():
            self.values[index] = value
        self._undo = outer
        return changes

    def rejoin(self, fork: Fork, if_true: Changes, if_false: Changes) -> None:
        """Continue in a state that stands for both sides of a branch."""
        spans = coalesce(span for span, _ in if_true.stores + if_false.stores)
        sides = [self._after(changes, spans) for changes in (if_true, if_false)]
        for span, one, other in zip(spans, *sides, strict=True):
            self.store(span, self._merge(fork, one, other))
        for index in {**if_true.values, **if_false.values}:
            pair = (side.values.get(index, self.values[index]) for side in (if_true, if_false))
            self.bind(index, self._either_value(fork, *pair))

    def _after(self, changes: Changes, spans: list[Span]) -> list[Content]:
        contents: list[Content] = []

        def look() -> None:
            for span, content in changes.stores:
                self.store(span, content)
            contents.extend(map(self._raw, spans))

        self.attempt(look)
        return contents

    def _either_value(self, fork: Fork, one: Any, other: Any) -> Any:
        if not isinstance(one, Place | Choice) or not isinstance(other, Place | Choice):
            return self.terms.either(fork.predicate, one, other)
        if one == other:
            return one
        if isinstance(one, Place) and isinstance(other, Place) and _is_same_memory(one, other):
            known = one.expected is not None and other.expected is not None
            pair = (Operand(known and p.expected or (), p.form) for p in (one, other))
            expected, form = self.terms.either(fork.predicate, *pair)
            return Place(one.span, form, expected if known else None)
        return Choice((*_taking(one, fork, True), *_taking(other, fork, False), fork))

    def _raw(self, span: Span) -> Content:
        return self._spaces[span.space].read(span.start, span.stop)

    def _value(self, term: int) -> int:
        return self._merged[term].value if term in self._merged else term

    def _resolve(self, piece: Piece, taken: dict[Fork, bool]) -> Piece:
        term, start, stop = piece
        while (merged := self._merged.get(term)) and merged.fork in taken:
            if taken[merged.fork]:
                term = merged.if_true
            else:
                term, start, stop = merged.if_false, start + merged.shift, stop + merged.shift
        return self._value(term), start, stop

    def _merge(self, fork: Fork, if_true: Content, if_false: Content) -> Content:
        pieces = []
        for (term, start, stop), other, shift in side_by_side(if_true, if_false):
            if term != other or shift:
                sides = self._value(term), self._value(other)
                value = self.terms.either_term(fork.predicate, *sides, shift)
                merged = _Merged(fork, term, other, shift, value)
                term = self.terms.term("merged", merged)
                self._merged[term] = merged
            pieces.append((term, start, stop))
        return join(pieces)


def _is_same_memory(one: Place, other: Place) -> bool:
    is_cut = one.cut_from or other.cut_from
    storage = attrgetter("span", "form.dtype", "form.bounds", "form.layout")
    return not is_cut and storage(one) == storage(other)


def _taking(tensor: Place | Choice, fork: Fork, side: bool) -> tuple[Place | Fork, ...]:
    moved = with_places(tensor, lambda place: place._replace(path=(*place.path, (fork, side))))
    return (moved,) if isinstance(moved, Place) else moved.nodes
