"""Gives a body's storages their addresses, in an arena no larger than ExecuTorch's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from executorch.exir.banked_memory_planning import TargetMemoryMap
from executorch.exir.memory_planning import greedy
from executorch.exir.tensor import TensorSpec
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from unclone.backends.memory.commit import Address
from unclone.backends.memory.model import Body, Home, Value
from unclone.backends.memory.packing import Item, most_live
from unclone.backends.memory.plan import Plan, best_plan, plain_plan
from unclone.backends.memory.sharing import Storage
from unclone.backends.memory.spaces import Placement, place
from unclone.fx_passes.errors import UncloneError

# XNNPACK reads a little past the end of its inputs.
_XNNPACK_PADDING = 64
# Where ExecuTorch's runtime looks for state that several methods share.
_SHARED_MEM_ID = 2


@dataclass(frozen=True)
class Packed:
    plan: Plan
    addresses: dict[Storage, Address]
    # By mem_id; 0 is not an arena.
    sizes: list[int]
    live: int


def _padding(body: Body) -> int:
    nested = (_padding(inner) for step in body.steps for inner in step.bodies)
    return _XNNPACK_PADDING if any(step.blob for step in body.steps) or any(nested) else 0


def pack_body(
    body: Body, alignment: int, memory_map: TargetMemoryMap | None, shared: Mapping[Value, Address]
) -> Packed:
    padding = _padding(body)

    def pack(plan: Plan, as_stock: bool = False) -> Packed:
        addresses = {plan.sharing.storage[value]: address for value, address in shared.items()}
        listed = [entry for entry in plan.items() if entry[0] not in addresses]
        items = [item for _, _, item in listed]
        if as_stock:
            placement = _place_as_stock(items, alignment, padding, body.module)
        else:
            placement = place(items, alignment=alignment, padding=padding, memory_map=memory_map)
        for (storage, lowest, _), (mem_id, offset) in zip(listed, placement.locations, strict=True):
            addresses[storage] = (mem_id, offset - lowest)
        sizes = [placement.sizes.get(i, 0) for i in range(max([1, *placement.sizes]) + 1)]
        return Packed(plan, addresses, sizes, most_live(items))

    packed = pack(best_plan(body, alignment))
    if memory_map is not None:
        return packed
    options = [packed]
    # Pieces that lie inside a whole must move with it, which can leave holes.
    if sum(packed.sizes) - padding > 1.01 * packed.live + 4 * alignment:
        options.append(pack(best_plan(body, alignment, pieces=False)))
    plain = plain_plan(body, alignment)
    bound = most_live([item for s, _, item in plain.items() if s.anchor not in shared]) + padding
    if min(sum(option.sizes) for option in options) > bound:
        options.append(pack(plain, as_stock=True))
    return min(options, key=lambda option: sum(option.sizes))


def _place_as_stock(
    items: list[Item], alignment: int, padding: int, module: GraphModule
) -> Placement:
    specs = []
    for item in items:
        spec = TensorSpec(torch.uint8, torch.Size([max(e.offset + e.size for e in item.extents)]))
        spec.lifetime = [min(e.start for e in item.extents), max(e.end for e in item.extents)]
        spec.mem_id = item.mem_id
        specs.append(spec)
    result = greedy(alignment, specs, module, None, padding)
    locations = [(result.spec_dict[s].mem_id, result.spec_dict[s].mem_offset) for s in specs]
    return Placement(locations, dict(enumerate(result.bufsizes)))


class SharedState:
    """One arena, laid out alike in every method, for the buffers that any of them updates."""

    def __init__(self, alignment: int, memory_map: TargetMemoryMap | None) -> None:
        self._alignment = alignment
        self._mem_id = _SHARED_MEM_ID
        if memory_map is not None:
            self._mem_id = max(_SHARED_MEM_ID - 1, *memory_map.mem_ids()) + 1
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

    def _address(self, name: str, value: Value) -> Address:
        offset, first = self._slots[name]
        if (value.spec.shape, value.spec.dtype) != (first.spec.shape, first.spec.dtype):
            raise UncloneError(
                f"Methods share the buffer {name!r} but disagree on its shape or dtype. "
                "Give buffers that are not the same different names."
            )
        return self._mem_id, offset

    def finish(self) -> None:
        for name, value in self._readers:
            if name in self._slots:
                value.spec.mem_id, value.spec.mem_offset = self._address(name, value)
                updater = self._slots[name][1].node
                assert value.node is not None and updater is not None
                value.node.meta["et_init_buffer"] = updater.meta.get("et_init_buffer")
        for module in self._modules if self._size else ():
            sizes = module.meta["non_const_buffer_sizes"]
            sizes += [0] * (self._mem_id + 1 - len(sizes))
            sizes[self._mem_id] = self._size + _XNNPACK_PADDING
