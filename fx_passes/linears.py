"""XNNPACK rebuilds a decomposed `linear` from its nodes' source labels, not from what they compute.

So such nodes must either stay as they are or lose the label.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from unclone.fx_passes import ops

_FUNCTIONS = (torch.nn.Linear, torch.nn.functional.linear)
_CLASS = "torch.nn.modules.linear.Linear"


def _label(node: Node) -> str | None:
    if not ops.is_edge(node) or ops.kind(node) == "linear":
        return None
    if stack := node.meta.get("source_fn_stack"):
        return stack[-1][0] if stack[-1][1] in _FUNCTIONS else None
    if modules := node.meta.get("nn_module_stack"):
        path, kind = list(modules.values())[-1]
        return path if kind in (_CLASS, torch.nn.Linear) else None
    return None


def is_part_of_linear(node: Node) -> bool:
    return _label(node) is not None


def unlabel(graph: Graph, changed: list[Node]) -> None:
    """Turn the linears that `changed` belong to into ordinary matrix products."""
    labels = {_label(node) for node in changed} - {None}
    for node in graph.nodes if labels else ():
        if _label(node) in labels:
            node.meta.pop("source_fn_stack", None)
            modules = node.meta.get("nn_module_stack") or {}
            node.meta["nn_module_stack"] = {
                key: entry
                for key, entry in modules.items()
                if entry[1] not in (_CLASS, *_FUNCTIONS)
            }
