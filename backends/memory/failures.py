"""Which steps may fail a call, and which state each must find unchanged.

A failed call changes no state that the model itself would have left alone. So state is not written,
in place or back, before a step that may fail and that comes before its update in the model. Nor is
it written by a loop that may fail, since PyTorch's loops update nothing until they have ended.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.model import Body, Step
from unclone.fx_passes.conditions import preconditions
from unclone.fx_passes.core import alias, ops, origin, programs, shapes
from unclone.fx_passes.core.reachability import reachable


@dataclass(frozen=True)
class ModelOrder:
    """The order in which the model does things. The graph that is planned no longer shows it."""

    # By a node's name in the exported program.
    ranks: Mapping[str, int] = field(default_factory=dict)
    # By the name of a buffer or of a mutated input.
    first_updates: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, exported: ExportedProgram, functional: ExportedProgram) -> ModelOrder:
        nodes = programs.all_nodes(exported.graph_module)
        updates = {origin.of(node).node for node in nodes if ops.schema(node) and ops.written(node)}
        ranks: dict[str, int] = {}
        first: dict[Node, int] = {}
        for node in functional.graph.nodes:
            rank = ranks.setdefault(origin.of(node).node, len(ranks))
            if origin.of(node).node in updates:
                for target in ops.written(node) or node.all_input_nodes[:1]:
                    first.setdefault(alias.root(target), rank)
        specs = programs.inputs(functional)
        first_updates = {
            specs[state].target or state.name: first.get(state, ranks[origin.of(new).node])
            for state, new in programs.write_backs(functional).items()
        }
        return cls(ranks, first_updates)


def may_fail(step: Step) -> bool:
    """Whether some data makes its kernel fail: an index out of range, or a divisor of 0."""
    node = step.node
    if preconditions.of(node) or any(may_fail(s) for body in step.bodies for s in body.steps):
        return True
    others = [n for n in outgraph.operands(node)[1:] if not _is_stored(n)]
    is_checked = ops.facts_of(node).checks_integers
    return is_checked and any(
        not shapes.is_tensor(n) or not shapes.value(n).is_floating_point() for n in others
    )


def _is_stored(node: Node) -> bool:
    return any(spec.const for spec in outgraph.specs(node))


def protect_state(body: Body, states: Mapping[Node, str], order: ModelOrder) -> None:
    """Note for each state which steps must have passed before it changes."""
    first = [s for s in body.steps if (one := preconditions.of(s.node)) and one.comes_first]
    _run_before_all_else(body, first)
    ranks = {
        step: order.ranks.get(origin.of(step.node).node, math.inf)
        for step in (filter(may_fail, body.steps) if states else ())
    }
    ranks |= dict.fromkeys(first, -1)
    for value in body.values:
        state = value.original()
        if state.node is None or state.node not in states:
            continue
        if value is state:
            # State that we added has no update in the model.
            update = order.first_updates.get(states[state.node], 0)
            state.changes_after = [step for step, rank in ranks.items() if rank < update]
        elif (writer := value.producer) and state.changes_after:
            later = () if writer.is_write_back else set(_dependents(writer, body))
            writer.after.update(dict.fromkeys(s for s in state.changes_after if s not in later))


def _run_before_all_else(body: Body, first: Collection[Step]) -> None:
    needed = set(reachable(first, lambda step: step.after))
    for step in body.steps:
        if step not in needed:
            step.after.update(dict.fromkeys(first))


def _dependents(writer: Step, body: Body) -> set[Step]:
    """A custom operator writes in place by its schema. What needs its result cannot come first."""
    found = {writer}
    for step in body.steps[body.steps.index(writer) :]:
        if not found.isdisjoint(step.after):
            found.add(step)
    return found
