"""The record of decisions in the user's words, for the terminal and for the page.

What is in the user's own code is listed. What is in installed packages is summed up.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from rich.table import Table

from unclone.backends.report import Report
from unclone.fx_passes.core.record import Decision
from unclone.scripts.display import tables
from unclone.scripts.wording import package_of, short_source, size, source_text

_OUTCOMES = {
    "kept": "copy remains",
    "removed": "copy avoided",
    "placed": "copy avoided",
    "reused": "runs in place",
    "folded": "computed at export",
    "guarded": "XNNPACK fault avoided",
    "checked": "precondition",
    "declined": "not optimized",
}
# What the user may be able to change, in the order in which it is shown.
_OPEN = ("kept", "declined")


def outcome(decision: Decision) -> str:
    return _OUTCOMES.get(decision.action, decision.action)


def total(decisions: Iterable[Decision]) -> int:
    return sum(decision.bytes for decision in decisions)


def _without_layer(decision: Decision) -> Decision:
    return replace(decision, bytes=0, module=None, node=None, replaced_by=None)


def _rank(same: list[Decision]) -> tuple[bool, int, int]:
    action = same[0].action
    return bool(package_of(same[0].source)), (*_OPEN, action).index(action), -total(same)


def groups(
    decisions: Iterable[Decision], key: Callable[[Decision], Hashable] = _without_layer
) -> list[list[Decision]]:
    """Group the decisions, most useful first. By default a group differs only in its layer."""
    alike: dict[Hashable, list[Decision]] = {}
    for decision in decisions:
        alike.setdefault(key(decision), []).append(decision)
    return sorted(alike.values(), key=_rank)


def details(decision: Decision) -> list[tuple[str, str]]:
    """The two accesses that conflict, and what the user could change."""
    accesses = {"write": decision.write, "read": decision.read}
    parts = {label: text.partition(" at ") for label, text in accesses.items() if text}
    found = [(label, op + at + short_source(source)) for label, (op, at, source) in parts.items()]
    return [*found, ("try", decision.hint)] if decision.hint else found


def summary(report: Report) -> str:
    copies = report.remaining_copies()
    own = [copy for copy in copies if not package_of(copy.source)]
    if not copies:
        return "No copies remain."
    text = f"Copies that remain in your code: {_amount(own)}."
    if theirs := [copy for copy in copies if package_of(copy.source)]:
        text += f" In installed packages: {_amount(theirs)}."
    return text


def _amount(copies: Sequence[Decision]) -> str:
    return f"{len(copies):,} ({size(total(copies))})" if copies else "none"


def package_rows(report: Report) -> list[list[str]]:
    """What is left to gain in installed packages, one row for each reason. Empty without any."""
    theirs = [d for d in report.decisions if d.action in _OPEN and package_of(d.source)]
    rows = [
        [package_of(one.source), outcome(one), f"{len(same):,}", size(total(same)), one.reason]
        for same in groups(theirs, lambda d: (package_of(d.source), d.action, d.reason))
        for one in same[:1]
    ]
    return rows and [["Installed package", "", "Count", "Bytes", "Why"], *rows]


def explained(report: Report, top: int | None, everything: bool) -> Iterator[str | Table]:
    yield summary(report)
    chosen = (d for d in report.decisions if everything or not package_of(d.source))
    listed = groups(d for d in chosen if d.action in _OPEN)
    for same in listed[:top]:
        one = same[0]
        cost = size(total(same)) if one.action == "kept" else f"{outcome(one).capitalize()}:"
        times = f" ({len(same):,} times)" if same[1:] else ""
        method = f" in {one.method}" if one.method not in (None, "forward") else ""
        where = short_source(one.source) if one.source else "no source line"
        yield f"\n{cost}  {one.op}{times}{method}  {where}"
        lines = [("code", source_text(one.source)), ("why", one.reason), *details(one)]
        yield from (f"    {label + ':':<7}{text}" for label, text in lines if text)
    if top and (rest := [one for same in listed[top:] for one in same]):
        yield f"\nAnd {len(rest):,} more, {size(total(rest))}."
    if not everything and (rows := package_rows(report)):
        yield from ("", tables.table(rows, (0, 1, 4)), "", "--all lists these with their lines.")
