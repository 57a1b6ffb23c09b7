"""The label that says which module or function a decomposed node came from.

A backend may match nodes by that label, and not by what they compute. Such nodes must either stay
as they are or lose it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from unclone.fx_passes.core import compat, ops

# Classes of modules, and functions.
Sources = Collection[Any]
LINEARS = (torch.nn.Linear, torch.nn.functional.linear)


def _is_among(kind: Any, sources: Sources) -> bool:
    """A module's class may be given by its full name."""
    return any(kind in (source, f"{source.__module__}.{source.__name__}") for source in sources)


def label(node: Node, sources: Sources) -> str | None:
    """What the nodes of one decomposed call of these sources have in common."""
    if not sources or not ops.is_edge(node):
        return None
    if any(ops.kind(node) == source.__name__ for source in sources):
        return None  # It has stayed whole.
    if stack := node.meta.get(compat.SOURCE_FUNCTIONS):
        name, kind = stack[-1]
    else:
        name, kind = [(None, None), *(node.meta.get(compat.MODULES) or {}).values()][-1]
    return name if _is_among(kind, sources) else None


def unlabel(graph: Graph, changed: Iterable[Node], sources: Sources) -> None:
    """Turn the calls that `changed` belong to into ordinary operators."""
    labels = {label(node, sources) for node in changed} - {None}
    if not labels:
        return
    for node in graph.nodes:
        if label(node, sources) in labels:
            node.meta.pop(compat.SOURCE_FUNCTIONS, None)
            modules = (node.meta.get(compat.MODULES) or {}).items()
            node.meta[compat.MODULES] = {
                key: entry for key, entry in modules if not _is_among(entry[1], sources)
            }
