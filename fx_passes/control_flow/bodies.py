"""Edits the operands that a branch or a loop hands to its bodies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from unclone.fx_passes.core import ops, origin, shapes

KINDS = ("cond", "map_impl", "scan")
# A `while_loop` is rewritten before the stages that take the others.
ALL_KINDS = (*KINDS, "while_loop")


class ControlFlow:
    """One `cond`, `map`, `scan` or `while_loop` call.

    A body's inputs are the carried values, a slice of each sequence, then the fixed operands.
    """

    def __init__(self, node: Node, module: GraphModule) -> None:
        self.node = node
        self._holders = [n for n in ops.nodes_in(node.args) if n.op == "get_attr"]
        self._module = module
        kind = ops.kind(node)
        self._sequences_at = {"scan": 2, "map_impl": 1}.get(kind)
        self._carries_at = {"scan": 1, "while_loop": 2}.get(kind)
        self.carries = len(self._listed(self._carries_at)) if self._carries_at else 0

    @property
    def bodies(self) -> list[GraphModule]:
        return [getattr(self._module, str(holder.target)) for holder in self._holders]

    @property
    def has_own_bodies(self) -> bool:
        """Whether no other call shares them."""
        holders = self._module.graph.find_nodes(op="get_attr")
        names = {holder.target for holder in self._holders}
        uses = sum(len(holder.users) for holder in holders if holder.target in names)
        return uses == len(names) == len(self._holders) and not self.node.kwargs

    @property
    def is_editable(self) -> bool:
        """Whether its bodies are its own, and none writes in place."""
        is_pure = not any(ops.written(n) for body in self.bodies for n in body.graph.nodes)
        are_nodes = all(isinstance(n, Node) for n in self._listed(-1))
        return self.has_own_bodies and is_pure and are_nodes

    def _listed(self, position: int) -> list[Node]:
        return list(self.node.args[position])  # type: ignore[arg-type]

    @property
    def sequences(self) -> list[Node]:
        return self._listed(self._sequences_at) if self._sequences_at else []

    @property
    def operands(self) -> list[Node]:
        return self._listed(-1)

    def slices_in(self, body: GraphModule) -> dict[Node, Node]:
        return dict(zip(inputs(body)[self.carries :], self.sequences, strict=False))

    def operands_in(self, body: GraphModule) -> dict[Node, Node]:
        first = self.carries + len(self.sequences)
        return dict(zip(inputs(body)[first:], self.operands, strict=True))

    def lay_out_inputs_as_given(self, body: GraphModule) -> list[Node]:
        """Give the body's inputs the layout of what is passed, and return those that changed.

        Export may have traced the body with a view, where the file passes a copy of that view.
        With the view's strides, a kernel or a delegate would read the copy in the wrong order.
        """
        carried = self._listed(self._carries_at) if self._carries_at else []
        passed = dict(zip(inputs(body), carried, strict=False)) | self.operands_in(body)
        changed = []
        for formal in filter(shapes.is_tensor, passed):
            old, given = shapes.value(formal), shapes.value(passed[formal])
            order = shapes.dim_order(given) if shapes.is_standard(given) else [*range(old.dim())]
            if not shapes.is_dense(old, order):
                formal.meta["val"] = shapes.fake_like(old, old.shape, order)
                changed.append(formal)
        return changed

    def set_body(self, position: int, body: GraphModule) -> None:
        setattr(self._module, str(self._holders[position].target), body)

    def add_operand(self, operand: Node) -> int:
        """Pass `operand` to every body, and return its position among a body's inputs."""
        first = self.carries + len(self.sequences)
        if operand not in self.operands:
            for body in self.bodies:
                _add_input(body, len(inputs(body)), operand)
            self._set(-1, [*self.operands, operand])
        return first + self.operands.index(operand)

    def add_sequence(self, sequence: Node, model: Node) -> Node:
        """Loop over `sequence` too, and return the body's new input, shaped like `model`."""
        assert self._sequences_at
        added = _add_input(self.bodies[0], self.carries + len(self.sequences), model)
        self._set(self._sequences_at, [*self.sequences, sequence])
        return added

    def drop_unused(self) -> None:
        columns = list(zip(*map(inputs, self.bodies), strict=True))[self.carries :]
        is_used = [any(formal.users for formal in column) for column in columns]
        count = len(self.sequences)
        # A loop counts its turns by its first sequence.
        if count and not any(is_used[:count]):
            is_used[0] = True
        given = list(zip([*self.sequences, *self.operands], is_used, strict=True))
        self._set(-1, [node for node, used in given[count:] if used])
        if self._sequences_at:
            self._set(self._sequences_at, [node for node, used in given[:count] if used])
        for column, used in zip(columns, is_used, strict=True):
            if not used:
                for formal in column:
                    formal.graph.erase_node(formal)
        for body in self.bodies:
            body.recompile()

    def _set(self, position: int, nodes: list[Node]) -> None:
        position %= len(self.node.args)
        is_list = isinstance(self.node.args[position], list)
        self.node.update_arg(position, nodes if is_list else tuple(nodes))


def redirect(call: Node, function: Callable[..., Any], *args: Any) -> None:
    """Have a loop call a Python function instead, which the next trace turns into operators."""
    holders = [node for node in call.all_input_nodes if node.op == "get_attr"]
    call.target, call.args, call.kwargs = function, args, {}
    for holder in holders:
        if not holder.users:
            call.graph.erase_node(holder)


def inputs(body: GraphModule) -> list[Node]:
    return [node for node in body.graph.nodes if node.op == "placeholder"]


def _add_input(body: GraphModule, position: int, model: Node) -> Node:
    nodes = list(body.graph.nodes)
    with body.graph.inserting_before(nodes[position]):
        added = body.graph.placeholder(f"given_{model.name}")
    added.target, added.meta["val"] = added.name, model.meta["val"]
    origin.inherit(added, model)
    return added
