"""From an instruction, or an operator inside a delegate, back to the node that it came from."""

from __future__ import annotations

from typing import Any

from executorch.exir import ExecutorchProgramManager
from torch.fx import Node

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.fx_passes.core import compat, ops, programs


def of_instructions(manager: ExecutorchProgramManager, method: str) -> dict[int, Node]:
    nodes = programs.all_nodes(manager.exported_program(method).graph_module)
    by_handle = {node.meta.get(compat.DEBUG_HANDLE): node for node in nodes if ops.schema(node)}
    handles = manager.debug_handle_map.get(method, {}).items()
    return {int(at): by_handle[h] for at, h in handles if isinstance(h, int) and h in by_handle}


def delegates_by_blob(manager: ExecutorchProgramManager, method: str) -> dict[bytes, Any]:
    modules: Any = manager.exported_program(method).graph_module.modules()
    return {one.processed_bytes: one for one in modules if hasattr(one, "processed_bytes")}


def of_operators(delegate: Any, graph: xnn.Graph) -> dict[xnn.Operator, Node]:
    """What the backend added, such as a change of layout, goes with its reader or its source."""
    calls = [node for node in delegate.original_module.graph.nodes if ops.schema(node)]
    by_handle = {node.meta.get(compat.DEBUG_HANDLE): node for node in calls}
    found = {o: by_handle[o.debug_handle] for o in graph.operators if o.debug_handle in by_handle}
    readers = xnn.readers_of(graph.operators)
    for operator in reversed(graph.operators):
        for reader in (reader for reader in readers[operator.result] if reader in found):
            found.setdefault(operator, found[reader])
    writers: dict[xnn.Tensor, Node] = {}
    for operator in graph.operators:
        source = next((writers[t] for t in operator.operands if t in writers), calls[0])
        writers[operator.result] = found.setdefault(operator, source)
    return found
