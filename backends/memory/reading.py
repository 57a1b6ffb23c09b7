"""Reads a normalized graph into the planner's model."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node

from unclone.backends import registry
from unclone.backends.memory import failures, outgraph
from unclone.backends.memory.legalize import normalize
from unclone.backends.memory.model import Body, Home, Move, Step, Value
from unclone.backends.memory.moves import find_moves
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import compat, facts, ops, shapes


@dataclass(frozen=True)
class Boundary:
    """Where a graph's inputs and results live. A placeholder without a home is a planned input."""

    homes: Mapping[Node, Home]
    result_home: Home | None = None
    donated: Collection[Node] = ()
    # Positions of results that the user wrote as copies.
    copied_results: Collection[int] = ()
    # The inputs that the runtime copies into the arena before a call, in order.
    planned_inputs: Sequence[Node] = ()
    # The buffers and inputs that the call updates, with their names.
    states: Mapping[Node, str] = field(default_factory=dict)
    order: failures.ModelOrder = field(default_factory=failures.ModelOrder)


def read_body(module: GraphModule, boundary: Boundary, in_place_kernels: bool) -> Body:
    return _Reader(module, boundary, in_place_kernels).read()


def _body_boundary(flow: bodies.ControlFlow, module: GraphModule) -> Boundary:
    """A body reads its operands where they are, except the slices that a loop copies out."""
    homes = dict.fromkeys(bodies.inputs(module)[: flow.carries], Home.CARRY)
    homes |= dict.fromkeys(flow.operands_in(module), Home.READ_ONLY)
    return Boundary(homes, Home.BRANCH_RESULT if ops.kind(flow.node) == "cond" else None)


class _Reader:
    def __init__(self, module: GraphModule, boundary: Boundary, in_place_kernels: bool) -> None:
        self._module, self._boundary, self._in_place_kernels = module, boundary, in_place_kernels
        self._body = Body(module)
        self._latest: dict[int, Value] = {}
        self._step_of: dict[Node, Step] = {}
        self._last_effect: Step | None = None

    def read(self) -> Body:
        write_backs = set(normalize.write_backs(self._module))
        postponed = []
        for rank, node in enumerate(self._module.graph.nodes):
            if node.op == "placeholder":
                self._placeholder(node)
            elif node.target is operator.getitem:
                self._item(node)
            elif node in write_backs:
                postponed.append(Step(node, rank, is_write_back=True))
            elif node.op == "call_function" and not outgraph.is_alloc(node):
                self._step(Step(node, rank))
        # Write-backs come last: wherever they stand in the graph, all operators read the old value.
        for step in postponed:
            self._step(step)
        failures.protect_state(self._body, self._boundary.states, self._boundary.order)
        self._results()
        return self._body

    def _define(self, spec: TensorSpec, fake: torch.Tensor, node: Node | None) -> Value:
        value = Value(spec, fake, node, previous=self._latest.get(id(spec)))
        self._latest[id(spec)] = value
        self._body.values.append(value)
        return value

    def _placeholder(self, node: Node) -> None:
        for spec in outgraph.specs(node):
            value = self._define(spec, node.meta["val"], node)
            value.home = self._boundary.homes.get(node)
            if value.home is Home.CARRY:
                self._body.carries.append(value)
            if node in self._boundary.donated:
                self._body.donated.append(value)
            if node in self._boundary.planned_inputs:
                self._body.turns[value] = len(self._body.turns)

    def _item(self, node: Node) -> None:
        step = self._step_of[node] = self._step_of[ops.first(node)]
        step.after_nodes.append(node)
        for spec in outgraph.specs(node):
            value = self._latest[id(spec)]
            if value.node is None:
                value.node = node
            else:
                node.replace_all_uses_with(value.node)

    def _step(self, step: Step) -> None:
        node = step.node
        scratch = outgraph.scratch(node)
        given = [operand for operand in outgraph.operands(node) if operand not in scratch]
        operands = [self._latest[id(spec)] for n in given for spec in outgraph.specs(n)]
        # A write-back reads nothing of what it overwrites.
        step.reads = list(dict.fromkeys(operands[1:] if step.is_write_back else operands))
        step.after = dict.fromkeys(self._step_of[n] for n in given if n in self._step_of)
        step.after.update(dict.fromkeys(value.producer for value in operands if value.producer))
        step.before_nodes = [n for n in node.all_input_nodes if outgraph.is_alloc(n)]
        self._step_of.update(dict.fromkeys([node, *step.before_nodes], step))

        changed = [n for n in ops.written(node) if n in given]
        for spec, fake in zip(outgraph.specs(node), shapes.results(node), strict=True):
            if id(spec) not in self._latest:
                is_single = isinstance(node.meta[compat.SPEC], TensorSpec)
                step.results.append(self._define(spec, fake, node if is_single else None))
        for spec in [*compat.delegate_scratch(node), *(n.meta[compat.SPEC] for n in scratch)]:
            step.results.append(self._define(spec, torch.empty(0, device="meta"), None))
        for operand in changed:
            for spec in outgraph.specs(operand):
                step.after.update(dict.fromkeys(self._latest[id(spec)].readers))
                step.results.append(self._define(spec, operand.meta["val"], operand))
        for value in step.results:
            value.producer = step
        for value in step.reads:
            value.readers.append(step)

        if not changed or step.is_write_back:
            step.moves = find_moves(step, operands)
            allowed = ops.overwritable(node) if self._may_run_in_place(node) else []
            step.overwritable = [self._latest[id(s)] for n in allowed for s in outgraph.specs(n)]
        self._order_effects(step)
        self._nested(step)
        self._body.steps.append(step)

    def _may_run_in_place(self, node: Node) -> bool:
        # `index_put_` is in place by its schema, in any kernel library.
        by_schema = ops.kind(node) == "index_put" and not normalize.why_not_index_put_(node)
        return bool(outgraph.out_names(node)) and (self._in_place_kernels or by_schema)

    def _nested(self, step: Step) -> None:
        if ops.kind(step.node) in ops.CONTROL_FLOW:
            flow = bodies.ControlFlow(step.node, self._module)
            for module in flow.bodies:
                boundary = _body_boundary(flow, module)
                step.bodies.append(read_body(module, boundary, self._in_place_kernels))
        if delegate := ops.delegate_of(self._module, step.node):
            step.delegate, step.backend = delegate, registry.of_delegate(delegate.backend_id)

    def _order_effects(self, step: Step) -> None:
        """Random numbers and custom operators may depend on the order of calls."""
        node = step.node
        is_custom = ops.is_foreign(node) and not ops.kind(node).startswith(facts.PURE_NAMESPACES)
        if ops.is_random(node) or is_custom or ops.kind(node) in ops.CONTROL_FLOW:
            if self._last_effect:
                step.after[self._last_effect] = None
            self._last_effect = step

    def _results(self) -> None:
        body, boundary = self._body, self._boundary
        for node, home in boundary.homes.items():
            if home in (Home.STATE, Home.UNPLANNED_STATE):
                self._latest[id(node.meta[compat.SPEC])].outlives_call = True
        results: Any = self._module.graph.output_node().args[0]
        for position, node in enumerate(results):
            specs = outgraph.specs(node) if isinstance(node, Node) else []
            value = self._latest[id(specs[0])] if specs else None
            body.results.append(value)
            if value is None:
                continue
            value.outlives_call = True
            if value.previous is None or value.original().producer:
                value.is_returned = True
                value.stands_apart |= position in boundary.copied_results
                if value.original().producer:
                    value.original().home = boundary.result_home
                    takers = [given for given in body.turns if _could_take(given, value)]
                    if takers and boundary.result_home is None:
                        body.last_taker[value] = takers[-1]
        _require_separating_copies(body)


def _could_take(given: Value, result: Value) -> bool:
    old, new = given.fake, result.fake
    return (old.dtype, old.dim()) == (new.dtype, new.dim()) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(old.shape, new.shape, strict=True)
    )


def _require_separating_copies(body: Body) -> None:
    """Keep one copy on each chain of copies from an input or an output to another output."""
    returned = list(dict.fromkeys(v for v in body.results if v and v.is_returned))
    claimed: dict[Value, list[tuple[int, int]]] = {v: [(0, v.nbytes)] for v in returned}
    # The largest first: it gets to keep its place, and the smaller one is copied.
    for result in sorted(returned, key=lambda value: -value.nbytes):
        pending: list[tuple[Value, int, int, Move | None]] = [(result, 0, result.nbytes, None)]
        while pending:
            value, start, end, best = pending.pop()
            if best is not None:
                taken = claimed.setdefault(value, [])
                outside = value.original().producer is None
                if outside or any(start < high and low < end for low, high in taken):
                    best.required = (
                        "an output would share storage with an input, a constant or state"
                        if outside
                        else "two outputs would share storage"
                    )
                    result.stands_apart = True
                    continue
                taken.append((start, end))
            if value.producer:
                for move in value.producer.moves:
                    low = max(start, move.target_offset)
                    high = min(end, move.target_offset + move.size)
                    if move.target is value and low < high:
                        # Keep the smallest copy; among equals, a plain view is the first to go.
                        gives_way = best is None or (
                            move.size == best.size and ops.kind(best.step.node) in ops.RESHAPES
                        )
                        keep = move if gives_way else best
                        shift = move.source_offset - move.target_offset
                        pending.append((move.source, low + shift, high + shift, keep))
