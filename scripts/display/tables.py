"""The tables and lists that the command prints. The page shows the same rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from unclone.backends.pte.stats import Stats
from unclone.fx_passes.core.record import Decision
from unclone.scripts.wording import duration, plural, printable, short_source, size, source_text

if TYPE_CHECKING:
    from unclone.backends.report import Fit, Report
    from unclone.scripts.comparison import Comparison

_count = "{:,.0f}".format
_FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("Instructions", "instructions", _count),
    ("Delegate calls", "delegate_calls", _count),
    ("Copies", "copies", _count),
    ("Bytes copied", "bytes_copied", size),
    ("Copies in delegates", "delegate_copies", _count),
    ("Bytes copied in them", "delegate_bytes_copied", size),
    ("Arena", "arena", size),
    ("Method memory", "method_memory", size),
    ("File size", "file_size", size),
)


def table(rows: Sequence[Sequence[str]], text_columns: Iterable[int] = (0,)) -> Table:
    """The first row is the heading. Columns hold numbers, except `text_columns`."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(rows[0]):
        justify = "left" if column in text_columns else "right"
        result.add_column(Text(printable(heading)), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows[1:]:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def figures(stats: Stats, heading: str) -> list[list[str]]:
    return [["", heading], *([label, show(getattr(stats, key))] for label, key, show in _FIGURES)]


def before_and_after(ours: Stats, stock: Comparison) -> list[list[str]]:
    measures = [
        (label, getattr(stock.stats, key, None), getattr(ours, key), show)
        for label, key, show in _FIGURES
    ]
    memories = stock.stock_memory, stock.our_profile and stock.our_profile.memory
    if any(memories):
        before, after = (memory.peak if memory else None for memory in memories)
        measures.append(("Peak memory", before, after, size))
    if stock.our_seconds is not None or stock.stock_seconds is not None:
        measures.append(("Latency", stock.stock_seconds, stock.our_seconds, duration))
    rows = [["", "stock", "unclone", "change"]]
    for label, before, after, show in measures:
        cells = ["n/a" if value is None else show(value) for value in (before, after)]
        rows.append([label, *cells, _change(before, after)])
    return rows


def _change(before: float | None, after: float | None) -> str:
    if before is None or after is None or (not before and after):
        return ""
    if before == after:
        return "same"
    percent = 100 * (after - before) / before
    # Only what is gone entirely reads as -100%.
    if after and percent < -99.5:
        return f"{max(percent, -99.9):+.1f}%"
    return f"{percent:+.{1 if abs(percent) < 10 else 0}f}%"


def tally(report: Report) -> str:
    counts = Counter(decision.action for decision in report.decisions)
    if not counts:
        return "There were no copies to remove."
    listed = ", ".join(f"{count:,} {action}" for action, count in counts.most_common())
    return f"Decisions: {listed}."


def donations(report: Report) -> list[str]:
    lines = []
    for donation in report.donations:
        if donation.unusable is None:
            outputs = ", ".join(map(str, donation.outputs))
            holds = f"holds output {outputs} of" if outputs else "is working memory for"
            lines.append(f"Donated input {donation.name} {holds} {donation.method}.")
    return lines


def tiling_price(fit: Fit) -> str:
    if not fit.stretches:
        why = "no tiling would save memory" if fit.budget == "min" else "it fits as it is"
        return f"Nothing in {fit.method} is tiled: {why}."
    return (
        f"Tiling takes the arena of {fit.method} from {size(fit.arena_before)} to "
        f"{size(fit.arena)}, for {plural(fit.added_instructions, 'more instruction')} and "
        f"{size(fit.added_method_memory)} more method memory."
    )


def beyond_the_budget(report: Report) -> list[str]:
    if not report.fits or not report.stats.delegate_calls:
        return []
    return ["A delegate's own memory is outside the arena: it is neither counted nor tiled."]


def tiled_stretches(fit: Fit) -> list[list[str]]:
    return [["From", "To", "Operators", "Pieces", "Largest tensor", "Source"]] + [
        [
            one.first,
            one.last,
            _count(one.operators),
            _count(one.pieces),
            f"{one.shape}, cut along {one.dim}",
            short_source(one.source or ""),
        ]
        for one in fit.stretches
    ]


@dataclass(frozen=True)
class Group:
    """Decisions that differ only in their layer, as one entry."""

    decision: Decision
    count: int
    bytes: int


def group(decisions: Iterable[Decision]) -> list[Group]:
    """Largest first."""
    alike: dict[Decision, list[Decision]] = {}
    for decision in decisions:
        key = replace(decision, bytes=0, module=None, node=None, replaced_by=None)
        alike.setdefault(key, []).append(decision)
    groups = [Group(same[0], len(same), sum(d.bytes for d in same)) for same in alike.values()]
    return sorted(groups, key=lambda entry: -entry.bytes)


def access(description: str) -> str:
    """A conflict's "op at path:line", with the path shortened."""
    op, at, source = description.partition(" at ")
    return op + at + short_source(source)


def remaining_copies(report: Report, top: int | None) -> list[str]:
    copies = report.remaining_copies()
    if not copies:
        return ["No copies remain."]
    total = size(sum(copy.bytes for copy in copies))
    lines = [f"{plural(len(copies), 'copy remains', 'copies remain')}, {total} in all."]
    groups = group(copies)
    for entry in groups[:top]:
        copy = entry.decision
        times = f" ({entry.count:,} times)" if entry.count > 1 else ""
        method = f" in {copy.method}" if copy.method not in (None, "forward") else ""
        where = short_source(copy.source) if copy.source else "no source line"
        lines += ["", f"{size(entry.bytes)}  {copy.op}{times}{method}  {where}"]
        details = {
            "code": source_text(copy.source),
            "why": copy.reason,
            "write": copy.write and access(copy.write),
            "read": copy.read and access(copy.read),
            "try": copy.hint,
        }
        lines += [f"    {label + ':':<7}{text}" for label, text in details.items() if text]
    if top and (rest := groups[top:]):
        lines += [
            "",
            f"And {sum(e.count for e in rest):,} more, {size(sum(e.bytes for e in rest))}.",
        ]
    return lines
