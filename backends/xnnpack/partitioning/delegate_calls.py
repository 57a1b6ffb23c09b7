"""Groups delegable operators into as few delegate calls as their dependencies allow."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.xnnpack.guards.faults import packed_operands
from unclone.fx_passes.core import alias, compat, ops, programs, shapes
from unclone.fx_passes.core.reachability import reachable

# While a delegate loads, all its weights are in memory twice: as stored, and packed.
_LARGE_WEIGHT = 32 << 20
_LARGE_SHARE = 0.3
LIGHT_CALL = 8 << 20
# Below this, copying the new state costs less than another delegate call.
_LARGE_STATE = 8 << 10
_STARTS_A_CALL = "unclone_starts_a_call"


def start_a_call_at(node: Node) -> None:
    node.meta[compat.CUSTOM] = node.meta.get(compat.CUSTOM, {}) | {_STARTS_A_CALL: True}


def assign_calls(
    program: ExportedProgram, groups: list[list[Node]], apart: Iterable[tuple[Node, Node]]
) -> list[list[Node]]:
    """The nodes of each delegate call, in order.

    A group's nodes stay together, and the pairs in `apart` do not. A group joins the earliest call
    that it can, and moves to a later one if fewer bytes then have to wait in between.
    """
    pairs = list(apart)
    calls = _calls(program, groups, pairs, set())
    cuts = set(_cuts_of_heavy_calls(calls))
    return _calls(program, groups, pairs, cuts) if cuts else calls


def _cuts_of_heavy_calls(calls: list[list[Node]]) -> Iterator[Node]:
    """The layers that start a new call, where one call would hold much of the model."""
    weights = [sum(map(packed_bytes, call)) for call in calls]
    for call, own in zip(calls, weights, strict=True):
        held = 0
        if own > max(_LARGE_WEIGHT, _LARGE_SHARE * sum(weights)):
            for node in call:
                if held and packed_bytes(node) and held + packed_bytes(node) > LIGHT_CALL:
                    held = 0
                    yield node
                held += packed_bytes(node)


def packed_bytes(node: Node) -> int:
    """The bytes that XNNPACK packs for a float layer. A batch norm is folded, and counts as 0."""
    is_layer = ops.kind(node) in ("linear", "convolution", "mm", "addmm")
    return sum(
        shapes.nbytes(n) for n in packed_operands(node) if is_layer and n.op == "placeholder"
    )


def _calls(
    program: ExportedProgram,
    groups: list[list[Node]],
    apart: list[tuple[Node, Node]],
    cuts: set[Node],
) -> list[list[Node]]:
    graph = program.graph
    leader = {node: group[0] for group in groups for node in group}
    for node in graph.nodes:
        if ops.kind(node) == "getitem" and ops.first(node) in leader:
            leader.setdefault(node, leader[ops.first(node)])
    members: dict[Node, list[Node]] = defaultdict(list)
    needs: dict[Node, dict[Node, None]] = defaultdict(dict)
    feeds: dict[Node, dict[Node, None]] = defaultdict(dict)

    def link(earlier: Node, later: Node) -> None:
        earlier, later = leader.get(earlier, earlier), leader.get(later, later)
        if earlier is not later:
            needs[later][earlier] = feeds[earlier][later] = None

    def depends_on(node: Node, source: Node) -> bool:
        start = leader.get(source, source)
        return leader.get(node, node) in reachable([start], feeds.__getitem__)

    for node in graph.nodes:
        members[leader.get(node, node)].append(node)
        for operand in node.all_input_nodes:
            if operand.op != "placeholder":
                link(operand, node)
    # A read that comes first cannot depend on the update, so only the others need a search.
    reads = sorted(alias.reads_before_updates(graph), key=lambda pair: pair[0] > pair[1])
    for reader, update in reads:
        if reader < update or not depends_on(reader, update):
            link(reader, update)

    barriers = set()
    for pair in [*apart, *_around_large_updates(program, leader)]:
        earlier, later = (leader.get(node, node) for node in sorted(pair))
        if earlier is not later:
            if depends_on(earlier, later):
                earlier, later = later, earlier
            link(earlier, later)
            barriers.add((earlier, later))
    openers = {group[0] for group in groups if _needs_a_new_call(group) or cuts.intersection(group)}

    def gap(earlier: Node, later: Node) -> int:
        """1 if `later` must be in a later call than `earlier`."""
        is_cut = earlier not in leader or later in openers or (earlier, later) in barriers
        return int(later in leader and is_cut)

    # A portable operator gets the number of the last call before it.
    order = list(graphlib.TopologicalSorter({unit: needs[unit] for unit in members}).static_order())
    call: dict[Node, int] = {}
    for unit in order:
        earliest = 0 if unit in leader else -1
        call[unit] = max([earliest, *(call[other] + gap(other, unit) for other in needs[unit])])
    # A call of views alone is dropped later, so moving an operator there would add a call.
    worked = {call[u] for u in order if u in leader and ops.kind(u) not in ops.RESHAPES}
    for unit in reversed(order):
        if unit in leader and _shrinks_by_waiting(members[unit]):
            users = [other for other in feeds[unit] if other.op != "output"]
            latest = min((call[u] - gap(unit, u) for u in users), default=call[unit])
            while latest > call[unit] and latest not in worked:
                latest -= 1
            call[unit] = latest

    by_number: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in leader:
            by_number[call[leader[node]]].append(node)
    return [by_number[number] for number in sorted(by_number)]


def _needs_a_new_call(group: list[Node]) -> bool:
    """For a clone, whose source must be outside its call, a very large weight, or on request."""
    weights = sum(shapes.nbytes(node) for node in group if node.op == "placeholder")
    is_asked = _STARTS_A_CALL in group[0].meta.get(compat.CUSTOM, {})
    return is_asked or ops.kind(group[0]) == "clone" or weights > _LARGE_WEIGHT


def _around_large_updates(
    program: ExportedProgram, delegated: Collection[Node]
) -> Iterator[tuple[Node, Node]]:
    """Pairs to keep in separate calls, so that an elementwise update can overwrite its state."""
    for old, new in programs.write_backs(program).items():
        new = alias.before_copies(new)
        if new not in delegated or ops.kind(new) not in ops.ELEMENTWISE:
            continue
        readers = [user for user in old.users if user in delegated]
        if readers and shapes.nbytes(old) >= _LARGE_STATE:
            others = [reader for reader in readers if not _only_leads_to(reader, new)]
            others += [user for user in new.users if user in delegated]
            yield from ((other, new) for other in others)


def _only_leads_to(node: Node, end: Node) -> bool:
    while node is not end and ops.kind(node) in ops.ELEMENTWISE and len(node.users) == 1:
        node = next(iter(node.users))
    return node is end


def _shrinks_by_waiting(group: list[Node]) -> bool:
    operands = {n for node in group for n in node.all_input_nodes if n.op != "placeholder"}
    results = [node for node in group if any(user not in group for user in node.users)]
    waiting = sum(shapes.nbytes(node) for node in results if node.op != "placeholder")
    return sum(map(shapes.nbytes, operands - set(group))) <= waiting
