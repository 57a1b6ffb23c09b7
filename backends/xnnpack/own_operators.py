"""Operators of our own, for XNNPACK nodes that the runtime has but the backend never writes.

torch and the backend each gain an entry for such an operator when it is first used. Nothing that
they had changes, and no `.pte` holds one outside a delegate.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.operators.quant_params import QuantParams
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes

_CONVERT, _MATMUL = "xnnpack_convert", "xnnpack_matmul"
CONVERT = f"unclone::{_CONVERT}"


def convert() -> Any:
    """A cast between float32 and float16 or int8. It rounds to the nearest value.

    `converts.py` says what it means without a change of dtype. An int8 tensor must be an input or
    an output of the delegate, and must not lie as NHWC.
    """
    return _registered(_CONVERT, "Tensor x, ScalarType dtype", _converted, _ConvertSerializer)


def matmul() -> Any:
    """A batched product that broadcasts. Its operands must not lie as NHWC in the delegate."""
    return _registered(_MATMUL, "Tensor left, Tensor right", torch.matmul, _MatmulSerializer)


def configs(**settings: Any) -> dict[str, XNNPartitionerConfig]:
    return {config.target_name: config(**settings) for config in (_ConvertConfig, _MatmulConfig)}


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("unclone", "FRAGMENT")


@functools.cache
def _registered(name: str, arguments: str, compute: Callable[..., Tensor], serializer: Any) -> Any:
    _library().define(f"{name}({arguments}) -> Tensor")
    _library().impl(name, compute, "CPU")
    torch.library.register_fake(f"unclone::{name}", compute, lib=_library())
    node_visitor.register_node_visitor(serializer)
    return getattr(torch.ops.unclone, name).default


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype).copy_(x.round() if dtype == torch.int8 else x)


class SingleNodeConfig(XNNPartitionerConfig):
    """Takes a float operator by itself, with no quantization or activation around it."""

    def supported_precision_types(self) -> list[ConfigPrecisionType]:
        return [ConfigPrecisionType.FP32]

    def get_node_and_deps(self, node: Node, ep: ExportedProgram) -> list[Node]:
        return [node]


class _ConvertConfig(SingleNodeConfig):
    target_name = f"{_CONVERT}.default"

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        tensors = [shapes.value(one) for one in (node, *node.all_input_nodes)]
        if any(tensor.dtype == torch.int8 for tensor in tensors):
            # The common check allows int8 only for the backend's own quantize and dequantize.
            return bool(self.enabled_precision_types)
        return bool(self.check_common_constraints(node, ep))


class _MatmulConfig(_ConvertConfig):
    target_name = f"{_MATMUL}.default"


class _ConvertSerializer(node_visitor.NodeVisitor):
    target = f"unclone.{_CONVERT}.default"

    def define_node(self, node: Node, graph: Any, ids: dict[Node, int], debug_handle: int) -> None:
        source = ops.first(node)
        changes = shapes.value(source).dtype != shapes.value(node).dtype
        self.define_tensor(source, graph, ids, quant_params=self._as_integers(source))
        if not changes and not self.is_graph_output(node):
            ids[node] = ids[source]
            return
        self.define_tensor(node, graph, ids, quant_params=self._as_integers(node))
        kind = schema.XNNConvert if changes else schema.XNNCopy
        graph.xnodes.append(schema.XNode(kind(ids[source], ids[node], 0), debug_handle))

    def _as_integers(self, tensor: Node) -> QuantParams | None:
        """XNNPACK has no plain int8, so it is told of a quantized tensor with a scale of 1."""
        if shapes.value(tensor).dtype != torch.int8:
            return None
        ends = {"is_output": self.is_graph_output(tensor), "is_input": self.is_graph_input(tensor)}
        return QuantParams(False, tensor, 1.0, 0, 0, torch.int8, 127, -128, **ends)


class _MatmulSerializer(node_visitor.NodeVisitor):
    target = f"unclone.{_MATMUL}.default"

    def define_node(self, node: Node, graph: Any, ids: dict[Node, int], debug_handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        ends = (ids[tensor] for tensor in (*ops.nodes_in(node.args), node))
        graph.xnodes.append(schema.XNode(schema.XNNBatchMatrixMultiply(*ends, 0), debug_handle))
