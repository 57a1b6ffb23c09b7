"""From an operator inside a delegate back to the node that it came from."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.fx_passes.core import compat, ops

# One name for an operator in XNNPACK's profile and in a delegate's graph.
_FAMILIES = {
    "product": "conv|fullyconnected",
    "join": "^copy|concatenate",
    "mean": "^mean|globalavg",
    "pool": "pooling",
    "resize": "resize",
    "pad": "pad",
}
_MOVING = ("join", "transpose", "slice", "pad", "reshape")


def of_operators(delegate: Any, graph: xnn.XnnGraph) -> dict[xnn.Operator, Node]:
    """Each XNNPACK operator's node. One that the backend added gets its reader's or source's."""
    calls = [node for node in delegate.original_module.graph.nodes if ops.schema(node)]
    by_handle = {node.meta.get(compat.DEBUG_HANDLE): node for node in calls}
    found = {o: by_handle[o.debug_handle] for o in graph.operators if o.debug_handle in by_handle}
    readers = xnn.readers_of(graph.operators)
    for operator in reversed(graph.operators):
        for reader in (reader for reader in readers[operator.result] if reader in found):
            found.setdefault(operator, found[reader])
    writers: dict[xnn.XnnTensor, Node] = {}
    for operator in graph.operators:
        source = next((writers[t] for t in operator.operands if t in writers), calls[0])
        writers[operator.result] = found.setdefault(operator, source)
    return found


def of_profiled(delegate: Any, names: Sequence[str]) -> list[Node | None]:
    """The node for each name in XNNPACK's profile. It has only names, so they match by order."""
    nodes: list[Node | None] = [None] * len(names)
    graph = xnn.XnnGraph(delegate.processed_bytes)
    written = of_operators(delegate, graph)
    families = list(map(_family, names)), [_family(one.kind) for one in graph.operators]
    for ran, at, count in difflib.SequenceMatcher(None, *families, False).get_matching_blocks():
        nodes[ran : ran + count] = [written[one] for one in graph.operators[at : at + count]]
    return nodes


def only_moves(profiled_name: str) -> bool:
    return _family(profiled_name) in _MOVING


def _family(name: str) -> str:
    plain = re.sub(r"\(.*|static| ", "", name.lower())
    found = (family for family, pattern in _FAMILIES.items() if re.search(pattern, plain))
    return plain if plain == "convert" else next(found, plain)
