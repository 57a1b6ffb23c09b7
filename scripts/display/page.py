"""The self-contained page that --html writes. Every string passes through `_tag` as text."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from unclone.backends.pte.lifetimes import Lifetimes, Occupant
from unclone.backends.pte.stats import MethodStats, Stats, arena_map
from unclone.scripts.display import tables
from unclone.scripts.wording import plural, short_source, size, source_text

if TYPE_CHECKING:
    from unclone.backends.report import Report
    from unclone.scripts.comparison import Comparison

_MOST_AT_PEAK = 6
_KINDS = {"copy": "written by a copy", "computed": "computed", "state": "state", "input": "input"}


class _Markup(str):
    """HTML that is already escaped."""


def _tag(name: str, /, *children: str, **attributes: object) -> _Markup:
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    if name in ("meta", "input"):
        return _Markup(f"<{name}{written}>")
    inside = "".join(c if isinstance(c, _Markup) else escape(c) for c in children)
    return _Markup(f"<{name}{written}>{inside}</{name}>")


def render_page(title: str, report: Report, buffer: bytes, stock: Comparison) -> str:
    folder = resources.files("unclone.scripts.display")
    style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    versions = [
        f"{package} {version}"
        for package, version in report.versions.items()
        if version[:1].isdigit()
    ]
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=policy),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"unclone: {title}"),
        _tag("style", _Markup(style)),
    )
    summary = [*stock.problems, tables.tally(report), *tables.donations(report)]
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", " · ".join([f"{report.backend} backend", *versions]), class_="muted"),
        _table(tables.before_and_after(report.stats, stock), id="summary"),
        _tag("p", " ".join(summary)),
        *(_tag("p", _tag("strong", needed.message)) for needed in report.requirements),
        *_arenas(report.stats, buffer, stock),
        *_decisions(report),
        _tag("script", _Markup(script)),
    )
    return "<!doctype html>\n" + _tag("html", head, body, lang="en") + "\n"


def _table(rows: Sequence[Sequence[str]], **attributes: object) -> _Markup:
    heading = _tag("thead", _tag("tr", *(_tag("th", cell) for cell in rows[0])))
    lines = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[1:])
    return _tag("table", heading, _tag("tbody", *lines), **attributes)


@dataclass
class _ArenaMap:
    """One method's arenas in one program."""

    name: str
    stats: MethodStats
    lifetimes: Lifetimes
    copies: set[str]

    def kind(self, region: Occupant) -> str:
        if region.producer in ("state", "input"):
            return region.producer
        return "copy" if region.producer in self.copies else "computed"


def _arenas(ours: Stats, buffer: bytes, stock: Comparison) -> Iterable[_Markup]:
    programs = [("unclone", ours, buffer)]
    if stock.stats and stock.buffer:
        programs.insert(0, ("stock", stock.stats, stock.buffer))
    methods: dict[str, list[_ArenaMap]] = defaultdict(list)
    for side, stats, content in programs:
        for method in stats.methods:
            copies = {op for op, counted in method.operators.items() if counted.is_copy}
            methods[method.name].append(
                _ArenaMap(side, method, arena_map(content, method.name), copies)
            )
    planned = {
        name: plans
        for name, plans in methods.items()
        if any(p.lifetimes.occupants() for p in plans)
    }
    if not planned:
        return
    yield _tag("h2", "Arena")
    yield _tag(
        "p",
        *(_tag("span", _tag("i", class_=kind), label) for kind, label in _KINDS.items()),
        _tag("span", _tag("i", class_="peak"), "peak"),
        _tag("label", _tag("input", type="checkbox", id="same-scale", checked=""), "same scale"),
        class_="legend",
    )
    for name, plans in planned.items():
        if len(planned) > 1:
            yield _tag("h3", name)
        tallest = max(plan.stats.arena for plan in plans)
        yield _tag("div", *(_map(plan, tallest) for plan in plans), class_="maps")


def _map(plan: _ArenaMap, tallest: int) -> _Markup:
    """Offset against time. The drawing's units are percent, since browsers clamp large ones."""
    arena, steps = plan.stats.arena, max(plan.stats.instructions, 1)
    starts, total = {}, 0
    for mem_id, length in plan.stats.arenas.items():
        starts[mem_id], total = total, total + length
    shapes = []
    for region in sorted(plan.lifetimes.occupants(), key=lambda region: -region.size):
        top = starts.get(region.mem_id, 0) + region.offset + region.size
        tip = (
            f"{region.producer}\n{_type(region)}, {size(region.size)}\narena {region.mem_id}, "
            f"offset {region.offset:,}\ninstructions {region.first} to {region.last}"
        )
        shapes.append(
            _tag(
                "rect",
                _tag("title", tip),
                x=f"{100 * region.first / steps:.4f}",
                width=f"{100 * (region.last - region.first + 1) / steps:.4f}",
                y=f"{100 - 100 * top / (arena or 1):.4f}",
                height=f"{100 * region.size / (arena or 1):.4f}",
                class_=plan.kind(region),
            )
        )
    peak = plan.lifetimes.peak()
    when, live = peak.instruction, plan.lifetimes.live_at(peak.instruction)
    middle = f"{100 * (when + 0.5) / steps:.4f}"
    shapes.append(_tag("line", x1=middle, x2=middle, y1=0, y2=100, class_="peak"))
    drawing = _tag(
        "svg", *shapes, viewBox="0 0 100 100", preserveAspectRatio="none", role="img",
        aria_label=f"The arena of {plan.name}: offset against time",
    )  # fmt: skip
    rows = [[r.producer, _type(r), size(r.size)] for r in live[:_MOST_AT_PEAK]]
    if rest := live[_MOST_AT_PEAK:]:
        rows.append([f"{len(rest):,} more", "", size(sum(region.size for region in rest))])
    return _tag(
        "figure",
        _tag("figcaption", _tag("b", plan.name), f" {size(arena)}"),
        _tag(
            "div",
            _tag(
                "div",
                drawing,
                class_="extent",
                style=f"--share: {100 * arena / (tallest or 1):.2f}%",
            ),
            class_="plot",
        ),
        _tag(
            "div",
            _tag("span", "↑ offset"),
            _tag("span", f"{plural(plan.stats.instructions, 'instruction')} →"),
            class_="axis muted",
        ),
        _table(
            [[f"Live at the peak, instruction {when:,}", "", size(peak.nbytes)], *rows],
            class_="live",
        ),
    )


def _type(region: Occupant) -> str:
    return f"{region.dtype}{list(region.shape)}"


def _decisions(report: Report) -> Iterable[_Markup]:
    yield _tag("h2", "Copies")
    counts = Counter(decision.action for decision in report.decisions)
    choices = [_tag("option", f"all ({len(report.decisions):,})", value="")]
    choices += [
        _tag("option", f"{action} ({n:,})", value=action) for action, n in sorted(counts.items())
    ]
    yield _tag(
        "p",
        _tag("select", *choices, id="action", aria_label="Action"),
        _tag(
            "input",
            type="search",
            id="filter",
            placeholder="Filter by operator, reason or source",
            aria_label="Filter",
        ),
        _tag("span", id="shown", class_="muted", aria_live="polite"),
        class_="controls",
    )
    groups = sorted(tables.group(report.decisions), key=lambda g: g.decision.action != "kept")
    heading = _tag(
        "tr",
        *(
            _tag("th", text)
            for text in ("Action", "Operator", "Count", "Bytes", "Reason", "Source")
        ),
    )
    yield _tag("table", _tag("thead", heading), _tag("tbody", *map(_row, groups)), id="copies")


def _row(entry: tables.Group) -> _Markup:
    decision = entry.decision
    reasons = [_tag("div", decision.reason)]
    for label, access in (("Write", decision.write), ("Read", decision.read)):
        if access:
            reasons.append(_tag("div", f"{label}: {tables.access(access)}", class_="muted"))
    if decision.hint:
        reasons.append(_tag("div", f"Try: {decision.hint}", class_="hint"))
    method = decision.method if decision.method != "forward" else None
    module = decision.module and decision.module + (" and others" if entry.count > 1 else "")
    return _tag(
        "tr",
        _tag("td", _tag("span", decision.action, class_="action")),
        _tag("td", decision.op),
        _tag("td", f"{entry.count:,}"),
        _tag("td", size(entry.bytes)),
        _tag("td", *reasons),
        _tag(
            "td",
            _tag("code", source_text(decision.source)),
            _tag("div", short_source(decision.source or ""), class_="muted"),
            _tag("div", ": ".join(filter(None, (method, module))), class_="muted"),
        ),
        data_action=decision.action,
        data_count=entry.count,
    )
