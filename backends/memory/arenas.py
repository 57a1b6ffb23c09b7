"""Gives a body's storages their addresses, in an arena no larger than ExecuTorch's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from executorch.exir.banked_memory_planning import TargetMemoryMap
from executorch.exir.memory_planning import greedy
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule

from unclone.backends.memory.commit import Address
from unclone.backends.memory.model import Body, Value
from unclone.backends.memory.packing.packer import Item, most_live
from unclone.backends.memory.packing.spaces import Placement, place
from unclone.backends.memory.plan import Plan, best_plan, plain_plan
from unclone.backends.memory.sharing import Storage


@dataclass(frozen=True)
class Packed:
    plan: Plan
    addresses: dict[Storage, Address]
    # By mem_id; 0 is not an arena.
    sizes: list[int]
    live: int
    as_stock: bool


def _padding(body: Body) -> int:
    nested = (_padding(inner) for step in body.steps for inner in step.bodies)
    return max([0, *nested, *(step.backend.over_read for step in body.steps if step.backend)])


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
        return Packed(plan, addresses, sizes, most_live(items), as_stock)

    packed = pack(best_plan(body, alignment))
    if memory_map is not None:
        return packed
    options = [packed]
    # A slice that is laid inside its whole cannot be packed on its own, which can leave holes.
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
