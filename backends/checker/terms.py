"""Symbolic values.

A term is a number that names the bytes of one result: the same computation gets the same number,
whether the intent or the file performs it. A tensor's content is a sequence of byte ranges of
terms, so slicing, joining and copying make no new term, and a plan may do them or not.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from unclone.backends.checker import sizes
from unclone.backends.pte import SCALAR_TYPES

Piece = tuple[int, int, int]  # term, start, stop
Content = tuple[Piece, ...]

UNDEFINED = 0  # the term of bytes that hold nothing that a program may rely on
ITEM_SIZES = dict(SCALAR_TYPES.values())


class Form(NamedTuple):
    """Everything about a tensor but its bytes."""

    dtype: str
    bounds: tuple[int, ...]
    shape: tuple[int, ...]  # see `sizes`; equal to `bounds` unless dynamic
    dim_order: tuple[int, ...]
    dynamic: bool
    layout: tuple[int, ...]
    nbytes: int  # at the bounds


class Operand(NamedTuple):
    content: Content
    form: Form


def layout_of(bounds: Sequence[int], dim_order: Sequence[int]) -> tuple[int, ...]:
    """The order in memory of the dimensions longer than 1, or () if that is their own order."""
    order = [dim for dim in dim_order if bounds[dim] != 1]
    ranked = sorted(order)
    return () if order == ranked or 0 in bounds else tuple(map(ranked.index, order))


@functools.lru_cache(maxsize=4096)
def make_form(
    dtype: str, bounds: tuple[int, ...], dim_order: tuple[int, ...], dynamic: bool = False
) -> Form:
    nbytes = math.prod(bounds) * ITEM_SIZES[dtype]
    return Form(dtype, bounds, bounds, dim_order, dynamic, layout_of(bounds, dim_order), nbytes)


def whole(term: int, nbytes: int) -> Content:
    return ((term, 0, nbytes),) if nbytes else ()


def length(content: Content) -> int:
    return sum(stop - start for _, start, stop in content)


def join(pieces: Iterable[Piece]) -> Content:
    """Fuse neighbours that continue one another, so that equal bytes compare equal."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and joined[-1][0] == piece[0] and joined[-1][2] == piece[1]:
            joined[-1] = (piece[0], joined[-1][1], piece[2])
        else:
            joined.append(piece)
    return tuple(joined)


def cut(content: Content, offset: int, nbytes: int) -> Content:
    pieces = []
    for term, start, stop in content:
        low, high = max(start, start + offset), min(stop, start + offset + nbytes)
        if low < high:
            pieces.append((term, low, high))
        offset -= stop - start
    return tuple(pieces)


def side_by_side(first: Content, second: Content) -> Iterator[tuple[Piece, int, int]]:
    """Cut equally long contents at each other's seams.

    Yields a piece of the first, the term beside it, and how much further into that term it lies.
    """
    others = iter(second)
    other = position = end = 0
    for term, start, stop in first:
        while start < stop:
            if position == end:
                other, position, end = next(others)
            step = min(stop - start, end - position)
            yield (term, start, start + step), other, position - start
            start, position = start + step, position + step


class Terms:
    """The terms of one method."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {"undefined": UNDEFINED}
        self._data: dict[int, memoryview] = {}
        self._constants_by_size: dict[int, list[int]] = {}
        self._digests: dict[Content, bytes] = {}

    def term(self, *description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def fresh(self, form: Form, *description: Hashable) -> Operand:
        return Operand(whole(self.term(*description), form.nbytes), form)

    def constant(self, name: Hashable, data: memoryview) -> Content:
        """Bytes known now. They equal any other constant bytes, however those were cut."""
        term = self.term("constant", name, len(data))
        if term not in self._data:
            self._data[term] = data
            self._constants_by_size.setdefault(len(data), []).append(term)
        return whole(term, len(data))

    def literal(self, data: bytes) -> Content:
        """Constant bytes that come from the intent, not from the file."""
        term = self.term("literal", data)
        self._data[term] = memoryview(data)
        return whole(term, len(data))

    def key(self, value: Any) -> Hashable:
        """Equal for two arguments only if they are the same value on every run."""
        kind = type(value)
        if kind is Operand:
            content, form = value
            if len(content) > 1 or (content and content[0][0] in self._data):
                content = self._with_constants_named(content)
            if len(content) == 1 and form.shape != form.bounds:
                content = content[0][:2]  # the shape says where it ends, not the bounds
            return content, form.dtype, form.shape, form.layout
        if kind is tuple:
            return "list", *map(self.key, value)
        if kind is float or kind is bool:
            # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0.
            return kind is float, repr(value)
        return value

    def _with_constants_named(self, content: Content) -> Content:
        pieces: list[Piece] = []
        for is_constant, group in itertools.groupby(content, lambda piece: piece[0] in self._data):
            run = tuple(group)
            pieces += self._name_constant(run) if is_constant else run
        return tuple(pieces)

    def _name_constant(self, run: Content) -> Content:
        nbytes = length(run)
        same_size = self._constants_by_size.get(nbytes, [])
        # The emitter stores equal bytes once, so whole weights never need hashing here.
        if len(run) == 1 and run[0][0] in same_size:
            return run
        digest = self._digest(run)
        for term in same_size:
            if self._digest(whole(term, nbytes)) == digest:
                return whole(term, nbytes)
        return whole(self.term("bytes", digest), nbytes)

    def _digest(self, run: Content) -> bytes:
        if run not in self._digests:
            digest = hashlib.sha256()
            for term, start, stop in run:
                digest.update(self._data[term][start:stop])
            self._digests[run] = digest.digest()
        return self._digests[run]

    def either_term(self, predicate: int, if_true: int, if_false: int, shift: int) -> int:
        """The term whose byte i is `if_true`'s byte i or `if_false`'s byte i + shift."""
        if UNDEFINED in (if_true, if_false):
            return UNDEFINED
        if if_true == if_false and not shift:
            return if_true
        return self.term("either", predicate, if_true, if_false, shift)

    def either_content(self, predicate: int, if_true: Content, if_false: Content) -> Content:
        return join(
            (self.either_term(predicate, term, other, shift), start, stop)
            for (term, start, stop), other, shift in side_by_side(if_true, if_false)
        )

    def either(self, predicate: int, if_true: Any, if_false: Any) -> Any:
        """The result of a branch, from the operand or scalar that each side gives."""
        if type(if_true) is not Operand or type(if_false) is not Operand:
            keys = self.key(if_true), self.key(if_false)
            return if_true if keys[0] == keys[1] else sizes.unknown(self.term(predicate, keys))
        one, other = if_true.form, if_false.form
        form = max(one, other, key=lambda form: form.nbytes)
        if one.shape != other.shape:
            pairs = zip(one.shape, other.shape, strict=True)
            form = form._replace(shape=tuple(self.either(predicate, *pair) for pair in pairs))
        if (one.nbytes, one.dtype, one.layout) != (other.nbytes, other.dtype, other.layout):
            return self.fresh(form, "either", predicate, self.key(if_true), self.key(if_false))
        return Operand(self.either_content(predicate, if_true.content, if_false.content), form)
