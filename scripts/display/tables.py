"""The tables and lists that the command prints. The page shows the same rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from unclone.backends.pte.stats import Stats
from unclone.backends.report import Report, TiledStretch
from unclone.scripts.wording import duration, plural, printable, short_source, size

if TYPE_CHECKING:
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
    # Do not round to -100% while something is left.
    if after and percent < -99.5:
        return f"{max(percent, -99.9):+.1f}%"
    return f"{percent:+.{1 if abs(percent) < 10 else 0}f}%"


def to_link(stats: Stats) -> list[str]:
    """A heading and its lines. Operators are joined by commas, as a selective build takes them."""
    lines = [f"  {backend}" for backend in stats.backends]
    lines += [f"  {name} kernels: {','.join(ops)}" for name, ops in stats.kernels.items()]
    return ["Your app must link the runtime" + (", and:" if lines else " alone.")] + lines


def donations(report: Report) -> list[str]:
    lines = []
    for donation in report.donations:
        if donation.unusable is None:
            outputs = ", ".join(map(str, donation.outputs))
            holds = f"holds output {outputs} of" if outputs else "is working memory for"
            lines.append(f"Donated input {donation.name} {holds} {donation.method}.")
    return lines


def faster_convolutions(report: Report) -> list[str]:
    if not (layers := report.faster_convolutions()):
        return []
    growth = size(sum(layer.bytes for layer in layers))
    return [
        f"Faster forms of {plural(len(layers), 'convolution')} add at most {growth} to the file. "
        "--weight-growth sets the limit."
    ]


def tiling(report: Report) -> Iterator[str | list[list[str]]]:
    """What `fit` did to each method, as sentences and tables."""
    for fit in report.fits:
        if not fit.stretches:
            why = "no tiling would save memory" if fit.budget == "min" else "it fits as it is"
            yield f"Nothing in {fit.method} is tiled: {why}."
            continue
        yield (
            f"Tiling takes the arena of {fit.method} from {size(fit.arena_before)} to "
            f"{size(fit.arena)}, for {plural(fit.added_instructions, 'more instruction')} and "
            f"{size(fit.added_method_memory)} more method memory."
        )
        heading = ["From", "To", "Operators", "Pieces", "Largest tensor", "Source"]
        yield [heading, *map(_tiled_layers, fit.stretches)]
    if report.fits and report.stats.delegate_calls:
        yield "A delegate's own memory is outside the arena: it is neither counted nor tiled."


def _tiled_layers(one: TiledStretch) -> list[str]:
    counts = map(_count, (one.operators, one.pieces))
    largest = f"{one.shape}, cut along {one.dim}"
    return [one.first, one.last, *counts, largest, short_source(one.source or "")]
