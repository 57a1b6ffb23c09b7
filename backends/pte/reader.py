"""Read a finished .pte into plain dataclasses, without copying its weights.

The field numbers are positions in `program.fbs`, which only ever grows at the end of a table.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from unclone.backends.pte.flatbuffer import Table, cut

# The schema's scalar type number -> (torch's name, bytes per element).
SCALAR_TYPES = {
    0: ("uint8", 1), 1: ("int8", 1), 2: ("int16", 2), 3: ("int32", 4), 4: ("int64", 8),
    5: ("float16", 2), 6: ("float32", 4), 7: ("float64", 8), 8: ("complex32", 4),
    9: ("complex64", 8), 10: ("complex128", 16), 11: ("bool", 1), 12: ("qint8", 1),
    13: ("quint8", 1), 14: ("qint32", 4), 15: ("bfloat16", 2), 16: ("quint4x2", 1),
    17: ("quint2x4", 1), 22: ("bits16", 2), 23: ("float8_e5m2", 1), 24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1), 26: ("float8_e4m3fnuz", 1), 27: ("uint16", 2),
    28: ("uint32", 4), 29: ("uint64", 8),
}  # fmt: skip
_ITEM_SIZES = dict(SCALAR_TYPES.values())


class InvalidProgram(ValueError):
    """The bytes are not a complete ExecuTorch program."""


@contextmanager
def refusing_damage(what: str) -> Iterator[None]:
    """For code that takes apart a file's bytes, where any count, index or name may be wrong."""
    try:
        yield
    except InvalidProgram:
        raise
    except (struct.error, LookupError, ValueError, ArithmeticError, StopIteration) as error:
        raise InvalidProgram(f"{what} is truncated or damaged") from error


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]  # upper bounds when `dynamic`
    dim_order: tuple[int, ...]
    dynamic: bool = False
    mem_id: int | None = None  # None: not in an arena
    offset: int = 0
    data_index: int = 0  # above 0: the file holds a constant's data, or a state's first value
    name: str | None = None
    external: bool = False  # the data is in a separate file, under `name`

    @property
    def itemsize(self) -> int:
        return _ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES[self.dtype]

    @property
    def has_data(self) -> bool:
        return self.data_index > 0 or self.external


@dataclass(frozen=True, slots=True)
class ValueList:
    """A list of ints or tensors, held as indices of other values. -1 stands for None."""

    items: tuple[int, ...]


# A plain tuple is a list of floats or bools.
Value = Tensor | ValueList | int | float | bool | str | tuple | None


@dataclass(frozen=True, slots=True)
class Instruction:
    """`args` index `Method.values`.

    kernel    the schema's arguments, then what it returns; `op` is like "aten::add.out"
    delegate  inputs, then outputs; `op` is the backend and `target` indexes `Method.delegates`
    move      source, destination
    jump      the condition; goes to instruction `target` when that is false
    free      the tensor
    """

    kind: Literal["kernel", "delegate", "move", "jump", "free"]
    op: str
    args: tuple[int, ...]
    target: int = 0
    scratch: tuple[tuple[int, int, int], ...] = ()  # a delegate's (mem_id, offset, size)


@dataclass(frozen=True, slots=True)
class Delegate:
    backend: str
    blob: memoryview


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    values: tuple[Value, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    arenas: dict[int, int]  # mem_id -> bytes
    delegates: tuple[Delegate, ...]

    def tensors_in(self, index: int) -> tuple[int, ...]:
        """The value itself if it is a tensor, or the tensors that it lists."""
        value = self.values[index]
        items = value.items if isinstance(value, ValueList) else (index,)
        return tuple(i for i in items if i >= 0 and isinstance(self.values[i], Tensor))

    def tensor(self, index: int) -> Tensor:
        value = self.values[index]
        if not isinstance(value, Tensor):
            raise InvalidProgram(f"value {index} of method {self.name!r} should be a tensor")
        return value


@dataclass(frozen=True, slots=True)
class Program:
    methods: dict[str, Method]
    constants: tuple[memoryview, ...]  # by `Tensor.data_index`; each may run on past its tensor
    first_values: tuple[memoryview, ...]  # the same, for tensors in an arena
    delegate_weights: dict[str, memoryview]  # by the name under which a delegate asks for each


def read_program(buffer: bytes) -> Program:
    """Parse a .pte. Raises `InvalidProgram` for empty, truncated or foreign bytes."""
    data = memoryview(buffer)
    if not data:
        raise InvalidProgram("the file is empty")
    if data[4:8] != b"ET12":
        raise InvalidProgram("not an ExecuTorch program: the ET12 identifier is missing")
    with refusing_damage("the program"):
        return _read_program(data)


def _segments(data: memoryview) -> list[memoryview]:
    base = 0
    if data[8:12] == b"eh00":
        program_size, base = struct.unpack_from("<QQ", data, 16)
        cut(data, 0, program_size)
    return [cut(data, base + s.scalar(0, "Q"), s.scalar(1, "Q")) for s in Table(data, 0).tables(4)]


def _read_program(data: memoryview) -> Program:
    root, segments = Table(data, 0), _segments(data)
    constants = [inline.blob(0) for inline in root.tables(2)]
    if root.has(5) and len(offsets := root.table(5).scalars(1, "Q")) > 1:
        segment = segments[root.table(5).scalar(0, "I")]
        constants = [segment[offset:] for offset in offsets]
    blobs = ([inline.blob(0) for inline in root.tables(3)], segments)
    methods = [_read_method(plan, blobs) for plan in root.tables(1)]
    first_values = tuple(
        segments[mutable.scalar(0, "I")][offset:]
        for mutable in root.tables(6)[:1]
        for offset in mutable.scalars(1, "Q")
    )
    by_name = {method.name: method for method in methods}
    weights = {entry.string(0): segments[entry.scalar(1, "I")] for entry in root.tables(7)}
    return Program(by_name, tuple(constants), first_values, weights)


def _read_method(plan: Table, blobs: tuple[list[memoryview], list[memoryview]]) -> Method:
    delegates = tuple(
        Delegate(entry.string(0), blobs[where.scalar(0, "b")][where.scalar(1, "I")])
        for entry in plan.tables(7)
        for where in [entry.table(1)]
    )
    method = Method(
        name=plan.string(0),
        values=read_values(plan),
        inputs=plan.scalars(3, "i"),
        outputs=plan.scalars(4, "i"),
        instructions=read_instructions(plan),
        arenas={mem_id: size for mem_id, size in enumerate(plan.scalars(8, "q")) if mem_id},
        delegates=delegates,
    )
    _require_valid_indices(method)
    return method


def read_values(plan: Table) -> tuple[Value, ...]:
    return tuple(map(_read_value, plan.tables(2)))


def read_instructions(plan: Table) -> tuple[Instruction, ...]:
    operators = [f"{op.string(0)}.{op.string(1)}".rstrip(".") for op in plan.tables(6)]
    backends = [entry.string(0) for entry in plan.tables(7)]
    instructions: list[Instruction] = []
    for chain in plan.tables(5):
        first = len(instructions)
        instructions += [_read_instruction(i, operators, backends, first) for i in chain.tables(2)]
    return tuple(instructions)


def _require_valid_indices(method: Method) -> None:
    used = [*method.inputs, *method.outputs]
    for value in method.values:
        if isinstance(value, ValueList):
            items = [item for item in value.items if item != -1]
            if any(isinstance(method.values[item], ValueList) for item in items):
                raise IndexError("a list of lists")
            used += items
    for instruction in method.instructions:
        used += instruction.args
        if instruction.kind == "jump" and not 0 <= instruction.target <= len(method.instructions):
            raise IndexError(instruction.target)
        if instruction.kind == "kernel" and not instruction.args:
            raise IndexError(instruction.op)
    if used and not 0 <= min(used) <= max(used) < len(method.values):
        raise IndexError("value")


def _read_value(entry: Table) -> Value:
    kind = entry.scalar(0, "B")
    if kind <= 1:
        return None
    value = entry.table(1)
    match kind:
        case 2:
            return value.scalar(0, "q")
        case 3:
            return bool(value.scalar(0, "B"))
        case 4:
            return float(value.scalar(0, "d"))
        case 5:
            return _read_tensor(value)
        case 6:
            return value.string(0)
        case 7 | 10 | 11:
            return ValueList(value.scalars(0, "q" if kind == 7 else "i"))
        case 8 | 9:
            return value.scalars(0, "d" if kind == 8 else "?")
    raise KeyError(kind)


def _read_place(allocation: Table) -> tuple[int, int]:
    return allocation.scalar(0, "I"), allocation.scalar(1, "I") | allocation.scalar(2, "I") << 32


def _read_tensor(tensor: Table) -> Tensor:
    mem_id, offset = _read_place(tensor.table(6)) if tensor.has(6) else (None, 0)
    extra = tensor.table(9) if tensor.has(9) else None
    shape, dim_order = tensor.scalars(2, "i"), tensor.scalars(3, "B")
    if sorted(dim_order) != list(range(len(shape))) or min(shape, default=0) < 0:
        raise IndexError(dim_order)
    return Tensor(
        dtype=SCALAR_TYPES[tensor.scalar(0, "b")][0],
        shape=shape,
        dim_order=dim_order,
        dynamic=tensor.scalar(8, "b") != 0,
        mem_id=mem_id,
        offset=offset,
        data_index=tensor.scalar(5, "I"),
        name=(extra.string(1) or None) if extra else None,
        external=extra is not None and extra.scalar(2, "b") == 1,
    )


def _read_instruction(
    entry: Table, operators: list[str], backends: list[str], chain_start: int
) -> Instruction:
    call = entry.table(1)
    first = call.scalar(0, "I")
    match entry.scalar(0, "B"):
        case 1:
            return Instruction("kernel", operators[first], call.scalars(1, "i"))
        case 2:
            scratch = tuple((*_read_place(s.table(0)), s.scalar(1, "Q")) for s in call.tables(2))
            return Instruction("delegate", backends[first], call.scalars(1, "i"), first, scratch)
        case 3:
            return Instruction("move", "move", (first, call.scalar(1, "i")))
        case 4:
            return Instruction("jump", "jump_false", (first,), chain_start + call.scalar(1, "i"))
        case 5:
            return Instruction("free", "free", (first,))
    raise KeyError("instruction")
