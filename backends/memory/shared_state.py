"""One place, the same in every method, for the buffers that any of them updates."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from unclone.backends.backend import MOST_OVER_READ
from unclone.backends.memory import outgraph
from unclone.backends.memory.commit import Address
from unclone.backends.memory.model import Body, Home, Value
from unclone.backends.memory.packing.geometry import align_up
from unclone.fx_passes.core import compat, programs
from unclone.fx_passes.core.errors import UncloneError

# `Module` shares arenas 1 and 2 between methods, and no others.
_MEM_ID = 2
# Where state waits until `finish` knows how much of arena 2 the methods' other tensors take.
_PENDING = -1


def room_for(sizes: Collection[int], alignment: int) -> int:
    """The size of the arena that holds state of these sizes."""
    return sum(align_up(size, alignment) for size in sizes) + MOST_OVER_READ if sizes else 0


class SharedState:
    """Places shared state in arena 2: alone, or after other tensors if a memory map uses it."""

    def __init__(self, alignment: int, memory_map: TargetMemoryMap | None) -> None:
        self._map = memory_map
        banks = memory_map.banks if memory_map else ()
        self._bank: Bank | None = next((bank for bank in banks if bank.mem_id == _MEM_ID), None)
        self._alignment = (self._bank and self._bank.alignment) or alignment
        self._mem_id = _PENDING if self._bank else _MEM_ID
        self._size = 0
        self._slots: dict[str, tuple[int, Value]] = {}
        self._readers: list[tuple[str, Value]] = []
        self._modules: list[GraphModule] = []

    def admit(
        self, module: GraphModule, signature: ExportGraphSignature, body: Body
    ) -> dict[Value, Address]:
        self._modules.append(module)
        names = signature.inputs_to_buffers
        addresses = {}
        for value in body.values:
            if value.spec.mem_id == self._mem_id:
                raise UncloneError(
                    f"mem_id {self._mem_id} holds the state that methods share. "
                    "Pin tensors to another one."
                )
            if value.producer or value.node is None or value.node.target not in names:
                continue
            name = names[str(value.node.target)]
            if value.home is Home.STATE:
                if name not in self._slots:
                    self._slots[name] = (self._size, value)
                    self._size += value.spec.realign(self._alignment)
                addresses[value] = self._address(name, value)
            else:
                self._readers.append((name, value))
        return addresses

    def remaining_map(self) -> TargetMemoryMap | None:
        """The memories, less the room for the state admitted so far."""
        if self._map is None or self._bank is None or not self._size:
            return self._map
        self._require_room(0)
        room = (self._bank.size - self._size - MOST_OVER_READ) // self._alignment * self._alignment
        # A bank cannot be empty, and one byte holds no aligned tensor.
        smaller = replace(self._bank, size=max(room, 1))
        return TargetMemoryMap([smaller if b is self._bank else b for b in self._map.banks])

    def finish(self) -> None:
        for name, value in self._readers:
            if name in self._slots:
                value.spec.mem_id, value.spec.mem_offset = self._address(name, value)
                updater = self._slots[name][1].node
                assert value.node is not None and updater is not None
                is_stored = updater.meta.get(compat.STORES_FIRST_VALUE)
                value.node.meta[compat.STORES_FIRST_VALUE] = is_stored
        if not self._size:
            return
        tables = [module.meta[compat.ARENA_SIZES] for module in self._modules]
        for sizes in tables:
            sizes += [0] * (_MEM_ID + 1 - len(sizes))
        start = align_up(max(sizes[_MEM_ID] for sizes in tables), self._alignment)
        self._require_room(start)
        for sizes in tables:
            sizes[_MEM_ID] = start + self._size + MOST_OVER_READ
        for module in self._modules:
            for spec in (s for node in programs.all_nodes(module) for s in outgraph.specs(node)):
                if spec.mem_id == _PENDING:
                    spec.mem_id, spec.mem_offset = _MEM_ID, start + spec.mem_offset

    def _address(self, name: str, value: Value) -> Address:
        offset, first = self._slots[name]
        if (value.spec.shape, value.spec.dtype) != (first.spec.shape, first.spec.dtype):
            raise UncloneError(
                f"Methods share the buffer {name!r} but disagree on its shape or dtype. "
                "Give buffers that are not the same different names."
            )
        return self._mem_id, offset

    def _require_room(self, taken: int) -> None:
        needed = taken + self._size + MOST_OVER_READ
        if self._bank and needed > self._bank.size:
            raise UncloneError(
                f"Bank {self._bank.name!r} (mem_id {_MEM_ID}) is {needed - self._bank.size:,} "
                f"bytes short. It has to hold the {self._size:,} bytes of state that methods "
                "share, since Module shares no later arena. Give it more room, or give "
                f"mem_id {_MEM_ID} to a larger bank."
            )
