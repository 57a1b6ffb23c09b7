"""The partitioner configs that lower a kept clone to an XNNPACK copy node."""

from __future__ import annotations

from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import XNNPartitionerConfig
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.xnnpack.guards.faults import MOST_DIMS
from unclone.backends.xnnpack.own_operators import SingleNodeConfig
from unclone.backends.xnnpack.partitioning.weight_only import WeightOnlyLinearConfig
from unclone.fx_passes.core import alias, facts, ops, shapes

_DELEGATED = {config.target_name for config in ALL_PARTITIONER_CONFIGS}
DELEGATED_KINDS = frozenset(facts.kind_of(f"aten::{name.split('.')[0]}") for name in _DELEGATED)


class CopyConfig(SingleNodeConfig):
    """Takes a clone that keeps its dim order, if XNNPACK can copy its dtype and rank.

    The backend removes every clone that does not lead straight from a delegate's input to its
    output, and then refuses the repeated or forwarded output. So the source must be certain to
    lie outside the partition, unless the partitioner sees to that (`isolates_clones`).
    """

    target_name = "_clone_dim_order.default"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._isolated = kwargs.get("isolates_clones", False)

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        source = ops.first(node)
        old, new = shapes.value(source), shapes.value(node)
        if old.dim() > MOST_DIMS or not self.check_common_constraints(node, ep):
            return False
        if not shapes.same_sizes(old.stride(), new.stride()):
            return False
        if shapes.dim_order(old) not in (list(range(old.dim())), shapes.CHANNELS_LAST):
            return False
        source = alias.before(source, ["getitem"])
        if self._isolated or source.op == "placeholder":
            return True
        return format_target_name(source.target.__name__) not in _DELEGATED  # type: ignore[union-attr]


class AtenCopyConfig(CopyConfig):
    """The same for programs made with `_skip_dim_order`."""

    target_name = "clone.default"


_OURS = [CopyConfig, AtenCopyConfig, WeightOnlyLinearConfig]

# ExecuTorch's configs with ours in place of its own for clones and linears.
PARTITIONER_CONFIGS: list[type[XNNPartitionerConfig]] = _OURS + [
    config
    for config in ALL_PARTITIONER_CONFIGS
    if config.target_name not in {ours.target_name for ours in _OURS}
]
