"""An XNNPACK partitioner that leaves to the planner what is free there."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from unclone.backends.copy_config import PARTITIONER_CONFIGS
from unclone.backends.stages import assign_stages
from unclone.backends.xnnpack_faults import without_faults
from unclone.fx_passes import ops, origin, shapes
from unclone.fx_passes.alias import write_backs
from unclone.fx_passes.regions import Region

# Operators that decompose into ones that XNNPACK wants to see whole.
_COMPOSITES = (
    "lstm",
    "gru",
    "rnn",
    "max_pool1d",
    "celu",
    "selu",
    "upsample",
    "_native_multi",
    "_transformer",
)


class CopyAwarePartitioner(XnnpackPartitioner):
    """`XnnpackPartitioner` with our clone configs. It takes the same arguments.

    A returned clone becomes a copy node. Views at a delegate's edge stay outside, where they cost
    nothing. A read of state is not fused with what follows the state's update. State is never
    packed as a weight. What XNNPACK would get wrong stays outside.
    """

    def __init__(self, configs: list[Any] | None = None, **kwargs: Any) -> None:
        isolates = not kwargs.get("per_op_mode", False)
        super().__init__(configs or PARTITIONER_CONFIGS, isolates_clones=isolates, **kwargs)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[torch._ops.OpOverload], Callable[[Node], bool] | None]:
        preserved, stock_takes = super().ops_to_not_decompose(ep)
        state = _state(ep)

        def takes(node: Node) -> bool:
            # Control-flow bodies are not partitioned.
            fixed_weights = state.isdisjoint(ops.nodes_in(node.args[1:]))
            return node.graph is ep.graph and fixed_weights and stock_takes(node)

        nodes = [n for module in origin.graph_modules(ep.graph_module) for n in module.graph.nodes]
        present = [node for node in nodes if node.target in preserved]
        may_add_more = any(ops.is_foreign(n) or ops.kind(n).startswith(_COMPOSITES) for n in nodes)
        if may_add_more or not all(map(takes, present)):
            return preserved, takes
        # With nothing to ask node by node, ExecuTorch traces the program once less.
        return list(dict.fromkeys(node.target for node in present)), None

    def get_matched_nodes_from_configs(self, ep: ExportedProgram) -> list[list[Node]]:
        state, returned = _state(ep), set(_returned(ep))
        wanted = [
            group
            for group in super().get_matched_nodes_from_configs(ep)
            if state.isdisjoint(group) and (ops.kind(group[0]) != "clone" or group[0] in returned)
        ]
        return without_faults(ep.graph, wanted)

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        if self.per_op_mode:
            return super().generate_partitions(ep)
        groups = self.get_matched_nodes_from_configs(ep)
        try:
            stages = assign_stages(ep.graph, groups)
        except graphlib.CycleError:
            return super().generate_partitions(ep)
        loose = {group[0] for group in groups if len(group) == 1}
        trimmed = [_trim(stage, loose) for stage in stages]
        return [Partition(id=i, nodes=nodes) for i, nodes in enumerate(filter(None, trimmed))]


def _state(ep: ExportedProgram) -> set[Node]:
    buffers = ep.graph_signature.inputs_to_buffers
    return {node for node in write_backs(ep.graph, ep.graph_signature) if node.name in buffers}


def _returned(ep: ExportedProgram) -> Iterator[Node]:
    """The values that reach the user. The planner may still find that other clones can go."""
    results = ep.graph.output_node().args[0]
    for spec, node in zip(ep.graph_signature.output_specs, results, strict=True):
        if isinstance(node, Node) and spec.kind.name == "USER_OUTPUT":
            while ops.kind(node) == "view":
                node = ops.first(node)
            yield node


def _is_free_outside(node: Node) -> bool:
    source = shapes.value(ops.first(node))
    if not shapes.is_contiguous(source):
        return False
    if ops.kind(node) != "slice":
        return True
    region = Region.whole(source.shape).through(node)
    return region is not None and region.is_contiguous()


def _trim(nodes: list[Node], loose: set[Node]) -> list[Node]:
    """Drop the views and slices that a delegate would copy on their way in or out."""
    members = dict.fromkeys(nodes)
    movable = [n for n in nodes if n in loose and ops.kind(n) in ("view", "unsqueeze", "slice")]
    if len(movable) == len(nodes) and all(
        shapes.is_contiguous(shapes.value(ops.first(n))) for n in nodes
    ):
        return []
    movable = list(filter(_is_free_outside, movable))
    for node in movable:
        if ops.first(node) not in members:
            del members[node]
    for node in reversed(movable):
        leaves = members.keys().isdisjoint(node.users)
        if node in members and leaves and ops.kind(node) != "slice":
            del members[node]
    return list(members)
