"""What the operator suite's command and its worker tell each other. It outlives a crash."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

OURS, STOCK = "unclone", "stock"
PASSED = "passed"


@dataclass(frozen=True)
class Selection:
    keywords: str
    every: int
    all_stock: bool
    seconds: float | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""


Case = dict[str, Outcome]


def next_side(case: Case, all_stock: bool) -> str | None:
    """Who still has to lower this case."""
    if OURS not in case:
        return OURS
    if STOCK not in case and (all_stock or case[OURS].status != PASSED):
        return STOCK
    return None


@dataclass
class Running:
    test: str
    # Without a case, it is the test's own code that runs.
    case: int | None = None
    side: str = OURS


@dataclass
class Journal:
    backend: str
    selected: list[str] = field(default_factory=list)
    cases: dict[str, list[Case]] = field(default_factory=dict)
    # How each test's own code ended. A case that fails does not end it.
    ended: dict[str, Outcome] = field(default_factory=dict)
    running: Running | None = None

    @classmethod
    def read(cls, path: Path) -> Journal:
        saved = json.loads(path.read_text())
        return cls(
            saved["backend"],
            saved["selected"],
            {test: [_outcomes(case) for case in cases] for test, cases in saved["cases"].items()},
            _outcomes(saved["ended"]),
            Running(**saved["running"]) if saved["running"] else None,
        )

    def write(self, path: Path) -> None:
        # In two steps, so that a kill never leaves half a file.
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(json.dumps(self, default=vars))
        draft.replace(path)

    def finish(self, outcome: Outcome) -> None:
        """Note how the running case or test ended."""
        assert self.running
        if self.running.case is None:
            self.ended[self.running.test] = outcome
        else:
            self.cases[self.running.test][self.running.case][self.running.side] = outcome
        self.running = None

    def is_done(self, test: str, all_stock: bool) -> bool:
        cases = self.cases.get(test, [])
        return test in self.ended and not any(next_side(case, all_stock) for case in cases)

    def forget_failures(self) -> None:
        for cases in self.cases.values():
            for case in cases:
                if OURS in case and case[OURS].status != PASSED:
                    case.clear()


def _outcomes(saved: dict[str, dict[str, str]]) -> dict[str, Outcome]:
    return {key: Outcome(**outcome) for key, outcome in saved.items()}
