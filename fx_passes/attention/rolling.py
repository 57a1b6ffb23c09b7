"""Lets the cache of a sliding window keep only the window and one call's tokens.

Position `p` then lies in slot `p % kept`, until a later position takes that slot. A table of state
says which position each slot holds. A call that needs a position which is gone breaks a
precondition, so it fails and leaves all state as it was.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.attention.cache_uses import FoundCache, Use, why_fixed, written_slots
from unclone.fx_passes.conditions import preconditions
from unclone.fx_passes.copies import indexing
from unclone.fx_passes.core import filled_attention, ops, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.reachability import reachable

REASON = "it keeps only its window and one call's tokens"
_HOLDS_ALL = preconditions.Precondition(
    "the rolling cache still holds each position that its tokens see", comes_first=True
)


class Ring(NamedTuple):
    """One method's use of the caches that share a table. `use` is that of any of them."""

    use: Use
    slots: int
    kept: int


def slots_to_keep(group: Sequence[FoundCache]) -> int | str:
    """How many slots these caches need, or why they have a window and still need all."""
    layout = group[0].layout
    attentions = [ops.arguments(node) for cache in group for node, _ in cache.reads]
    if not all(args["window"] and args["first"] for args in attentions):
        return layout.slots
    tokens = max(shapes.upper_bound(shapes.value(args["query"]).shape[0]) for args in attentions)
    needed = max(args["window"] for args in attentions) + tokens
    if (kept := math.ceil(needed / layout.page) * layout.page) >= layout.slots:
        return "its window and the most tokens in one call fill it"
    if obstacle := why_fixed(group):
        return obstacle
    uses = [use for cache in group for use in cache.uses]
    if not all(map(_writes_then_reads, uses)):
        return "it is read before its last update"
    if any(map(_follows_from_attention, uses)):
        return "its positions are not known until other caches have changed"
    return kept


def _writes_then_reads(use: Use) -> bool:
    last_versions = [use.new_state, *(ops.nodes_in(node.args)[at] for node, at in use.reads)]
    return all(list(use.versions[version]) == use.updates for version in last_versions)


def _follows_from_attention(use: Use) -> bool:
    sources = reachable(ops.nodes_in(history(use)), lambda node: node.all_input_nodes)
    return any(ops.kind(node) == filled_attention.KIND for node in sources)


def _masks(use: Use) -> list[tuple[Node, Node]]:
    arguments = (ops.arguments(node) for node, _ in sorted(use.reads))
    return list(dict.fromkeys((args["first"], args["last"]) for args in arguments))


def history(use: Use) -> tuple[Hashable, ...]:
    """Caches with the same history in each method hold the same positions, and share a table."""
    return use.method, *map(written_slots, use.updates), *_masks(use)


def guard(rings: Mapping[str, Ring]) -> dict[str, dict[Node, Node]]:
    """Give one method's rings their tables, which are buffers of these names.

    Returns for each the slots to write, by the tensor of positions that the model writes.
    """
    any_use = next(iter(rings.values())).use
    rewriter, model = any_use.rewriter, any_use.new_state
    # After everything else, since the masks may come late.
    build = rewriter.before(rewriter.graph.output_node(), model)
    places: dict[str, dict[Node, Node]] = {name: {} for name in rings}
    faults = []
    for name, (use, slots, kept) in rings.items():
        # A slot's entry is its position less its own number, so that the table starts at zero.
        updated = table = rewriter.add_state(name, torch.zeros(kept, dtype=torch.int64), model)
        for index in map(written_slots, use.updates):
            places[name][index], entries = rewriter.after(index).trace(_wrapped, index, slots, kept)
            faults.append(build.trace(_outside, index, slots))
            updated = build(aten.index_put.default, updated, [places[name][index]], entries)
        programs.write_back(rewriter.program, table, updated)
        held = build(aten.add.Tensor, updated, indexing.arange(build, kept))
        faults += [build.trace(_missing, held, first, last) for first, last in _masks(use)]
    holds = build.trace(lambda counts: functools.reduce(torch.add, counts) == 0, faults)
    preconditions.require(build, holds, _HOLDS_ALL)
    return places


def _wrapped(index: Tensor, slots: int, kept: int) -> tuple[Tensor, Tensor]:
    """The slots for these positions, and their entries in the table."""
    positions = index.to(torch.int64) % slots
    places = positions % kept
    return places, positions - places


def _count(flags: Tensor) -> Tensor:
    return flags.to(torch.int64).sum(0, keepdim=True)


def _outside(index: Tensor, slots: int) -> Tensor:
    """How many of the positions the model's own cache would refuse. Negative ones count back."""
    return _count(torch.logical_or(index < -slots, index >= slots))


def _missing(held: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """How many of the positions that the tokens see are in no slot."""
    low, high = first.amin(0, keepdim=True), last.amax(0, keepdim=True)
    sides = held >= low, held <= high
    return high - low + 1 - _count(torch.logical_and(*sides))
