"""The one module that touches ExecuTorch's private names and knows what differs by version."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from unclone.fx_passes import versions

EXECUTORCH_VERSION = versions.installed("executorch")
TORCH_VERSION = versions.installed("torch")
versions.require_matching(EXECUTORCH_VERSION, TORCH_VERSION)

# isort: off
# First of all: loaded after the quantized kernels, 1.6 runs XNNPACK at half speed.
import executorch.runtime  # noqa: E402, F401

# isort: on
from executorch.exir import EdgeCompileConfig, memory  # noqa: E402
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
# Before 1.6, XNNPACK's backend computes every GELU with `erf`.
XNNPACK_KNOWS_TANH_GELU = _SINCE_1_6
# Before 1.6, it reads ELU's `alpha` from an argument that export leaves out when it is 1.
XNNPACK_KNOWS_DEFAULT_ELU = _SINCE_1_6
# Before 1.6, it names the weights of a folded norm after those that it came from.
XNNPACK_FOLDS_SHARED_NORMS = _SINCE_1_6
# Before 1.6, for a dynamically quantized convolution it turns the delegate's input into NHWC.
XNNPACK_CONVERTS_QUANTIZED_INPUTS_LOCALLY = _SINCE_1_6
# Before 1.6, for a weight that is a view it stores the start of the viewed tensor.
XNNPACK_STORES_VIEWS = _SINCE_1_6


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


def without_verifier(config: EdgeCompileConfig | None) -> EdgeCompileConfig:
    return dataclasses.replace(config or EdgeCompileConfig(), _check_ir_validity=False)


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
