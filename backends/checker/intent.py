"""What a method is meant to compute, as plain data that outlives the graph it was read from."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from unclone.backends.checker.evaluator import Declared
from unclone.backends.checker.terms import Form

COND, LOOP, LITERAL = "cond", "loop", "literal"


@dataclass(frozen=True, slots=True)
class Variable:
    """Only an in-place operator assigns one a second time."""

    index: int


@dataclass(frozen=True, slots=True)
class Statement:
    """One call. `args` are variables, literals and tuples of them, in the schema's order.

    COND takes (predicate, operands) and has two bodies. LOOP, a scan or a map, takes
    (first carries, sequences, other operands) and has one. LITERAL takes a constant's bytes.
    """

    op: str
    args: tuple[Any, ...]
    results: tuple[Variable, ...]
    declared: tuple[Declared, ...]
    mutates: tuple[int, ...] = ()  # positions of the arguments that it writes besides `results`
    bodies: tuple[Routine, ...] = ()


@dataclass(frozen=True, slots=True)
class Routine:
    inputs: tuple[Variable, ...]
    declared: tuple[Declared, ...]
    steps: tuple[Statement, ...]
    outputs: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Placeholder:
    name: str  # an input's name, or the full name of a buffer or parameter
    kind: Literal["input", "buffer", "constant"]
    donated: bool


@dataclass(frozen=True, slots=True)
class Intent:
    """Made by `capture_intent` and consumed by `check`."""

    body: Routine  # its outputs are the file's outputs
    placeholders: tuple[Placeholder, ...]
    write_backs: tuple[tuple[Variable, Variable], ...]  # (placeholder, new value)
    returned_inputs: dict[int, Variable]  # output position -> the mutated input that it stands for
    mutating_ops: dict[str, tuple[int, ...]]
    scratch_arguments: dict[str, tuple[int, ...]]  # memory that a kernel may use during the call
    random_ops: frozenset[str]
    delegate_inputs: dict[str, int]  # how many of a delegate's arguments are inputs
    zero_state: frozenset[str] | None = None  # None: the file may leave first values to the app


def delegate_name(backend: str, blob: bytes | memoryview) -> str:
    return f"{backend}:{hashlib.sha256(blob).hexdigest()}"


def require_form(declared: Declared) -> Form:
    if not isinstance(declared, Form):
        raise ValueError("a loop can carry only tensors")
    return declared
