"""The self-contained page that --html writes."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from typing import TYPE_CHECKING

from unclone.backends.profiling.results import KINDS
from unclone.scripts.display import arena_maps, profiles, tables
from unclone.scripts.display.markup import Markup, table, tag
from unclone.scripts.wording import short_source, size, source_text

if TYPE_CHECKING:
    from unclone.backends.profiling.results import Profile
    from unclone.backends.report import Report
    from unclone.scripts.comparison import Comparison

_MOST_OPERATORS = 15
_WIDE_ENOUGH_FOR_A_LABEL = 0.15


def render_page(title: str, report: Report, buffer: bytes, stock: Comparison) -> str:
    versions = [
        f"{package} {version}"
        for package, version in report.versions.items()
        if version[:1].isdigit()
    ]
    summary = [*stock.problems, tables.tally(report), *tables.donations(report)]
    sections = [
        tag("p", " · ".join([f"{report.backend} backend", *versions]), class_="muted"),
        table(tables.before_and_after(report.stats, stock), id="summary"),
        tag("p", " ".join(summary)),
        *(tag("p", tag("strong", needed.message)) for needed in report.requirements),
        *_tiling(report),
        *(_profile(stock.our_profile) if stock.our_profile else ()),
        *arena_maps.arenas(report.stats, buffer, stock),
        *_decisions(report),
    ]
    return _document(title, sections, _resource("page.js"))


def render_profile(title: str, profile: Profile) -> str:
    return _document(title, _profile(profile), "")


def _resource(name: str) -> str:
    return (resources.files("unclone.scripts.display") / name).read_text("utf-8")


def _document(title: str, sections: Iterable[Markup], script: str) -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"unclone: {title}"),
        tag("style", Markup(_resource("page.css"))),
    )
    body = tag("body", tag("h1", title), *sections, tag("script", Markup(script)))
    return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"


def _tiling(report: Report) -> Iterable[Markup]:
    if report.fits:
        yield tag("h2", "Tiling")
    for fit in report.fits:
        yield tag("p", tables.tiling_price(fit))
        if fit.stretches:
            yield table(tables.tiled_stretches(fit), class_="tiling")
    yield from (tag("p", line) for line in tables.beyond_the_budget(report))


def _profile(profile: Profile) -> Iterable[Markup]:
    yield tag("h2", "Profile")
    for method in profile.methods:
        yield tag("p", profiles.heading(method))
        yield _bar({kind: method.share(kind) for kind in KINDS})
        yield table(profiles.operator_rows(method, _MOST_OPERATORS), class_="times")
        if portable := profiles.portable_rows(method):
            yield table(portable, class_="reasons")
    if profile.memory:
        yield table(profiles.memory_rows(profile.memory), class_="memory")


def _bar(shares: dict[str, float]) -> Markup:
    parts = []
    for kind, share in shares.items():
        label = kind if share >= _WIDE_ENOUGH_FOR_A_LABEL else ""
        parts.append(
            tag("span", label, class_=kind.split()[-1], style=f"width: {share:.2%}", title=kind)
        )
    return tag("div", *parts, class_="bar")


def _decisions(report: Report) -> Iterable[Markup]:
    yield tag("h2", "Copies")
    counts = Counter(decision.action for decision in report.decisions)
    choices = [tag("option", f"all ({len(report.decisions):,})", value="")]
    choices += [
        tag("option", f"{action} ({n:,})", value=action) for action, n in sorted(counts.items())
    ]
    yield tag(
        "p",
        tag("select", *choices, id="action", aria_label="Action"),
        tag(
            "input",
            type="search",
            id="filter",
            placeholder="Filter by operator, reason or source",
            aria_label="Filter",
        ),
        tag("span", id="shown", class_="muted", aria_live="polite"),
        class_="controls",
    )
    groups = sorted(tables.group(report.decisions), key=lambda g: g.decision.action != "kept")
    heading = tag(
        "tr",
        *(tag("th", text) for text in ("Action", "Operator", "Count", "Bytes", "Reason", "Source")),
    )
    yield tag("table", tag("thead", heading), tag("tbody", *map(_row, groups)), id="copies")


def _row(entry: tables.Group) -> Markup:
    decision = entry.decision
    reasons = [tag("div", decision.reason)]
    for label, access in (("Write", decision.write), ("Read", decision.read)):
        if access:
            reasons.append(tag("div", f"{label}: {tables.access(access)}", class_="muted"))
    if decision.hint:
        reasons.append(tag("div", f"Try: {decision.hint}", class_="hint"))
    method = decision.method if decision.method != "forward" else None
    module = decision.module and decision.module + (" and others" if entry.count > 1 else "")
    return tag(
        "tr",
        tag("td", tag("span", decision.action, class_="action")),
        tag("td", decision.op),
        tag("td", f"{entry.count:,}"),
        tag("td", size(entry.bytes)),
        tag("td", *reasons),
        tag(
            "td",
            tag("code", source_text(decision.source)),
            tag("div", short_source(decision.source or ""), class_="muted"),
            tag("div", ": ".join(filter(None, (method, module))), class_="muted"),
        ),
        data_action=decision.action,
        data_count=entry.count,
    )
