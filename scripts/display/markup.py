"""HTML elements. Every string passes through `tag` as text."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape


class Markup(str):
    """HTML that is already escaped."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    if name in ("meta", "input"):
        return Markup(f"<{name}{written}>")
    inside = "".join(c if isinstance(c, Markup) else escape(c) for c in children)
    return Markup(f"<{name}{written}>{inside}</{name}>")


def table(rows: Sequence[Sequence[str]], **attributes: object) -> Markup:
    heading = tag("thead", tag("tr", *(tag("th", cell) for cell in rows[0])))
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1:])
    return tag("table", heading, tag("tbody", *lines), **attributes)
