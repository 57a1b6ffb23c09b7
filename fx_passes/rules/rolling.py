"""Lets the cache of a sliding window keep only the window and one call's tokens.

Position `p` then lies in slot `p % kept`, until a later position takes that slot. A table of state
says which position each slot holds. A call that needs a position which is gone fails, and does so
before it has written anything.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.rules import indexing
from unclone.fx_passes.rules.cache_uses import Cache, Use, why_fixed, written_slots

REASON = "it keeps only its window and one call's tokens"


def slots_to_keep(group: Sequence[Cache]) -> int | str:
    """How many slots these caches need, or why they have a window and still need all."""
    layout = group[0].layout
    attentions = [ops.arguments(node) for cache in group for node, _ in cache.reads]
    if not all(args["window"] and args["first"] for args in attentions):
        return layout.slots
    tokens = max(shapes.upper_bound(shapes.value(args["query"]).shape[0]) for args in attentions)
    needed = max(args["window"] for args in attentions) + tokens - 1
    if (kept := math.ceil(needed / layout.page) * layout.page) >= layout.slots:
        return "its window and the most tokens in one call fill it"
    if obstacle := why_fixed(group):
        return obstacle
    if len(set(map(history, group))) > 1:
        return "its keys and values are written at different positions"
    if not all(_writes_then_reads(use) for cache in group for use in cache.uses):
        return "it is read before its last update, or before all its masks are known"
    return kept


def _writes_then_reads(use: Use) -> bool:
    last_versions = [use.new_state, *(node.args[at] for node, at in use.reads)]
    are_last = all(list(use.versions[version]) == use.updates for version in last_versions)  # type: ignore[index]
    return are_last and all(end < _first_read(use) for ends in _masks(use) for end in ends)


def _first_read(use: Use) -> Node:
    return min((node for node, _ in use.reads), default=use.rewriter.graph.output_node())


def _masks(use: Use) -> list[tuple[Node, Node]]:
    arguments = (ops.arguments(node) for node, _ in sorted(use.reads))
    return list(dict.fromkeys((args["first"], args["last"]) for args in arguments))


def history(cache: Cache) -> Hashable:
    """Caches with the same history hold the same positions, and so share a table."""
    return tuple((use.method, *map(written_slots, use.updates), *_masks(use)) for use in cache.uses)


def guard(name: str, uses: Sequence[Use], slots: int, kept: int) -> dict[Node, Node]:
    """Give one method's uses with the same history their table, which is the buffer `name`.

    Returns the slots to write, for each tensor of positions.
    """
    for use in uses:
        # The check needs the masks, and has to come before the updates.
        anchor = _first_read(use)
        for version in sorted(v for v in use.versions if v is not use.state and v < anchor):
            anchor.prepend(version)
    use, rewriter = uses[0], uses[0].rewriter
    model = min(n for one in uses for n in (*one.versions, _first_read(one)) if n is not one.state)
    build = rewriter.before(model)
    # A slot's entry is its position less its own number, so that the table starts at zero.
    table = rewriter.add_state(name, torch.zeros(kept, dtype=torch.int64), model)
    writes, faults, trial = [], [], table
    for index in map(written_slots, use.updates):
        positions = build.cast(index, torch.int64)
        # A negative position counts from the end, so -1 is as far inside as 0.
        mirrored = build(aten.maximum.default, positions, build(aten.rsub.Scalar, positions, -1))
        faults.append(_count(build, build(aten.ge.Scalar, mirrored, slots)))
        positions = build(aten.remainder.Scalar, positions, slots)
        places = build(aten.remainder.Scalar, positions, kept)
        writes.append((index, places, build(aten.sub.Tensor, positions, places)))
        trial = build(aten.index_put.default, trial, [places], writes[-1][2])
    held = build(aten.add.Tensor, trial, indexing.arange(build, kept))
    faults += [_missing(build, held, first, last) for first, last in _masks(use)]
    zero = _zero_or_failure(build, faults)
    new_table = table if writes else build(aten.clone.default, table)
    for _, places, entries in writes:
        checked = build(aten.add.Tensor, places, zero)
        new_table = build(aten.index_put.default, new_table, [checked], entries)
    programs.write_back(rewriter.program, table, new_table)
    # Whatever reads this runs after the check, and after the table has changed.
    ready = build(aten.mul.Tensor, build(aten.slice.Tensor, new_table, 0, 0, 1), zero)
    if not writes:
        _hold_back_reads(build, uses, ready)
    return {index: build(aten.add.Tensor, places, ready) for index, places, _ in writes}


def _hold_back_reads(build: Builder, uses: Sequence[Use], ready: Node) -> None:
    delayed = {last: build(aten.add.Tensor, last, ready) for _, last in _masks(uses[0])}
    for node in {node for use in uses for node, _ in use.reads}:
        node.update_arg(3, delayed[ops.arguments(node)["last"]])


def _count(build: Builder, flags: Node) -> Node:
    return build(aten.sum.dim_IntList, build.cast(flags, torch.int64), [0], True)


def _missing(build: Builder, held: Node, first: Node, last: Node) -> Node:
    """How many of the positions that the tokens see are in no slot."""
    low, high = build(aten.amin.default, first, [0], True), build(aten.amax.default, last, [0], True)
    sides = build(aten.ge.Tensor, held, low), build(aten.le.Tensor, held, high)
    wanted = build(aten.add.Scalar, build(aten.sub.Tensor, high, low), 1)
    return build(aten.sub.Tensor, wanted, _count(build, build(aten.logical_and.default, *sides)))


def _zero_or_failure(build: Builder, faults: list[Node]) -> Node:
    """The runtime has no assertion, but fails on an index that is out of range."""
    total, *others = faults
    for other in others:
        total = build(aten.add.Tensor, total, other)
    return build(aten.index_select.default, build.full([1], 0, torch.int64), 0, total)
