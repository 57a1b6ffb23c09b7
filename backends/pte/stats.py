"""What any .pte costs: its instructions, the bytes that it copies, and its arenas over time."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

from unclone.backends.pte import calls, xnnpack_operators
from unclone.backends.pte.lifetimes import Lifetimes
from unclone.backends.pte.method_memory import method_memory
from unclone.backends.pte.reader import Method, Tensor, read_program
from unclone.fx_passes.core import facts


@dataclass(frozen=True)
class OperatorStats:
    count: int
    bytes: int  # written in one call
    is_copy: bool


@dataclass(frozen=True)
class MethodStats:
    name: str
    instructions: int
    delegate_calls: int
    copies: int
    bytes_copied: int
    arena: int
    arenas: dict[int, int]  # by mem_id
    peak_live: int  # the most distinct arena bytes live at once
    operators: dict[str, OperatorStats]  # a delegate goes by its backend's name
    # Inside XNNPACK delegates, and no part of `copies` and `bytes_copied`.
    delegate_copies: int = 0
    delegate_bytes_copied: int = 0
    method_memory: int = 0  # what loading takes from the method allocator


@dataclass(frozen=True)
class Stats:
    """Sums over the methods, except `arena`: methods share arenas, so each counts at its largest.

    Dynamic shapes count at their upper bounds, and both branches and a loop's body count once.
    """

    instructions: int
    delegate_calls: int
    copies: int
    bytes_copied: int
    arena: int
    file_size: int
    methods: list[MethodStats]
    delegate_copies: int = 0
    delegate_bytes_copied: int = 0
    method_memory: int = 0


@dataclass(frozen=True)
class InstructionInfo:
    index: int
    kind: str  # "kernel", "delegate", "move", "jump" or "free"
    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    bytes: int  # written
    is_copy: bool


def inspect_pte(buffer: bytes) -> Stats:
    """Measure a .pte from any producer. Raises `InvalidProgram` if it is not one."""
    described = read_program(buffer).methods.values()
    methods = list(map(_method_stats, described))
    return Stats(
        instructions=sum(method.instructions for method in methods),
        delegate_calls=sum(method.delegate_calls for method in methods),
        copies=sum(method.copies for method in methods),
        bytes_copied=sum(method.bytes_copied for method in methods),
        arena=arena_of(described),
        file_size=len(buffer),
        methods=methods,
        delegate_copies=sum(method.delegate_copies for method in methods),
        delegate_bytes_copied=sum(method.delegate_bytes_copied for method in methods),
        method_memory=sum(method.method_memory for method in methods),
    )


def arena_of(methods: Collection[Method]) -> int:
    mem_ids = {mem_id for method in methods for mem_id in method.arenas}
    return sum(max(method.arenas.get(mem_id, 0) for method in methods) for mem_id in mem_ids)


def list_instructions(buffer: bytes, method: str = "forward") -> list[InstructionInfo]:
    """A method's instructions in order, with the tensors that each reads and writes."""
    return _describe(_find_method(buffer, method))


def arena_map(buffer: bytes, method: str = "forward") -> Lifetimes:
    """A method's arenas over time."""
    return Lifetimes(_find_method(buffer, method))


def _find_method(buffer: bytes, name: str) -> Method:
    methods = read_program(buffer).methods
    if name not in methods:
        raise ValueError(f"no method {name!r}; the program has {', '.join(methods) or 'none'}")
    return methods[name]


def _method_stats(method: Method) -> MethodStats:
    operators: dict[str, OperatorStats] = {}
    for info in _describe(method):
        so_far = operators.get(info.op, OperatorStats(0, 0, info.is_copy))
        operators[info.op] = OperatorStats(
            so_far.count + 1, so_far.bytes + info.bytes, info.is_copy
        )
    copies = [stats for stats in operators.values() if stats.is_copy]
    inside = [
        size
        for call in method.instructions
        if call.op == xnnpack_operators.BACKEND
        for size in _copies_inside(bytes(method.delegates[call.target].blob))
    ]
    return MethodStats(
        name=method.name,
        instructions=len(method.instructions),
        delegate_calls=sum(instruction.kind == "delegate" for instruction in method.instructions),
        copies=sum(stats.count for stats in copies),
        bytes_copied=sum(stats.bytes for stats in copies),
        arena=sum(method.arenas.values()),
        arenas=method.arenas,
        peak_live=Lifetimes(method).peak().nbytes,
        operators=operators,
        delegate_copies=len(inside),
        delegate_bytes_copied=sum(inside),
        method_memory=method_memory(method),
    )


@functools.lru_cache(maxsize=16)
def _copies_inside(blob: bytes) -> list[int]:
    return [operator.result.nbytes for operator in xnnpack_operators.XnnGraph(blob).copies()]


def _describe(method: Method) -> list[InstructionInfo]:
    described = []
    for call in calls.decode(method):
        inputs = tuple(map(method.tensor, calls.tensors_read(method, call)))
        outputs = tuple(map(method.tensor, calls.tensors_written(method, call)))
        kind = facts.kind_of(*call.op.partition(".")[::2])
        written = inputs[-1:] if kind in ("index_put_", "et_copy_index") else outputs
        size = sum(tensor.nbytes for tensor in written)
        is_copy = call.instruction.kind == "kernel" and facts.is_copy(kind)
        described.append(
            InstructionInfo(
                call.position, call.instruction.kind, call.op, inputs, outputs, size, is_copy
            )
        )
    return described
