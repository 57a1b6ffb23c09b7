"""What any .pte costs: its instructions and kernels, the bytes that it copies, and its arenas."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

from unclone.backends.pte import calls, xnnpack_operators
from unclone.backends.pte.first_call import start_of_every_call
from unclone.backends.pte.lifetimes import Lifetimes
from unclone.backends.pte.method_memory import method_memory
from unclone.backends.pte.reader import Method, Tensor, read_program, refusing_damage
from unclone.fx_passes.core import facts

_SUMMED = """instructions delegate_calls copies bytes_copied delegate_copies delegate_bytes_copied
    method_memory"""
# The kernel library that has an operator, by the operator's name or else by its namespace.
# Any other namespace, such as `cortex_m`, is the name of its own library.
_LIBRARIES = {
    **dict.fromkeys(("aten", "dim_order_ops", "et_copy"), "portable"),
    # 1.6 has a portable `_fft_r2c` too, but a file does not say which runtime will load it.
    **dict.fromkeys(("aten::linear.out", "aten::_fft_c2r.out", "aten::_fft_r2c.out"), "optimized"),
    "quantized_decomposed": "quantized",
}
_IN_THE_RUNTIME = ("executorch_prim::", "aten::sym_size", "aten::sym_numel", "aten::_local_scalar")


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
    # Copies inside XNNPACK delegates. `copies` and `bytes_copied` do not include them.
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
    # What an app must link: the delegates' backends, and the operators of each kernel library.
    backends: list[str] = field(default_factory=list)
    kernels: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class InstructionInfo:
    index: int
    kind: str  # "kernel", "delegate", "move", "jump" or "free"
    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    bytes: int  # written
    is_copy: bool


@refusing_damage("the program")
def inspect_pte(buffer: bytes) -> Stats:
    """Measure a .pte from any producer. Raises `InvalidProgram` if it is not one."""
    described = read_program(buffer).methods.values()
    methods = list(map(_method_stats, described))
    return Stats(
        **{name: sum(getattr(method, name) for method in methods) for name in _SUMMED.split()},
        arena=arena_of(described),
        file_size=len(buffer),
        methods=methods,
        backends=sorted({one.backend for method in described for one in method.delegates}),
        kernels=_kernels(described),
    )


def _kernels(methods: Collection[Method]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for op in sorted({i.op for m in methods for i in m.instructions if i.kind == "kernel"}):
        if not op.startswith(_IN_THE_RUNTIME):
            namespace = op.partition("::")[0]
            library = _LIBRARIES.get(op) or _LIBRARIES.get(namespace, namespace)
            found.setdefault(library, []).append(op)
    return found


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
    described = _describe(method)
    for info in described:
        so_far = operators.get(info.op, OperatorStats(0, 0, info.is_copy))
        operators[info.op] = OperatorStats(
            so_far.count + 1, so_far.bytes + info.bytes, so_far.is_copy or info.is_copy
        )
    copies = [info for info in described if info.is_copy]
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
        copies=len(copies),
        bytes_copied=sum(info.bytes for info in copies),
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
    described, start = [], start_of_every_call(method)
    for call in calls.decode(method):
        inputs = tuple(map(method.tensor, calls.tensors_read(method, call)))
        outputs = tuple(map(method.tensor, calls.tensors_written(method, call)))
        kind = facts.kind_of(*call.op.partition(".")[::2])
        # An update in place writes only the new values, its last input, and not the whole result.
        written = inputs[-1:] if kind in ("index_put_", "et_copy_index") else outputs
        size = sum(tensor.nbytes for tensor in written)
        is_copy = call.instruction.kind == "kernel" and facts.is_copy(kind)
        if call.position < start:
            # Clearing the state once is part of loading, and no cost of a call.
            size, is_copy = 0, False
        described.append(
            InstructionInfo(
                call.position, call.instruction.kind, call.op, inputs, outputs, size, is_copy
            )
        )
    return described
