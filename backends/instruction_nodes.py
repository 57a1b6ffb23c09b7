"""From an instruction of a finished file back to the node that it came from."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

from executorch.exir import ExecutorchProgramManager
from torch.fx import GraphModule, Node

from unclone.backends import pte
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import facts, ops


def of_instructions(manager: ExecutorchProgramManager, method: pte.Method) -> dict[int, Node]:
    """Each instruction's node. They are matched by order, as numbering restarts in every body."""
    nodes = list(_in_emitted_order(manager.exported_program(method.name).graph_module))
    kinds = [facts.kind_of(*one.op.partition(".")[::2]) for one in method.instructions]
    matcher = difflib.SequenceMatcher(None, kinds, list(map(ops.kind, nodes)), autojunk=False)
    blocks = matcher.get_matching_blocks()
    return {at + n: nodes[first + n] for at, first, count in blocks for n in range(count)}


def _in_emitted_order(module: GraphModule) -> Iterator[Node]:
    for node in module.graph.nodes:
        if ops.kind(node) in bodies.KINDS:
            for body in bodies.ControlFlow(node, module).bodies:
                yield from _in_emitted_order(body)
        elif ops.schema(node):
            yield node


def delegates_by_blob(manager: ExecutorchProgramManager, method: str) -> dict[bytes, Any]:
    modules: Any = manager.exported_program(method).graph_module.modules()
    return {one.processed_bytes: one for one in modules if hasattr(one, "processed_bytes")}
