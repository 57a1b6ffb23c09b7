"""What any .pte costs: its instructions, the bytes that it copies, and its arenas over time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unclone.backends.delegate_blobs import count_delegate_inputs
from unclone.backends.pte import Instruction, Method, Tensor, read_program

# Besides every operator whose name ends in `_copy`.
_COPIES = frozenset(
    """clone _clone_dim_order copy copy_ et_copy_index cat stack repeat repeat_interleave roll flip
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d where masked_fill full full_like fill index index_select
    gather scatter scatter_add select_scatter slice_scatter masked_scatter index_put
    index_put_""".split()
)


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


@dataclass(frozen=True)
class Region:
    """Arena bytes that hold one value from instruction `first` to `last`, both included."""

    mem_id: int
    offset: int
    size: int
    first: int
    last: int
    producer: str  # an operator, a backend, "input", "state" or "scratch"
    shape: tuple[int, ...]
    dtype: str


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
    methods = [_method_stats(method) for method in read_program(buffer).methods.values()]
    mem_ids = {mem_id for method in methods for mem_id in method.arenas}
    return Stats(
        instructions=sum(method.instructions for method in methods),
        delegate_calls=sum(method.delegate_calls for method in methods),
        copies=sum(method.copies for method in methods),
        bytes_copied=sum(method.bytes_copied for method in methods),
        arena=sum(max(method.arenas.get(mem_id, 0) for method in methods) for mem_id in mem_ids),
        file_size=len(buffer),
        methods=methods,
    )


def list_instructions(buffer: bytes, method: str = "forward") -> list[InstructionInfo]:
    """A method's instructions in order, with the tensors that each reads and writes."""
    return _describe(_find_method(buffer, method))


def arena_map(buffer: bytes, method: str = "forward") -> list[Region]:
    """Every value in a method's arenas, for drawing offset against time.

    A tensor that no instruction writes is part of another value and has no region of its own.
    """
    return _Lifetimes(_find_method(buffer, method)).regions()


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
    return MethodStats(
        name=method.name,
        instructions=len(method.instructions),
        delegate_calls=sum(instruction.kind == "delegate" for instruction in method.instructions),
        copies=sum(stats.count for stats in copies),
        bytes_copied=sum(stats.bytes for stats in copies),
        arena=sum(method.arenas.values()),
        arenas=method.arenas,
        peak_live=_Lifetimes(method).peak(),
        operators=operators,
    )


def _short_name(instruction: Instruction) -> str:
    return instruction.op.rpartition("::")[2].partition(".")[0]


def _is_in_place(instruction: Instruction) -> bool:
    name = _short_name(instruction)
    return instruction.kind == "kernel" and (name.endswith("_") or name == "et_copy_index")


def _accesses(method: Method) -> Iterator[tuple[Instruction, list[int], list[int]]]:
    """Each instruction, with the tensors that it reads and those that it writes."""
    seen = set(method.inputs)
    for instruction in method.instructions:
        first_output = len(instruction.args) - (instruction.kind == "kernel")
        if instruction.kind == "delegate":
            first_output = count_delegate_inputs(method, instruction, seen)
        reads = [t for arg in instruction.args[:first_output] for t in method.tensors_in(arg)]
        writes = [t for arg in instruction.args[first_output:] for t in method.tensors_in(arg)]
        name = _short_name(instruction)
        if name == "et_view" or instruction.kind in ("move", "free"):
            reads, writes = reads[:1], []
        elif _is_in_place(instruction):
            reads, writes = reads[name in ("copy_", "et_copy_index") :], reads[:1]
        elif instruction.kind == "kernel":
            # The out arguments come last, just before their repeat as the returned value.
            reads = reads[: max(0, len(reads) - len(writes))]
        seen.update(instruction.args, writes)
        yield instruction, reads, writes


def _describe(method: Method) -> list[InstructionInfo]:
    described = []
    for index, (instruction, reads, writes) in enumerate(_accesses(method)):
        inputs, outputs = tuple(map(method.tensor, reads)), tuple(map(method.tensor, writes))
        name = _short_name(instruction)
        written = inputs[-1:] if name in ("index_put_", "et_copy_index") else outputs
        is_copy = instruction.kind == "kernel" and (name in _COPIES or name.endswith("_copy"))
        size = sum(tensor.nbytes for tensor in written)
        described.append(
            InstructionInfo(index, instruction.kind, instruction.op, inputs, outputs, size, is_copy)
        )
    return described


class _Lifetimes:
    """Follows each cell of the arenas from a write to its last read.

    A cell is the bytes between two neighbouring tensor boundaries.
    """

    def __init__(self, method: Method) -> None:
        self.end = max(len(method.instructions) - 1, 0)
        events = list(self._events(method))
        bounds = sorted(
            {(t.mem_id, t.offset + size) for _, _, t, _ in events for size in (0, t.nbytes)}
        )
        self.cell_at = {bound: cell for cell, bound in enumerate(bounds)}
        self.widths = np.diff([offset for _, offset in bounds] + [0])
        self.values: list[tuple[Tensor, str, int]] = []
        self.owner = np.full(len(bounds), -1)
        self.written = np.zeros(len(bounds), dtype=int)
        self.last_read = np.zeros(len(bounds), dtype=int)
        self.is_state = np.zeros(len(bounds), dtype=bool)
        self.value_ends = np.zeros(len(events), dtype=int)
        self.change = np.zeros(self.end + 2, dtype=int)
        self._find_state(events)
        for time, loop, tensor, producer in events:
            cells = self._cells(tensor)
            if producer is None:
                self._read(cells, time, loop)
            elif not self.is_state[cells].all():
                self._retire(cells, time)
                self.owner[cells] = len(self.values)
                self.written[cells] = self.last_read[cells] = time
                self.values.append((tensor, producer, time))
        self._retire(slice(None), self.end + 1)

    def _events(self, method: Method) -> Iterator[tuple[int, range, Tensor, str | None]]:
        """(time, outermost loop around it, planned tensor, its producer or None for a read)."""
        loops = [range(0)] * (self.end + 1)
        for time, instruction in enumerate(method.instructions):
            if instruction.kind == "jump" and instruction.target <= time:
                loop = range(instruction.target, time + 1)
                loops[loop.start : loop.stop] = [loop] * len(loop)
        # A view or a branch's result stands for whichever tensors it may point at.
        aliases: dict[int, set[int]] = {}

        def touch(
            time: int, indices: list[int], producer: str | None
        ) -> Iterator[tuple[int, range, Tensor, str | None]]:
            for index in indices:
                for tensor in map(method.tensor, sorted(aliases.get(index, {index}))):
                    if tensor.mem_id is not None and tensor.nbytes:
                        yield time, loops[time], tensor, producer

        yield from touch(0, [t for i in method.inputs for t in method.tensors_in(i)], "input")
        for time, (instruction, reads, writes) in enumerate(_accesses(method)):
            yield from touch(time, reads, None)
            name, args = _short_name(instruction), instruction.args
            if name in ("copy_", "et_copy_index") or not _is_in_place(instruction):
                yield from touch(time, writes, instruction.op)
            for mem_id, offset, size in instruction.scratch:
                scratch = Tensor("uint8", (size,), (0,), mem_id=mem_id, offset=offset)
                yield time, loops[time], scratch, "scratch"
            points = instruction.kind == "move" or name == "et_view" or name.endswith("_")
            if points and method.tensors_in(args[0]) and args[0] != args[-1]:
                aliases.setdefault(args[-1], set()).update(aliases.get(args[0], {args[0]}))
        yield from touch(self.end, [t for i in method.outputs for t in method.tensors_in(i)], None)

    def _cells(self, tensor: Tensor) -> slice:
        return slice(
            self.cell_at[tensor.mem_id, tensor.offset],
            self.cell_at[tensor.mem_id, tensor.offset + tensor.nbytes],
        )

    def _find_state(self, events: list[tuple[int, range, Tensor, str | None]]) -> None:
        """State is what has a first value or a name in the file, or is read before any write."""
        seen = np.zeros_like(self.is_state)
        found: list[Tensor] = []
        for _, _, tensor, producer in events:
            cells = self._cells(tensor)
            if tensor.has_data or tensor.name or (producer is None and not seen[cells].any()):
                found.append(tensor)
            seen[cells] = True
        for tensor in sorted(dict.fromkeys(found), key=lambda tensor: -tensor.nbytes):
            if not self.is_state[self._cells(tensor)].all():
                self.is_state[self._cells(tensor)] = True
                self.value_ends[len(self.values)] = self.end
                self.values.append((tensor, "state", 0))

    def _read(self, cells: slice, time: int, loop: range) -> None:
        # What comes from before a loop is needed again in its next turn.
        until = np.where(self.written[cells] < loop.start, loop.stop - 1, time) if loop else time
        self.last_read[cells] = np.maximum(self.last_read[cells], until)

    def _retire(self, cells: slice, overwritten: int) -> None:
        held = (self.owner[cells] >= 0) & ~self.is_state[cells]
        last_read, widths = self.last_read[cells][held], self.widths[cells][held]
        np.maximum.at(self.value_ends, self.owner[cells][held], last_read)
        # Bytes that an instruction both reads and overwrites count once, for the new value.
        np.add.at(self.change, self.written[cells][held], widths)
        np.subtract.at(self.change, np.minimum(last_read + 1, overwritten), widths)

    def peak(self) -> int:
        return int(self.change.cumsum().max() + self.widths[self.is_state].sum())

    def regions(self) -> list[Region]:
        return [
            Region(t.mem_id or 0, t.offset, t.nbytes, first, int(last), producer, t.shape, t.dtype)
            for (t, producer, first), last in zip(self.values, self.value_ends, strict=False)
        ]
