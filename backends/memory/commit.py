"""Writes a plan into the graph: sets the order and addresses, and removes the needless copies."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node
from torch.fx.node import map_aggregate

from unclone.backends.memory import outgraph
from unclone.backends.memory.legalize import normalize
from unclone.backends.memory.model import Home, Move, Step, Value
from unclone.backends.memory.moves import is_interchangeable
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.backends.memory.plan import Plan
from unclone.backends.memory.sharing import Storage
from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.facts import Copy

Address = tuple[int, int]


def commit(plan: Plan, addresses: Mapping[Storage, Address]) -> None:
    _Writer(plan, dict(addresses)).write()


def _size_loop_results(step: Step) -> None:
    """Give a loop's results their run-time sizes. The runtime would leave them at their largest."""
    add, carries = Inserter(step.node), sum(len(body.carries) for body in step.bodies)
    given = [
        (node, dim, size)
        for node in filter(shapes.is_tensor, step.node.all_input_nodes)
        for dim, size in enumerate(shapes.value(node).shape)
    ]

    def at_run_time(size: shapes.Size) -> int | Node:
        if isinstance(size, int):
            return size
        for node, dim, other in given:
            if shapes.equal(size, other):
                return add.size(node, dim)
        raise UncloneError(
            f"Cannot lower {origin.describe(step.node)}: a result has a dynamic size that none of "
            "the loop's operands has. Reshape that result after the loop instead."
        )

    for position, result in enumerate(step.results):
        if not all(isinstance(size, int) for size in result.fake.shape[position >= carries :]):
            shape = result.fake.shape
            if position < carries and shapes.is_data_dependent(result.fake):
                # A carry keeps its shape, though a trace may give its size a new symbol.
                shape = shapes.value(ops.nodes_in(step.node.args[1])[position]).shape
            sizes = list(map(at_run_time, shape))
            out = add.alloc(result.fake, result.spec)
            add.raw(aten.empty.out, [sizes], {"out": out}, result.fake, result.spec)


class _Writer:
    def __init__(self, plan: Plan, addresses: dict[Storage, Address]) -> None:
        self._plan = plan
        self._sharing = plan.sharing
        self._addresses = addresses
        self._module = plan.sharing.body.module
        self._graph = self._module.graph
        self._output = self._graph.output_node()

    def write(self) -> None:
        for value in self._sharing.body.values:
            if self._has_address(value) and not value.previous:
                value.spec.mem_id, value.spec.mem_offset = self._address(value)
                value.spec.lifetime = list(self._sharing.life[value])
        for node in self._graph.find_nodes(op="get_attr"):
            self._output.prepend(node)
        for step in self._sharing.schedule:
            for node in (*step.before_nodes, step.node, *step.after_nodes):
                self._output.prepend(node)
            self._write_step(step)
        self._point_outputs_at_inputs()
        self._output.meta[compat.SPEC] = map_aggregate(
            self._output.args[0], lambda n: n.meta.get(compat.SPEC) if isinstance(n, Node) else None
        )
        self._module.recompile()

    def _has_address(self, value: Value) -> bool:
        return self._sharing.storage[value] in self._addresses

    def _address(self, value: Value, offset: int = 0) -> Address:
        mem_id, base = self._addresses[self._sharing.storage[value]]
        return mem_id, base + self._sharing.offset[value] + offset

    def _write_step(self, step: Step) -> None:
        for inner in self._plan.nested.get(step, ()):
            body = inner.sharing.body
            # A branch's results and a loop's carries lie where the step's own results do.
            returned = [
                v if v and v.original().home is Home.BRANCH_RESULT else None for v in body.results
            ]
            for result, own in zip(step.results, body.carries or returned, strict=False):
                if own:
                    self._addresses[inner.sharing.storage[own]] = self._address(result)
            _Writer(inner, self._addresses).write()
        if ops.kind(step.node) in ("scan", "map_impl"):
            _size_loop_results(step)
        if any(move.is_by_address or self._sharing.is_elided(move) for move in step.moves):
            self._replace_moves(step)
            return
        in_place = self._sharing.reused(step)
        if ops.kind(step.node) == "index_put" and not normalize.why_not_index_put_(step.node):
            self._put_in_place(step, in_place is step.reads[0])
            return
        for value in step.results:
            self._point_result(step, value)

    def _unplanned_anchor(self, value: Value) -> Value | None:
        anchor = self._sharing.storage[value].anchor
        unplanned = anchor and anchor.home and not anchor.home.is_planned
        return anchor if unplanned and anchor is not value.original() else None

    def _point_result(self, step: Step, value: Value) -> None:
        """Have an instruction write into unplanned memory, whose address only the runtime knows."""
        anchor = self._unplanned_anchor(value)
        if anchor is None or value.previous:
            return
        assert anchor.node is not None
        if not is_interchangeable(anchor, value):
            sizes = step.moves[0].view_sizes if step.moves else shapes.view_sizes(value.fake.shape)
            assert sizes is not None
            first = next(iter(step.before_nodes), step.node)
            Inserter(first, step.node).view(anchor.node, sizes, value.fake, value.spec)
            return
        # The emitter makes one runtime tensor for each spec.
        for node in (*step.before_nodes, step.node, *step.after_nodes):
            node.meta[compat.SPEC] = map_aggregate(
                node.meta[compat.SPEC], lambda spec: anchor.spec if spec is value.spec else spec
            )

    def _put_in_place(self, step: Step, in_place: bool) -> None:
        """Use `index_put_`. Even with a clone before it, it is faster than `index_put.out`."""
        node, add = step.node, Inserter(step.node)
        base, indices, values, accumulate, out = ops.arguments(node).values()
        if not in_place:
            self._point_result(step, step.results[0])
            base = add.copy_into(base, out)
        node.target, node.kwargs = aten.index_put_.default, {}
        node.args = (base, indices, values, accumulate)
        node.meta[compat.SPEC] = base.meta[compat.SPEC]
        if in_place:
            self._graph.erase_node(out)

    def _replace_moves(self, step: Step) -> None:
        add = Inserter(step.node)
        kind = ops.kind(step.node)
        sources = outgraph.operands(step.node)
        sources = sources[-1:] if kind in ("copy", "copy_") else sources
        if ops.facts_of(step.node).copy is Copy.JOIN:
            for move, piece in zip(step.moves, sources, strict=False):
                if move.size and not self._sharing.is_elided(move):
                    add.copy_into(piece, self._window(add, move.target, move.target_offset, move))
            replacements = {step.results[0]: self._replacement(add, step.moves[0], sources[0])}
        else:
            replacements = {m.target: self._moved(add, m, sources[0]) for m in step.moves}
        for value, new in replacements.items():
            old = step.node if len(step.results) == 1 and not step.after_nodes else value.node
            if old is not None:
                old.replace_all_uses_with(new)
            value.node = new
        for node in (*step.after_nodes, step.node, *step.before_nodes):
            self._graph.erase_node(node)

    def _moved(self, add: Inserter, move: Move, source: Node) -> Node:
        if self._sharing.is_elided(move) or not move.size:
            return self._replacement(add, move, source)
        window = self._window(add, move.source, move.source_offset, move)
        return add.copy_into(window, add.alloc(move.target.fake, move.target.spec))

    def _window(self, add: Inserter, whole: Value, offset: int, move: Move) -> Node:
        """The part of a split or concatenated tensor that one piece fills."""
        piece = move.target if whole is move.source else move.source
        spec = outgraph.new_spec(piece.fake, piece.spec.dim_order)
        spec.mem_id, spec.mem_offset = self._address(whole, offset)
        return add.alloc(piece.fake, spec)

    def _replacement(self, add: Inserter, move: Move, source: Node) -> Node:
        """A node for the move's target, whose bytes are already in place."""
        target = move.target
        if move.step.is_write_back or (
            len(move.step.moves) == 1 and is_interchangeable(move.source, target)
        ):
            return source
        if self._has_address(target) and shapes.is_static(target.fake):
            return add.alloc(target.fake, target.spec)
        assert move.view_sizes is not None
        view = add.view(source, move.view_sizes, target.fake, target.spec)
        if move.cut_sizes is None:
            return view
        # This kernel only sets its result's sizes.
        return add.raw(aten.empty.out, [move.cut_sizes], {"out": view}, target.fake, target.spec)

    def _point_outputs_at_inputs(self) -> None:
        """Give an output that is an unplanned input a tensor of its own.

        Callers and the Python bindings assign memory to every unplanned output, which would
        otherwise cut the input off from its data.
        """
        inputs = {
            id(value.spec)
            for value in self._sharing.body.values
            if value.producer is None and value.home in (Home.CALLER, Home.READ_ONLY)
            if not value.spec.const
        }
        results = list(self._output.args[0])  # type: ignore[arg-type]
        for position, node in enumerate(results):
            if isinstance(node, Node) and id(node.meta.get(compat.SPEC)) in inputs:
                add, fake = Inserter(self._output, node), shapes.value(node)
                sizes = shapes.view_sizes(fake.shape) or add.sizes(node)
                spec = outgraph.new_spec(fake, outgraph.label(node))
                results[position] = add.view(node, sizes, fake, spec)
        self._output.args = (tuple(results),)
