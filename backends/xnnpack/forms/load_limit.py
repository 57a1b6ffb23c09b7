"""Stops a rewrite from joining two delegate calls if that would raise the peak memory.

A delegate holds its weights twice while it loads, so the heaviest call sets the peak.
"""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Graph, Node

from unclone.backends.xnnpack.partitioning import delegate_calls
from unclone.fx_passes.core import ops

_NORMS = ("native_layer_norm", "native_group_norm", "_native_batch_norm_legit")


class LoadLimit:
    """Norms and the given `gathers` cut a graph into sections, each with its weights."""

    def __init__(self, graph: Graph, gathers: Collection[Node] = ()) -> None:
        self._weights, self._cuts = [0], {}
        for node in graph.nodes:
            if ops.kind(node) in _NORMS or node in gathers:
                self._cuts[node] = len(self._weights)
                self._weights.append(0)
            else:
                self._weights[-1] += delegate_calls.packed_bytes(node)
        self._limit = max(delegate_calls.LIGHT_CALL, *self._weights)

    def joins_at(self, node: Node) -> bool:
        """Join the sections around `node`, unless they would be the largest. Ask in order."""
        after = self._cuts[node]
        joined = self._weights[after - 1] + self._weights[after]
        if joined <= self._limit:
            self._weights[after] = joined
        return joined <= self._limit
