"""The one record of decisions. Tables, the JSON report and the page only show it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """What happened to one copy, buffer or operator, and why."""

    op: str
    # removed, kept, reused, placed, folded, rewritten, guarded, checked or declined
    action: str
    reason: str
    bytes: int
    # The user's `path:line`, module path and node of the exported program.
    source: str | None = None
    module: str | None = None
    node: str | None = None
    method: str | None = None
    # The node that stands for a removed one.
    replaced_by: str | None = None
    # For a copy kept because of a conflict: the two accesses, as "op at path:line".
    write: str | None = None
    read: str | None = None
    # What the user could change to lose a kept copy.
    hint: str | None = None


class Record:
    """Collects decisions from any number of passes. Iterate over it to read them."""

    def __init__(self) -> None:
        self._settled: list[Decision] = []
        # By graph node, since a later rewrite may still remove a copy that was kept.
        self._kept: dict[str, Decision] = {}

    def add(self, decision: Decision) -> None:
        self._settled.append(decision)

    def settle(self, key: str, decision: Decision) -> None:
        self.forget(key)
        self.add(decision)

    def refuse(self, key: str, decision: Decision) -> None:
        self._kept[key] = decision

    def forget(self, key: str) -> None:
        self._kept.pop(key, None)

    def take_refusals(self) -> list[Decision]:
        """Hand the kept copies to a later stage, which knows which of them are left."""
        kept, self._kept = self._kept, {}
        return list(kept.values())

    def __iter__(self) -> Iterator[Decision]:
        yield from self._settled
        yield from self._kept.values()
