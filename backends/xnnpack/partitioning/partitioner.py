"""An XNNPACK partitioner that leaves to the planner what is free there."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Callable, Iterable
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from unclone.backends.xnnpack import converts, own_operators
from unclone.backends.xnnpack.copy_config import PARTITIONER_CONFIGS, CopyConfig
from unclone.backends.xnnpack.guards import bad_neighbours, claims
from unclone.backends.xnnpack.guards.faults import why_wrong
from unclone.backends.xnnpack.guards.quantized_weights import mark_unpackable
from unclone.backends.xnnpack.partitioning import dynamic_sizes, linears, reasons
from unclone.backends.xnnpack.partitioning.delegate_calls import assign_calls
from unclone.fx_passes.copies.regions import Region
from unclone.fx_passes.core import alias, compat, facts, ops, origin, programs, quantization, shapes

Groups = list[list[Node]]
_LARGE_CAST = 8 << 10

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
    packed as a weight. What XNNPACK would get wrong stays outside, or goes into another call.
    So do the nodes of the exported program that `keep_portable` names.
    """

    def __init__(
        self, configs: list[Any] | None = None, *, keep_portable: Iterable[str] = (), **kwargs: Any
    ) -> None:
        isolates = not kwargs.get("per_op_mode", False)
        super().__init__(configs or PARTITIONER_CONFIGS, isolates_clones=isolates, **kwargs)
        self.keep_portable = frozenset(keep_portable)
        if configs is None:
            self.target_partitioner_configs |= own_operators.configs(**kwargs)

    @property
    def takes_own_operators(self) -> bool:
        configs = map(self.target_partitioner_configs.get, own_operators.configs())
        return all(one and one.enabled_precision_types for one in configs) and not self.per_op_mode

    def all_kept_whole(self, ep: ExportedProgram) -> list[compat.OpOverload]:
        """`ops_to_not_decompose` lists only those that it finds, in the ATen dialect."""
        return XnnpackPartitioner.ops_to_not_decompose(self, ep)[0]

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[compat.OpOverload], Callable[[Node], bool] | None]:
        mark_unpackable(ep)
        preserved, stock_takes = super().ops_to_not_decompose(ep)
        state = set(programs.updated_buffers(ep))

        def takes(node: Node) -> bool:
            # Control-flow bodies are not partitioned.
            if node.graph is not ep.graph:
                return False
            return _is_taken(node, stock_takes) and self._allows(node, state)

        nodes: list[Any] = list(programs.all_nodes(ep.graph_module))
        present = [node for node in nodes if node.target in preserved]
        may_add_more = any(map(_may_decompose_into_preserved, nodes))
        if may_add_more or not all(map(takes, present)):
            return preserved, takes
        # With nothing to ask node by node, ExecuTorch traces the program once less.
        return list(dict.fromkeys(node.target for node in present)), None

    def get_matched_nodes_from_configs(self, ep: ExportedProgram) -> list[list[Node]]:
        state, returned = set(programs.updated_buffers(ep)), _returned(ep)
        for node in filter(ops.schema, ep.graph.nodes):
            if origin.of(node).node in self.keep_portable:
                self._allows(node, state)
            elif format_target_name(node.target.__name__) not in self.target_partitioner_configs:
                origin.note_objection(node, reasons.without_a_config(node))
        intruders: set[Node] = set()

        def allows(node: Node) -> bool:
            if ops.kind(node) == "clone" and node not in returned:
                origin.note_objection(node, "a plain copy is no faster in a delegate")
                return False
            return node not in state and node not in intruders and self._allows(node, state)

        while True:
            groups, claimed = self._groups(ep, allows)
            found = {n: why for n, why in claims.intrusions(claimed) if n not in intruders}
            if not found:
                break
            for node, reason in found.items():
                origin.note_guard(node, f"{reason}, so it stays outside")
            intruders.update(found)
        wrong = bad_neighbours.softmaxes_over_nhwc(ep.graph, set().union(*groups))
        for node in wrong:
            origin.note_guard(node, "XNNPACK would take it over the channels, so it stays outside")
        return [group for group in groups if wrong.isdisjoint(group)]

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """A swappable weight stays an input. XNNPACK's weight cache would go by its name."""
        result = super().partition(exported_program)
        compat.keep_outputs_last(result.tagged_exported_program.graph_module)
        for node, spec in programs.inputs(result.tagged_exported_program).items():
            if programs.is_swappable(spec):
                node.meta.pop(compat.DELEGATION_TAG, None)
        return result

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        if self.per_op_mode:
            return super().generate_partitions(ep)
        groups = self.get_matched_nodes_from_configs(ep)
        apart = []
        for one, other, reason in bad_neighbours.bad_pairs(ep, set().union(*groups)):
            origin.note_guard(other, f"{reason}, so it goes into another delegate call")
            apart.append((one, other))
        try:
            calls = assign_calls(ep, groups, apart)
        except graphlib.CycleError:
            return self.generate_per_op_partitions(ep) if apart else super().generate_partitions(ep)
        loose = {group[0] for group in groups if len(group) == 1}
        trimmed = [_trim(call, loose) for call in calls]
        for node in loose.difference(*trimmed):
            origin.note_objection(node, "at a delegate's edge, it would be copied in or out")
        return [Partition(id=i, nodes=nodes) for i, nodes in enumerate(filter(None, trimmed))]

    def _groups(self, ep: ExportedProgram, allows: Callable[[Node], bool]) -> tuple[Groups, Groups]:
        """Disjoint groups, and those that the configs asked for, which may share weights."""
        claimed: Groups = []
        linears.unlabel_what_it_would_spoil(ep.graph)
        for node in ep.graph.nodes:
            node.meta.pop(compat.FUSED_QUANTIZATION, None)
        guarded = copy.copy(self)
        guarded.target_partitioner_configs = {
            target: _GuardedConfig(config, allows, claimed)
            for target, config in self.target_partitioner_configs.items()
        }
        groups = XnnpackPartitioner.get_matched_nodes_from_configs(guarded, ep)
        # Before 1.6, a config marks quantization as fused even if it turns the operator down.
        for node in set(ep.graph.nodes).difference(*(group for group in claimed if len(group) > 1)):
            node.meta.pop(compat.FUSED_QUANTIZATION, None)
        return groups, claimed

    def _allows(self, node: Node, state: set[Node]) -> bool:
        if node.op != "call_function":
            return True
        asked = origin.of(node).node in self.keep_portable
        if reason := "it is named in `keep_portable`" if asked else why_wrong(node, state):
            origin.note_guard(node, f"{reason}, so it stays outside the delegate as it is written")
        return not reason


def made_copy_aware(theirs: Any) -> Any:
    """Our partitioner with the settings of a stock one. A user's own partitioner is kept."""
    if type(theirs).__module__ != XnnpackPartitioner.__module__:
        return theirs
    ours = CopyAwarePartitioner(per_op_mode=theirs.per_op_mode)
    configs = dict(theirs.target_partitioner_configs)
    for target, config in ours.target_partitioner_configs.items():
        if isinstance(config, CopyConfig) and type(configs.get(target)) in ALL_PARTITIONER_CONFIGS:
            config.enabled_precision_types = configs[target].enabled_precision_types
            configs[target] = config
    if len(configs) == len(ALL_PARTITIONER_CONFIGS):
        configs = ours.target_partitioner_configs | configs
    ours.target_partitioner_configs = configs
    ours.delegation_spec = theirs.delegation_spec
    return ours


def _is_taken(node: Node, config_takes: Callable[[Node], bool]) -> bool:
    with dynamic_sizes.as_configs_take_them(node):
        if config_takes(node):
            return True
    origin.note_objection(node, reasons.of_a_config(node))
    return False


def _may_decompose_into_preserved(node: Node) -> bool:
    kind = ops.kind(node)
    is_unknown = ops.is_foreign(node) and not kind.startswith(facts.PURE_NAMESPACES)
    return is_unknown or kind.startswith(_COMPOSITES)


class _GuardedConfig:
    """Turns a node down before its config has tagged the quantization around it as fused."""

    def __init__(self, config: Any, allows: Callable[[Node], bool], claimed: Groups) -> None:
        self._config, self._allows, self._claimed = config, allows, claimed

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        is_taken = _is_taken(node, lambda node: self._config.check_constraints(node, ep))
        if not is_taken or not self._allows(node):
            return False
        members = self._config.get_node_and_deps(node, ep)
        refused = [member for member in members if not self._allows(member)]
        # An operator can do without its activation, unless a quantize follows that.
        is_quantized = any(map(quantization.takes_part, members))
        is_essential = any(ops.kind(one) not in bad_neighbours.FUSED_ACTIVATIONS for one in refused)
        if is_essential or (refused and is_quantized):
            origin.note_objection(node, f"it needs {ops.name(refused[0])}, which stays outside")
            return False
        return True

    def get_partition(self, node: Node, ep: ExportedProgram) -> list[Node]:
        self._claimed.append(list(filter(self._allows, self._config.get_partition(node, ep))))
        return self._claimed[-1]


def _returned(ep: ExportedProgram) -> set[Node]:
    """The values that reach the user. The planner may still find that other clones can go."""
    return {alias.root(node) for node in programs.user_outputs(ep) if isinstance(node, Node)}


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
    sources = (shapes.value(ops.first(node)) for node in movable)
    # Casts alone are worth a call only if they are large.
    casts = [node for node in nodes if ops.kind(node) == converts.KIND]
    are_small = all(converts.is_fence(n) or shapes.nbytes(n) < _LARGE_CAST for n in casts)
    only_moves = len(movable) + len(casts) == len(nodes) and are_small
    if only_moves and all(map(shapes.is_contiguous, sources)):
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
