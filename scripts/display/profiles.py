"""A profile as rows, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator

from rich.table import Table

from unclone.backends.profiling.results import KINDS, Memory, MethodProfile, OperatorTime, Profile
from unclone.scripts.display import tables
from unclone.scripts.wording import duration, short_source, size

_MOST_ROWS = 20


def heading(method: MethodProfile) -> str:
    shares = ", ".join(f"{method.share(kind):.0%} {kind}" for kind in KINDS)
    return f"{method.name}: {duration(method.seconds)} a call; {shares}"


def operator_rows(method: MethodProfile, top: int | None = None) -> list[list[str]]:
    total = sum(operator.seconds for operator in method.operators) or 1
    rows = [["Operator", "Runs on", "Kind", "Calls", "Time", "Share", "Source"]]
    for one in method.operators[:top]:
        cost = [f"{one.calls:,}", duration(one.seconds), f"{one.seconds / total:.1%}"]
        rows.append([one.op, runs_on(one), one.kind, *cost, short_source(one.source or "")])
    if rest := method.operators[len(rows) - 1 :]:
        seconds = sum(operator.seconds for operator in rest)
        rows.append(
            [f"{len(rest):,} more", "", "", "", duration(seconds), f"{seconds / total:.1%}", ""]
        )
    return rows if any(one.source for one in method.operators) else [row[:-1] for row in rows]


def runs_on(operator: OperatorTime) -> str:
    return "XNNPACK" if operator.runs_on == "XnnpackBackend" else operator.runs_on


def portable_rows(method: MethodProfile) -> list[list[str]]:
    """The time spent on portable kernels, by reason. Empty if everything is delegated."""
    by_reason: dict[str, list[OperatorTime]] = {}
    for operator in method.operators:
        if operator.why_portable:
            by_reason.setdefault(operator.why_portable, []).append(operator)
    rows = [
        [
            duration(sum(operator.seconds for operator in operators)),
            ", ".join(dict.fromkeys(o.op.split("::")[-1].split(".")[0] for o in operators)),
            reason,
        ]
        for reason, operators in by_reason.items()
    ]
    return [["Time", "On a portable kernel", "Because"], *rows] if rows else []


def memory_rows(memory: Memory) -> list[list[str]]:
    return [
        ["Peak memory", size(memory.peak)],
        ["Weights, as loaded", size(memory.weights)],
        ["Arena", size(memory.arena)],
        ["Delegates' workspace", size(memory.delegates)],
        ["While loading, and code", size(memory.other)],
    ]


def for_terminal(profile: Profile, top: int | None) -> Iterator[str | Table]:
    for method in profile.methods:
        yield from (heading(method), "")
        yield from (tables.table(operator_rows(method, top or _MOST_ROWS), (0, 1, 2, 6)), "")
        if portable := portable_rows(method):
            yield from (tables.table(portable, (1, 2)), "")
    if profile.memory:
        yield tables.table(memory_rows(profile.memory))
    else:
        yield "Peak memory is measured on Linux only."
