"""The one module that touches ExecuTorch's private names and knows what differs by version."""

from __future__ import annotations

import copy
import json
import operator
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unclone.fx_passes import versions

EXECUTORCH_VERSION = versions.installed("executorch")
TORCH_VERSION = versions.installed("torch")
versions.require_matching(EXECUTORCH_VERSION, TORCH_VERSION)

# isort: off
# First of all: loaded after the quantized kernels, 1.6 runs XNNPACK at half speed.
import executorch.runtime  # noqa: E402, F401

# isort: on
from executorch.exir import memory  # noqa: E402
from executorch.exir._serialize._flatbuffer import _flatc_decompile  # noqa: E402
from executorch.exir.passes.memory_planning_pass import MemoryPlanningPass  # noqa: E402
from executorch.exir.tensor import TensorSpec  # noqa: E402
from torch.export import ExportedProgram  # noqa: E402
from torch.export.graph_signature import InputSpec  # noqa: E402
from torch.fx import Graph, GraphModule, Node  # noqa: E402

_SINCE_1_6 = versions.series(EXECUTORCH_VERSION) >= (1, 6)

# Before 1.6, `index_put_` rejects negative indices and `accumulate`.
INDEX_PUT_IS_COMPLETE = _SINCE_1_6
# Before 1.6, the Python bindings give new storage even to an output that is an unplanned input.
BINDINGS_REDIRECT_RETURNED_INPUTS = not _SINCE_1_6
# Before 1.6, torch cannot functionalize a tensor literal inside a control-flow body.
BODIES_MAY_HOLD_LITERALS = _SINCE_1_6


def execute(method: Any, inputs: Sequence[Any], clone_outputs: bool) -> list[Any]:
    """Call a runtime method. Without `clone_outputs`, results point into its memory."""
    if _SINCE_1_6:
        return list(method.execute(inputs, clone_outputs=clone_outputs))
    return list(method._method(inputs, clone_outputs=clone_outputs))


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """A program whose graph, signature and tables can be edited. Weights are shared."""
    duplicate = copy.copy(program)
    duplicate._graph_module = _copy_module(program.graph_module)
    duplicate._graph_signature = copy.deepcopy(program.graph_signature)
    duplicate._state_dict = dict(program.state_dict)
    duplicate._constants = dict(program.constants)
    duplicate._module_call_graph = copy.deepcopy(program.module_call_graph)
    return duplicate


def _copy_module(module: GraphModule) -> GraphModule:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # fx renames what shadows a builtin, such as `input`; the signature does not.
        copies[node].name = node.name
    attributes = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    for name, attribute in attributes.items():
        if isinstance(attribute, GraphModule):
            attributes[name] = _copy_module(attribute)
    duplicate = GraphModule(attributes, graph)
    duplicate.meta.update(module.meta)
    return duplicate


def uses_dim_order(program: ExportedProgram) -> bool:
    """False for an Edge program made with `_skip_dim_order`."""
    return bool(getattr(program.verifier(), "use_dim_order", True))


def is_lifted_scalar(spec: InputSpec) -> bool:
    """`to_edge` turns the numbers in a program into buffers."""
    return str(spec.target).startswith("_lifted_tensor_constant")


def delegate_scratch(node: Node) -> list[TensorSpec]:
    return list(memory.delegate_scratch_specs(node)) if _SINCE_1_6 else []


def bind_allocations(planner: MemoryPlanningPass, module: GraphModule) -> None:
    """Give each `alloc` node the spec of the result that it holds."""
    planner._set_alloc_node_spec(module)


def read_flatbuffer(schema: bytes, data: bytes) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        schema_path, data_path = Path(folder, "schema.fbs"), Path(folder, "data.bin")
        schema_path.write_bytes(schema)
        data_path.write_bytes(data)
        _flatc_decompile(
            folder, str(schema_path), str(data_path), ["--raw-binary", "--defaults-json"]
        )
        text = Path(folder, "data.json").read_text()
    # flatc spells infinities and NaN in a way that JSON readers do not take.
    return json.loads(re.sub(r"(?<=: )-?(inf|nan)\b", "null", text))
