"""The one record of decisions. Tables, the JSON report and the page only show it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """What happened to one copy or buffer, and why."""

    op: str
    # removed, kept, reused, placed, folded, rewritten or inserted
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
    """Collects decisions from any number of passes."""

    def __init__(self) -> None:
        self._settled: list[Decision] = []
        # A later pass may still remove a kept copy, so refusals can be withdrawn.
        self._kept: dict[tuple[str | None, str], list[Decision]] = {}

    def add(self, decision: Decision) -> None:
        if decision.action == "kept":
            self._kept.setdefault((decision.node, decision.op), []).append(decision)
        else:
            self._settled.append(decision)

    def withdraw(self, node: str | None, op: str) -> Decision | None:
        """Forget why an operator was kept, and return the latest reason."""
        earlier = self._kept.pop((node, op), None)
        return earlier[-1] if earlier else None

    def withdraw_all(self) -> dict[tuple[str | None, str], Decision]:
        kept, self._kept = self._kept, {}
        return {key: decisions[-1] for key, decisions in kept.items()}

    def __iter__(self) -> Iterator[Decision]:
        yield from self._settled
        for decisions in self._kept.values():
            yield from decisions
