"""XNNPACK's backend rebuilds a decomposed `linear` from its labels, whatever it computes."""

from __future__ import annotations

from torch.fx import Graph, Node

from unclone.fx_passes.core import labels, ops, origin


def is_part_of_linear(node: Node) -> bool:
    return labels.label(node, labels.LINEARS) is not None


def unlabel_what_it_would_spoil(graph: Graph) -> None:
    """Unlabel a linear that must stay portable, or has a `bmm`: the backend would drop its bias."""
    spoilt = [node for node in graph.nodes if ops.kind(node) == "bmm" or origin.guard_of(node)]
    labels.unlabel(graph, spoilt, labels.LINEARS)
