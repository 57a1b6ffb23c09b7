"""The self-contained page that --html writes."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from importlib import resources

from unclone.backends.profiling.results import KINDS, Profile
from unclone.backends.report import Report
from unclone.fx_passes.core.record import Decision
from unclone.scripts.comparison import Comparison
from unclone.scripts.display import arena_maps, decisions, losses, profiles, tables
from unclone.scripts.display.markup import Markup, table, tag
from unclone.scripts.wording import package_of, short_source, size, source_text

_MOST_OPERATORS = _MOST_LAYERS = 15
_WIDE_ENOUGH_FOR_A_LABEL = 0.15


def render_page(title: str, report: Report, buffer: bytes, stock: Comparison) -> bytes:
    versions = [
        f"{package} {version}"
        for package, version in report.versions.items()
        if version[:1].isdigit()
    ]
    summary = [*stock.problems, decisions.summary(report), *tables.donations(report)]
    sections = [
        tag("p", " · ".join([f"{report.backend} backend", *versions]), class_="muted"),
        table(tables.before_and_after(report.stats, stock), id="summary"),
        tag("p", " ".join(summary)),
        tag("pre", "\n".join(tables.to_link(report.stats))),
        *(tag("p", tag("strong", needed.message)) for needed in report.requirements),
        *_loss(report),
        *_tiling(report),
        *(_profile(stock.our_profile) if stock.our_profile else ()),
        *arena_maps.arenas(report.stats, buffer, stock),
        *_decisions(report),
    ]
    return _document(title, sections, _resource("page.js"))


def render_profile(title: str, profile: Profile) -> bytes:
    return _document(title, _profile(profile), "")


def _resource(name: str) -> str:
    return (resources.files("unclone.scripts.display") / name).read_text("utf-8")


def _document(title: str, sections: Iterable[Markup], script: str) -> bytes:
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
    html = "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"
    return html.encode(errors="backslashreplace")


def _loss(report: Report) -> Iterable[Markup]:
    if report.loss:
        yield tag("h2", "What quantization lost")
        yield tag("pre", "\n".join(losses.summary(report.loss)))
        if rows := losses.layer_rows(report.loss, _MOST_LAYERS):
            yield table(rows, class_="losses")


def _tiling(report: Report) -> Iterable[Markup]:
    if report.fits:
        yield tag("h2", "Tiling")
    for part in tables.tiling(report):
        yield tag("p", part) if isinstance(part, str) else table(part, class_="tiling")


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
    yield tag("h2", "Copies and rewrites")
    outcomes = sorted(set(map(decisions.outcome, report.decisions)))
    choices = [tag("option", "everything", value=""), *(tag("option", one) for one in outcomes)]
    hint = "Filter by operator, reason or source"
    yield tag(
        "p",
        tag("select", *choices, id="outcome", aria_label="Outcome"),
        tag("input", type="search", id="filter", placeholder=hint, aria_label="Filter"),
        tag("label", tag("input", type="checkbox", id="packages"), "include installed packages"),
        tag("span", id="shown", class_="muted", aria_live="polite"),
        class_="controls",
    )
    heading = (tag("th", text) for text in ("", "Operator", "Count", "Bytes", "Why", "Source"))
    body = tag("tbody", *map(_row, decisions.groups(report.decisions)))
    yield tag("table", tag("thead", tag("tr", *heading)), body, id="copies")
    if rows := decisions.package_rows(report):
        yield table(rows, class_="packages")


def _row(same: list[Decision]) -> Markup:
    decision, outcome = same[0], decisions.outcome(same[0])
    details = (tag("div", f"{k}: {text}", class_=k) for k, text in decisions.details(decision))
    method = decision.method if decision.method != "forward" else None
    module = decision.module and decision.module + (" and others" if same[1:] else "")
    places = short_source(decision.source or ""), ": ".join(filter(None, (method, module)))
    where = (tag("div", place, class_="muted") for place in places)
    return tag(
        "tr",
        tag("td", tag("span", outcome, class_="outcome")),
        tag("td", decision.op),
        tag("td", f"{len(same):,}"),
        tag("td", size(decisions.total(same))),
        tag("td", tag("div", decision.reason), *details),
        tag("td", tag("code", source_text(decision.source)), *where),
        data_outcome=outcome,
        data_package=package_of(decision.source),
        data_count=len(same),
    )
