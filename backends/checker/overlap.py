"""Whether one instruction may write bytes that it also reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unclone.backends.checker import operators, sizes, xnnpack
from unclone.backends.checker.machine import Machine, Place
from unclone.backends.checker.terms import ITEM_SIZES, Content, cut
from unclone.backends.pte import Method
from unclone.backends.pte.calls import Decoded
from unclone.backends.pte.xnnpack_operators import BACKEND

Access = tuple[int, Place]  # the position of an argument or result, and where it is


class Overlaps:
    def __init__(self, method: Method, machine: Machine) -> None:
        self._method = method
        self._machine = machine
        self._graphs: dict[int, xnnpack.Graph] = {}

    def faults(
        self,
        call: Decoded,
        reads: Sequence[Access],
        writes: Sequence[Access],
        moved: Sequence[Content] | None,
    ) -> Iterator[str]:
        """`moved` holds the results of a call that only moves bytes. Ask before they are stored.

        Writes are numbered by result; what a call writes besides its results comes after those.
        """
        ordered = sorted(writes, key=lambda w: (str(w[1].span.space), w[1].span.start))
        for index, (result, target) in enumerate(ordered):
            for later in range(index + 1, len(ordered)):
                other_result, other = ordered[later]
                if other.span.space != target.span.space or other.span.start >= target.span.stop:
                    break
                if result != other_result and _collide(target, other):
                    yield f"writes both {target.span} and {other.span}"
            for position, source in reads:
                if not _collide(target, source):
                    continue
                if moved is not None and self._leaves_unchanged(target, source, moved[result]):
                    continue
                if reason := self._conflict(call, position, source, result, target):
                    yield f"writes {target.span} over argument {position}, but {reason}"

    def _leaves_unchanged(self, target: Place, source: Place, content: Content) -> bool:
        start = max(target.span.start, source.span.start)
        stop = min(target.span.stop, source.span.stop)
        shared = source._replace(span=source.span._replace(start=start, stop=stop))
        return self._machine.load(shared) == cut(content, start - target.span.start, stop - start)

    def _conflict(
        self, call: Decoded, position: int, source: Place, result: int, target: Place
    ) -> str | None:
        instruction = call.instruction
        if source.span != target.span:
            return f"that is at {source.span}, not at exactly the same bytes"
        if instruction.kind == "delegate":
            if instruction.op != BACKEND or result >= len(call.results):
                return "nothing is known of the order in which this backend reads and writes"
            if instruction.target not in self._graphs:
                blob = self._method.delegates[instruction.target].blob
                self._graphs[instruction.target] = xnnpack.Graph(blob)
            return self._graphs[instruction.target].conflict(position, len(call.inputs) + result)
        if result or not operators.tolerates_overlap(call.op, position):
            return "this kernel cannot run in place on that argument"
        one, other = source.form, target.form
        if ITEM_SIZES[one.dtype] != ITEM_SIZES[other.dtype] or one.layout != other.layout:
            return "their elements do not line up"
        if sizes.product(one.shape) != sizes.product(other.shape):
            return "their run-time sizes may differ"
        return None


def _collide(one: Place, other: Place) -> bool:
    if not one.span.overlaps(other.span):
        return False
    return not any((fork, not side) in other.path for fork, side in one.path)
