"""Proves that state starts right in an arena of garbage, and that no later call clears it.

The replay takes state as a call finds it. This covers the one call for which nothing came before.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unclone.backends.checker.entry import Entry
from unclone.backends.checker.findings import Finding
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.machine import NOWHERE, Span, coalesce
from unclone.backends.pte import Instruction, Method, Program, Tensor, ValueList
from unclone.backends.pte.first_call import clearings

_KIND = "first-call"


class Clearing(NamedTuple):
    """It runs if all `flags` are true, and no call leaves `own_flag` true."""

    position: int
    flags: Span
    own_flag: Span
    cleared: list[Span]


class Footprint(NamedTuple):
    """What a method keeps in the arenas between calls, what it writes there, and how it begins."""

    method: str
    state: dict[Span, str | None]
    writes: list[tuple[int | None, Span]]
    clearings: list[Clearing]


def read_clearings(program: Program, method: Method) -> tuple[list[Clearing], list[Finding]]:
    found, faults = [], []
    for position, flags, fills, _, is_reset_always in clearings(method):
        *cleared, own = (method.tensor(fill.args[-1]) for fill in fills)
        tested = method.tensor(flags)
        is_tested = tested.dtype == "bool" and _covers([_span(tested)], _span(own))
        is_reset = is_reset_always or _span(own) == _span(tested)
        if not all(_fills_with_zeros(method, fill) for fill in fills):
            faults.append(Finding(method.name, position, _KIND, "it does not fill with zeros"))
        elif not (is_tested and is_reset) or _first_bytes(program, own) != b"\1":
            message = "loading does not set the flag that says when to clear, or nothing resets it"
            faults.append(Finding(method.name, position, _KIND, message))
        else:
            found.append(Clearing(position, _span(tested), _span(own), list(map(_span, cleared))))
    return found, faults


def faults_of_first_values(
    program: Program, method: Method, own: list[Clearing], entry: Entry, intent: Intent | None
) -> Iterator[Finding]:
    cleared = [span for clearing in own for span in clearing.cleared]
    planned = [v for v in method.values if isinstance(v, Tensor) and v.mem_id is not None]
    kept = [method.tensor(i) for i in method.inputs if i in entry.places]
    for span in map(_span, kept + [tensor for tensor in planned if tensor.has_data]):
        if any(map(span.overlaps, cleared)):
            message = f"it clears {span}, which hold an input or a first value"
            yield Finding(method.name, None, _KIND, message)
    if intent is None or intent.zero_state is None:
        return
    stored = (tensor for tensor in planned if tensor.data_index and not tensor.external)
    zeros = coalesce([*cleared, *(_span(t) for t in stored if _is_stored_zeros(program, t))])
    for index, name in entry.state.items():
        tensor = method.tensor(index)
        if tensor.mem_id is not None and tensor.nbytes and not tensor.has_data:
            if name not in intent.zero_state or not _covers(zeros, _span(tensor)):
                message = f"state {name} starts as whatever the arena held"
                yield Finding(method.name, None, _KIND, message)


def faults_of_flags(methods: Sequence[Footprint]) -> Iterator[Finding]:
    """For methods that share their arenas and have all been loaded, as for one alone."""
    for name, _, _, own in methods:
        for position, flags, _, cleared in own:
            partners = {
                its.method: [clearing for clearing in its.clearings if clearing.flags == flags]
                for its in methods
            }
            is_set = coalesce(one.own_flag for listed in partners.values() for one in listed)
            if not _covers(is_set, flags):
                yield Finding(name, position, _KIND, f"no method sets all the flags in {flags}")
            for other, state, writes, _ in methods:
                for at in [at for at, written in writes if written.overlaps(flags)][:1]:
                    yield Finding(other, at, _KIND, f"overwrites the flags of {name}, in {flags}")
                is_partner = [one.cleared for one in partners[other]] == [cleared]
                if not is_partner and any(a.overlaps(b) for a in state for b in cleared):
                    message = f"it clears state that method {other} may have written"
                    yield Finding(name, position, _KIND, message)


def _span(tensor: Tensor) -> Span:
    space = NOWHERE if tensor.mem_id is None else ("arena", tensor.mem_id)
    return Span(space, tensor.offset, tensor.offset + tensor.nbytes)


def _covers(spans: Iterable[Span], part: Span) -> bool:
    return any(
        s.space == part.space and s.start <= part.start <= part.stop <= s.stop for s in spans
    )


def _first_bytes(program: Program, tensor: Tensor) -> bytes:
    is_stored = tensor.mem_id is not None and 0 < tensor.data_index < len(program.first_values)
    return bytes(program.first_values[tensor.data_index][: tensor.nbytes]) if is_stored else b""


def _is_stored_zeros(program: Program, tensor: Tensor) -> bool:
    return _first_bytes(program, tensor).count(0) == tensor.nbytes


def _fills_with_zeros(method: Method, fill: Instruction) -> bool:
    match [method.values[index] for index in fill.args]:
        case [ValueList(items=sizes), int(0), Tensor(mem_id=int(), dynamic=False) as out, returned]:
            return returned is out and tuple(method.values[size] for size in sizes) == out.shape
    return False
