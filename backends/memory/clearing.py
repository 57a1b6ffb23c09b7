"""Has planned methods clear their state themselves, since an arena may start as garbage.

Loading a method sets its flag, one stored byte in the arena. Each call starts with:

    if all flags:
        state = 0
        own flag = False

So a later call only takes one jump. Methods that share state have a flag each, side by side, and
the first of them to run clears for all. Each resets its flag at every call, since `Module` may load
one after another has run. The flags are then never all set, and its arena starts cleared anyway.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from executorch.exir.banked_memory_planning import TargetMemoryMap
from executorch.exir.tensor import ALIGNMENT, TensorSpec
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, GraphModule, Node

from unclone.backends.memory import late_graphs, outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.backends.memory.packing.geometry import align_up
from unclone.fx_passes.core import compat, programs, shapes
from unclone.fx_passes.core.errors import UncloneError

_WHEN = "unclone_cleared"
# A size in the file has 32 bits.
_LONGEST_RUN = 2**30
# About what one more tensor adds to the file.
_TENSOR_BYTES = 64


class Moment(enum.Enum):
    AT_FIRST_CALL = enum.auto()
    AT_LOAD = enum.auto()


class Planned(NamedTuple):
    """A method whose tensors all have their final addresses."""

    # ExecuTorch moves it to another module after planning.
    graph: Graph
    signature: ExportGraphSignature

    @property
    def module(self) -> GraphModule:
        assert self.graph.owning_module is not None
        return self.graph.owning_module

    @property
    def buffers(self) -> dict[str, Node]:
        """Those in an arena, by name."""
        names = self.signature.inputs_to_buffers
        placeholders = self.graph.find_nodes(op="placeholder")
        named = {names[node.target]: node for node in placeholders if node.target in names}
        return {name: node for name, node in named.items() if _spec(node).mem_id is not None}


class _ArenaRange(NamedTuple):
    mem_id: int
    start: int
    stop: int


def mark(state: Node, when: Moment) -> None:
    if shapes.nbytes(state):
        state.meta[_WHEN] = when


def room_for_flag(module: GraphModule) -> int:
    """What clearing may add to the arena of a method that shares no state."""
    marks = (node.meta.get(_WHEN) for node in module.graph.find_nodes(op="placeholder"))
    return ALIGNMENT * (Moment.AT_FIRST_CALL in marks)


def clear_marked_state(methods: Sequence[Planned], planner: object) -> None:
    """For all methods that one planner has placed. It need not be ours."""
    are_sharing = getattr(planner, "share_mutable_buffers", False)
    memory_map = getattr(planner, "memory_map", None)
    for family in [methods] if are_sharing else [[method] for method in methods]:
        buffers = [method.buffers for method in family]
        marks = {
            n: node.meta[_WHEN] for own in buffers for n, node in own.items() if _WHEN in node.meta
        }
        # State is cleared together if the same methods use it.
        groups: dict[tuple[Moment, tuple[int, ...]], list[str]] = defaultdict(list)
        for name, when in marks.items():
            groups[when, tuple(at for at, own in enumerate(buffers) if name in own)].append(name)
        for (when, users), names in groups.items():
            runs = _runs([_spec(buffers[users[0]][name]) for name in names])
            if when is Moment.AT_FIRST_CALL:
                mem_ids = [runs[0].mem_id]
                if memory_map and not are_sharing:
                    mem_ids += [bank.mem_id for bank in memory_map.banks]
                flags = _reserve(len(users), family, mem_ids, memory_map)
            for number, user in enumerate(users):
                state = buffers[user][names[0]]
                if when is Moment.AT_FIRST_CALL:
                    _clear_at_first_call(family[user].module, state, runs, flags, number)
                else:
                    _clear_at_load(family[user].module, state, runs)


def _spec(node: Node) -> TensorSpec:
    return node.meta[compat.SPEC]


def _runs(specs: Iterable[TensorSpec]) -> list[_ArenaRange]:
    """Neighbours are joined. Nothing else lies in the bytes that align a tensor's end."""
    runs: list[_ArenaRange] = []
    reach = 0
    for spec in sorted(specs, key=lambda spec: (spec.mem_id, spec.mem_offset)):
        start = spec.mem_offset
        if runs and (runs[-1].mem_id, reach) == (spec.mem_id, start):
            start = runs.pop().start
        runs.append(_ArenaRange(spec.mem_id, start, spec.mem_offset + spec.nbytes()))
        reach = spec.mem_offset + spec.allocated_memory
    return runs


def _pieces(runs: Iterable[_ArenaRange], longest: int) -> Iterator[_ArenaRange]:
    for mem_id, start, stop in runs:
        for ends in itertools.pairwise([*range(start, stop, longest), stop]):
            yield _ArenaRange(mem_id, *ends)


def _reserve(
    count: int, family: Sequence[Planned], mem_ids: list[int], memory_map: TargetMemoryMap | None
) -> _ArenaRange:
    """Bytes behind all tensors of an arena. If it is padded, they cost nothing."""
    limits = {bank.mem_id: bank.size for bank in memory_map.banks} if memory_map else {}
    nodes = [node for method in family for node in programs.all_nodes(method.module)]
    specs = [s for node in nodes for s in (*outgraph.specs(node), *compat.delegate_scratch(node))]
    for mem_id in mem_ids:
        placed = (s for s in specs if s.mem_id == mem_id and s.mem_offset is not None)
        start = max((spec.mem_offset + spec.nbytes() for spec in placed), default=0)
        needed = align_up(start + count, ALIGNMENT)
        if needed <= limits.get(mem_id, needed):
            for sizes in (method.module.meta[compat.ARENA_SIZES] for method in family):
                sizes += [0] * (mem_id + 1 - len(sizes))
                sizes[mem_id] = max(sizes[mem_id], needed)
            return _ArenaRange(mem_id, start, start + count)
    raise UncloneError(
        f"The memories are full, and the flag that says when to clear the state needs {ALIGNMENT} "
        "more bytes. Give a bank more room, or pass store_zero_state=True."
    )


def _clear_at_first_call(
    module: GraphModule, state: Node, runs: list[_ArenaRange], flags: _ArenaRange, number: int
) -> None:
    own = _ArenaRange(flags.mem_id, flags.start + number, flags.start + number + 1)
    own_flag = _tensor_at(own, torch.bool, first_value=True)

    def clear(body: Inserter) -> None:
        for run in _pieces(runs, _LONGEST_RUN):
            # The kernel stores one element at a time.
            dtype = torch.uint8 if run.start % 8 or run.stop % 8 else torch.int64
            _fill_with_zeros(body, _tensor_at(run, dtype))
        if own == flags:
            _fill_with_zeros(body, own_flag)

    start = Inserter(outgraph.first_instruction(module), state)
    all_flags = own_flag if own == flags else _tensor_at(flags, torch.bool)
    late_graphs.only_if(start, _placed(start, all_flags), clear)
    if own != flags:
        _fill_with_zeros(start, own_flag)
    module.recompile()


def _clear_at_load(module: GraphModule, state: Node, runs: list[_ArenaRange]) -> None:
    """Cover the state with tensors that have the same stored zeros, and that nothing reads."""
    total = sum(run.stop - run.start for run in runs)
    # This makes the zeros and the tensors, together, as small as they can be.
    block = align_up(math.isqrt(total * _TENSOR_BYTES), ALIGNMENT)
    start = Inserter(outgraph.first_instruction(module), state)
    for run in _pieces(runs, block):
        _placed(start, _tensor_at(run, torch.uint8, first_value=0))
    module.recompile()


def _placed(add: Inserter, spec: TensorSpec) -> Node:
    """A tensor whose address is settled already."""
    return add.alloc(add.fake(spec.shape, spec.dtype), spec)


def _fill_with_zeros(add: Inserter, spec: TensorSpec) -> None:
    out = _placed(add, spec)
    add.raw(aten.full.out, [list(spec.shape), 0], {"out": out}, shapes.value(out), spec)


def _tensor_at(run: _ArenaRange, dtype: torch.dtype, first_value: int | None = None) -> TensorSpec:
    spec = TensorSpec(dtype, torch.Size([(run.stop - run.start) // dtype.itemsize]))
    spec.mem_id, spec.mem_offset = run.mem_id, run.start
    if first_value is not None:
        spec.const = True
        spec.storage = torch.full(spec.shape, first_value, dtype=dtype).untyped_storage()
    return spec
