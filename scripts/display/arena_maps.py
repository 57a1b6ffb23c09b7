"""The page's drawings of arenas over time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from unclone.backends.pte.lifetimes import Lifetimes, Occupant
from unclone.backends.pte.stats import MethodStats, Stats, arena_map
from unclone.scripts.comparison import Comparison
from unclone.scripts.display.markup import Markup, table, tag
from unclone.scripts.wording import plural, size

_MOST_AT_PEAK = 6
_KINDS = {"copy": "written by a copy", "computed": "computed", "state": "state", "input": "input"}


@dataclass
class _ArenaMap:
    """One method's arenas in one program."""

    name: str
    stats: MethodStats
    lifetimes: Lifetimes

    def kind(self, region: Occupant) -> str:
        if region.producer in ("state", "input"):
            return region.producer
        operator = self.stats.operators.get(region.producer)
        return "copy" if operator and operator.is_copy else "computed"


def arenas(ours: Stats, buffer: bytes, stock: Comparison) -> Iterable[Markup]:
    programs = [("unclone", ours, buffer)]
    if stock.stats and stock.buffer:
        programs.insert(0, ("stock", stock.stats, stock.buffer))
    methods: dict[str, list[_ArenaMap]] = defaultdict(list)
    for side, stats, content in programs:
        for method in stats.methods:
            methods[method.name].append(_ArenaMap(side, method, arena_map(content, method.name)))
    planned = [name for name in methods if any(p.lifetimes.occupants() for p in methods[name])]
    if not planned:
        return
    yield tag("h2", "Arena")
    yield tag(
        "p",
        *(tag("span", tag("i", class_=kind), label) for kind, label in _KINDS.items()),
        tag("span", tag("i", class_="peak"), "peak"),
        tag("label", tag("input", type="checkbox", id="same-scale", checked=""), "same scale"),
        class_="legend",
    )
    for name in planned:
        plans = methods[name]
        if len(planned) > 1:
            yield tag("h3", name)
        tallest = max(plan.stats.arena for plan in plans)
        yield tag("div", *(_map(plan, tallest) for plan in plans), class_="maps")


def _map(plan: _ArenaMap, tallest: int) -> Markup:
    """Offset against time, drawn in percent because browsers cut off coordinates in millions."""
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
            tag(
                "rect",
                tag("title", tip),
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
    shapes.append(tag("line", x1=middle, x2=middle, y1=0, y2=100, class_="peak"))
    drawing = tag(
        "svg", *shapes, viewBox="0 0 100 100", preserveAspectRatio="none", role="img",
        aria_label=f"The arena of {plan.name}: offset against time",
    )  # fmt: skip
    rows = [[r.producer, _type(r), size(r.size)] for r in live[:_MOST_AT_PEAK]]
    if rest := live[_MOST_AT_PEAK:]:
        rows.append([f"{len(rest):,} more", "", size(sum(region.size for region in rest))])
    extent = tag("div", drawing, class_="extent", style=f"--share: {arena / (tallest or 1):.2%}")
    axes = "↑ offset", f"{plural(plan.stats.instructions, 'instruction')} →"
    heading = [f"Live at the peak, instruction {when:,}", "", size(peak.nbytes)]
    return tag(
        "figure",
        tag("figcaption", tag("b", plan.name), f" {size(arena)}"),
        tag("div", extent, class_="plot"),
        tag("div", *(tag("span", label) for label in axes), class_="axis muted"),
        table([heading, *rows], class_="live"),
    )


def _type(region: Occupant) -> str:
    return f"{region.dtype}{list(region.shape)}"
