"""What the checker reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault. docs/internals/checker.md lists the kinds."""

    method: str
    instruction: int | None
    kind: str
    message: str

    def __str__(self) -> str:
        where = "" if self.instruction is None else f", instruction {self.instruction}"
        return f"{self.method}{where}: {self.kind}: {self.message}"
