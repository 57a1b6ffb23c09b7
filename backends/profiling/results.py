"""A profile, as plain data with a versioned JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

FORMAT_VERSION = 1
ARITHMETIC, MOVEMENT, OVERHEAD = KINDS = ("arithmetic", "data movement", "overhead")


@dataclass(frozen=True)
class OperatorTime:
    """An operator's time in one call of its method. Those with equal labels are added up."""

    op: str
    # "portable", or a delegate's backend
    runs_on: str
    kind: str
    calls: int
    seconds: float
    source: str | None = None
    why_portable: str | None = None


@dataclass(frozen=True)
class MethodProfile:
    name: str
    # The time of one call without the profiler, which adds a little to each operator.
    seconds: float
    operators: list[OperatorTime]

    def share(self, kind: str) -> float:
        total = sum(operator.seconds for operator in self.operators)
        return sum(o.seconds for o in self.operators if o.kind == kind) / (total or 1)


@dataclass(frozen=True)
class Memory:
    """How far loading and calling raise a process's resident bytes. The parts add up to `peak`."""

    peak: int
    # The weights as loaded, with the program's own structures.
    weights: int
    arena: int
    # What the calls allocate, nearly all of it the delegates' workspace.
    delegates: int
    # Weights that are held twice while they are packed, and the runtime's code.
    other: int


@dataclass(frozen=True)
class Profile:
    methods: list[MethodProfile]
    # None where the system does not tell.
    memory: Memory | None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"
