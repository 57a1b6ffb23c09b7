"""Finds the layers of programs: the weights that can be quantized, each with all its uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.fx_passes import state
from unclone.fx_passes.control_flow import bodies, recurrence
from unclone.fx_passes.core import expert_product, ops, origin, programs, shapes
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter
from unclone.fx_passes.core.values import KnownValues, digest

LINEAR, EMBEDDING, CONVOLUTION = "linear", "embedding", "convolution"


class Weighted(NamedTuple):
    """Where an operator takes its input and its weight."""

    role: str
    input: int
    weight: int
    # Whether the weight's first dimension is the input's, and its second the result's.
    is_transposed: bool = False
    # Whether it is a stack of experts. They are one layer, with the rows of all.
    is_stacked: bool = False

    def by_rows(self, weight: Tensor) -> Tensor:
        """With one row for each output channel or token. For no stack, it is its own inverse."""
        if self.is_stacked:
            return weight.flatten(0, -2)
        return weight.transpose(0, 1) if self.is_transposed else weight


WEIGHTED = {
    "linear": Weighted(LINEAR, 0, 1),
    "addmm": Weighted(LINEAR, 1, 2, True),
    expert_product.KIND: Weighted(LINEAR, 0, 2, is_stacked=True),
    "embedding": Weighted(EMBEDDING, 1, 0),
    **dict.fromkeys(("mm", "matmul"), Weighted(LINEAR, 0, 1, True)),
    **dict.fromkeys(("conv1d", "conv2d"), Weighted(CONVOLUTION, 0, 1)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), Weighted(CONVOLUTION, 0, 1, True)),
}


@dataclass(eq=False)
class Layer:
    role: str
    # By rows.
    weight: Tensor
    # Each method's name, with an operator in it that reads the weight.
    uses: list[tuple[str, Node]] = field(default_factory=list)
    # For each use, the node of the method's own graph that gives the weight.
    sources: list[Node] = field(default_factory=list)
    # The embedding that has this linear's weight, and the other way round.
    tied: Layer | None = None
    # Whether something else reads the weight too, so that the file holds it in float anyway.
    stays_stored: bool = False

    @cached_property
    def digest(self) -> str:
        return digest(self.weight)

    @property
    def width(self) -> int:
        """How many inputs one result is made of."""
        return self.weight.shape[1:].numel()

    @property
    def is_in_a_body(self) -> bool:
        pairs = zip(self.uses, self.sources, strict=True)
        return any(node.graph is not source.graph for (_, node), source in pairs)

    @property
    def takes_four_bits(self) -> bool:
        """A table in a loop or a branch is read by plain operators, which know only bytes."""
        return self.role == LINEAR or (self.role == EMBEDDING and not self.is_in_a_body)

    @property
    def origin(self) -> origin.Origin:
        return origin.of(self.uses[0][1])

    @property
    def name(self) -> str:
        return self.origin.module or self.origin.node

    @property
    def modules(self) -> list[str | None]:
        return [origin.of(node).module for _, node in self.uses]


def weighted(node: Node) -> Weighted | None:
    """How `node` takes a weight, if it is a plain layer of floats."""
    found = WEIGHTED.get(ops.kind(node))
    if found is None or len(node.args) <= max(found.input, found.weight):
        return None
    weight = shapes.value(weight_of(node))
    is_scaled = any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta"))
    fits = weight.dim() == 2 + found.is_stacked or found.role == CONVOLUTION
    is_usable = weight.is_floating_point() and shapes.is_static(weight) and weight.numel()
    return found if fits and is_usable and not is_scaled else None


def weight_of(node: Node) -> Node:
    return ops.nodes_in(node.args[WEIGHTED[ops.kind(node)].weight])[0]


def bias_of(node: Node) -> Node | None:
    """Of a `linear` or a convolution."""
    return ops.arguments(node)["bias"]


def known_values(method: ExportedProgram) -> KnownValues:
    return Rewriter(method, method.graph_module, Record(), Options()).known


def ancestors(node: Node) -> list[Node]:
    """`node`, and all that it is computed from."""
    return list(reachable([node], lambda one: one.all_input_nodes))


def with_recurrent_linears(method: ExportedProgram) -> ExportedProgram:
    """LSTM, GRU and RNN layers as loops of linear layers, which can then be quantized."""
    if not any(node.target in recurrence.CELLS for node in method.graph.nodes):
        return method
    return state.functionalize(method, prefers_loops=True)


def calls_with_bodies(module: GraphModule) -> list[bodies.ControlFlow]:
    """The loops and branches whose layers can be quantized. Those inside them cannot."""
    nodes = (node for node in module.graph.nodes if ops.kind(node) in bodies.ALL_KINDS)
    return [call for node in nodes if (call := bodies.ControlFlow(node, module)).is_editable]


def passed_operands(module: GraphModule) -> dict[Node, Node]:
    """For the inputs of those bodies that are the same in every turn, what is passed to them."""
    pairs = (call.operands_in(body) for call in calls_with_bodies(module) for body in call.bodies)
    return {formal: operand for own in pairs for formal, operand in own.items()}


def layer_weights(module: GraphModule) -> dict[Node, Node]:
    """Each weighted operator's weight. For a layer in a body, that is an operand of the call."""
    passed = passed_operands(module)
    weights = {node: weight_of(node) for node in programs.all_nodes(module) if weighted(node)}
    return {
        node: passed.get(weight, weight)
        for node, weight in weights.items()
        if node.graph is module.graph or weight in passed
    }


def find_layers(methods: Mapping[str, ExportedProgram]) -> list[Layer]:
    """Equal weights in one role are one layer, also across methods."""
    layers: dict[tuple[str, str], Layer] = {}
    passed = {name: passed_operands(method.graph_module) for name, method in methods.items()}
    for method, node, source, weight in _fixed_weights(methods):
        how = WEIGHTED[ops.kind(node)]
        rows = how.by_rows(weight).contiguous()
        # A scale for each single weight would save nothing, and torchao's operators fail on it.
        if rows.shape[1:].numel() == 1:
            continue
        new = Layer(how.role, rows)
        layer = layers.setdefault((new.digest, how.role), new)
        layer.uses.append((method, node))
        layer.stays_stored |= not _only_layers_read(source, passed[method])
        layer.sources.append(source)
    for (content, role), layer in layers.items():
        if role == LINEAR and (table := layers.get((content, EMBEDDING))):
            layer.tied, table.tied = table, layer
    return list(layers.values())


def _fixed_weights(
    methods: Mapping[str, ExportedProgram],
) -> Iterator[tuple[str, Node, Node, Tensor]]:
    """Each weighted operator whose weight is the same in every call, with its node and value."""
    known = {name: known_values(method) for name, method in methods.items()}
    # What one method writes is state in the others too.
    changing = {
        spec.target
        for name, method in methods.items()
        for node, spec, _ in programs.stored(method)
        if node not in known[name]
    }
    for name, method in methods.items():
        updated = {node for node, spec, _ in programs.stored(method) if spec.target in changing}
        for node, weight in layer_weights(method.graph_module).items():
            # What is constant as a whole, such as a table of positions, is computed at export.
            is_layer = node.users and (node.graph is not method.graph or node not in known[name])
            if is_layer and weight in known[name] and updated.isdisjoint(ancestors(weight)):
                yield name, node, weight, known[name].compute(weight)


def _only_layers_read(weight: Node, passed: Mapping[Node, Node]) -> bool:
    def leads_to_layers(node: Node) -> bool:
        return all(is_for_layers(node, user) for user in node.users)

    def is_for_layers(node: Node, user: Node) -> bool:
        if weighted(user):
            return weight_of(user) is node
        if ops.kind(user) in bodies.ALL_KINDS:
            formals = [formal for formal, operand in passed.items() if operand is node]
            return bool(formals) and all(map(leads_to_layers, formals))
        return len(user.all_input_nodes) == 1 and user.op != "output" and leads_to_layers(user)

    return all(leads_to_layers(node) for node in ancestors(weight) if node.op == "placeholder")
