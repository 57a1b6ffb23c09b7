"""Finds the caches whose every use is known, in every method, so that their storage may change."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from torch.export.graph_signature import InputKind
from torch.fx import Node

from unclone.fx_passes.attention.cache_storage import BEST_PAGE, Layout
from unclone.fx_passes.copies import regions
from unclone.fx_passes.core import filled_attention, ops, programs, shapes
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.core.rewriter import Rewriter

_SMALLEST_PAGE, _LARGEST_PAGE = 16, 128


@dataclass(eq=False)
class Use:
    """What one method does with a piece of state."""

    method: str
    rewriter: Rewriter
    state: Node
    new_state: Node
    # Its views, copies and updated values, each with the updates that lead to it.
    versions: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    # Each attention, with the position of the state among its arguments.
    reads: list[tuple[Node, int]] = field(default_factory=list)
    has_others: bool = False

    @property
    def updates(self) -> list[Node]:
        return sorted(node for node in self.versions if ops.kind(node) == "index_put")


@dataclass(eq=False)
class FoundCache:
    name: str
    is_input: bool
    uses: list[Use] = field(default_factory=list)
    layout: Layout = field(init=False)

    @property
    def reads(self) -> list[tuple[Node, int]]:
        return [read for use in self.uses for read in use.reads]


def find_caches(
    rewriters: Mapping[str, Rewriter], inputs: Mapping[str, Collection[str]], any_length: bool
) -> tuple[list[list[FoundCache]], dict[FoundCache, str]]:
    """Groups of caches that meet in an attention, and for each other cache why it is in none.

    Each method's `inputs` count as state. With `any_length`, a page may be as small as one slot.
    """
    found: dict[tuple[str, bool], FoundCache] = {}
    for method, rewriter in rewriters.items():
        program = rewriter.program
        specs = programs.inputs(program)
        for state, new in programs.write_backs(program).items():
            is_input = specs[state].kind == InputKind.USER_INPUT
            if not is_input or state.name in inputs[method]:
                key = str(specs[state].target or state.name), is_input
                found.setdefault(key, FoundCache(*key)).uses.append(
                    _use(method, rewriter, state, new)
                )
    caches = [cache for cache in found.values() if cache.reads]
    reasons = {cache: why for cache in caches if (why := _find_layout(cache, any_length))}
    read_by = {read: cache for cache in caches for read in cache.reads}

    def partners(cache: FoundCache | None) -> list[FoundCache | None]:
        """The keys are an attention's argument 1, and the values 2."""
        return [read_by.get((node, 3 - at)) for node, at in cache.reads] if cache else []

    groups, left = [], dict.fromkeys(caches)
    while left:
        first: list[FoundCache | None] = [next(iter(left))]
        group = list(reachable(first, partners))
        members = [cache for cache in left if cache in group]
        left = {cache: None for cache in left if cache not in group}
        if None in group or reasons.keys() & members:
            reason = "the keys or values that go with it cannot be stored in pages"
            reasons = dict.fromkeys(members, reason) | reasons
        else:
            groups.append(members)
    return groups, reasons


def _use(method: str, rewriter: Rewriter, state: Node, new_state: Node) -> Use:
    use, pending = Use(method, rewriter, state, new_state, {state: ()}), [state]
    while pending:
        version = pending.pop()
        for user in version.users:
            kind, places = ops.kind(user), [i for i, a in enumerate(user.args) if a is version]
            is_carried = kind in ops.RESHAPES or kind in ("clone", "index_put")
            if is_carried and places == [0] and shapes.is_contiguous(shapes.value(user)):
                use.versions[user] = (*use.versions[version], *[user] * (kind == "index_put"))
                pending.append(user)
            elif kind == filled_attention.KIND and set(places) <= {1, 2}:
                use.reads += [(user, at) for at in places]
            elif kind != "output":
                use.has_others = True
    results = (result for _, result in programs.outputs(rewriter.program))
    use.has_others |= [result for result in results if result in use.versions] != [new_state]
    return use


def _find_layout(cache: FoundCache, any_length: bool) -> str | None:
    """Set the cache's layout, or say why it has none."""
    layouts = set()
    for node, at in cache.reads:
        first, second, *_, width = shape = shapes.value(node.args[at]).shape  # type: ignore[arg-type]
        slots_first = len(shape) == 4
        heads, slots = (second, first) if slots_first else (first, second)
        layouts.add(Layout(heads, slots, width, slots_first))
    layout, *others = layouts
    updates = [update for use in cache.uses for update in use.updates]
    if others or any(use.has_others for use in cache.uses):
        return "something reads it besides attention"
    if any(slot_dim(update, layout) is None for update in updates):
        return "it is not written in whole slots"
    sizes = range(1 if any_length else _SMALLEST_PAGE, _LARGEST_PAGE + 1)
    if not (fitting := [size for size in sizes if layout.slots % size == 0]):
        return f"its length has no divisor from {_SMALLEST_PAGE} to {_LARGEST_PAGE}"
    cache.layout = replace(layout, page=min(fitting, key=lambda size: abs(size - BEST_PAGE)))
    return None


def slot_dim(update: Node, layout: Layout) -> int | None:
    """The dimension along which the update writes whole slots, if it does."""
    args, shape = ops.arguments(update), shapes.value(update).shape
    *skipped, index = args["indices"]
    dim = len(skipped)
    if any(skipped) or not shapes.is_tensor(index) or shapes.value(index).dim() != 1:
        return None
    wanted = [*shape[:dim], shapes.value(index).shape[0], *shape[dim + 1 :]]
    fits = (
        regions.is_integer_index(shapes.value(index))
        and shapes.same_sizes(shapes.value(args["values"]).shape, wanted)
        and shape[dim] == layout.slots
        and math.prod(shape[:dim]) == (1 if layout.slots_first else layout.heads)
    )
    return dim if fits else None


def written_slots(update: Node) -> Node:
    return ops.arguments(update)["indices"][-1]


def why_fixed(group: Collection[FoundCache]) -> str | None:
    """Why these caches can have neither another dtype nor fewer slots."""
    if any(cache.is_input for cache in group):
        return "it is an input, whose shape and dtype are the caller's"
    updates = (update for cache in group for use in cache.uses for update in use.updates)
    return "an update adds to it" if any(ops.arguments(u)["accumulate"] for u in updates) else None
