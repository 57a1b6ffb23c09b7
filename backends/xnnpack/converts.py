"""An operator that becomes XNNPACK's convert node, which the backend has no cast for.

It stands for a cast between float16 and float32. Without a change of dtype it is a *fence*: it
becomes no node at all, and only hides a quantize or a dequantize from the backend's passes, which
mishandle some of their neighbours. One that no delegate takes is undone, so no `.pte` holds it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_NAME = "xnnpack_convert"
KIND = f"unclone::{_NAME}"


class ConvertConfig(XNNPartitionerConfig):
    target_name = f"{_NAME}.default"

    def supported_precision_types(self) -> list[ConfigPrecisionType]:
        return [ConfigPrecisionType.FP32]

    def get_node_and_deps(self, node: Node, ep: ExportedProgram) -> list[Node]:
        return [node]

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        return bool(self.check_common_constraints(node, ep))


class _Serializer(node_visitor.NodeVisitor):
    target = f"unclone.{_NAME}.default"

    def define_node(self, node: Node, graph: Any, ids: dict[Node, int], debug_handle: int) -> None:
        source = ops.first(node)
        self.define_tensor(source, graph, ids)
        if is_fence(node) and not self.is_graph_output(node):
            ids[node] = ids[source]
            return
        self.define_tensor(node, graph, ids)
        kind = schema.XNNCopy if is_fence(node) else schema.XNNConvert
        graph.xnodes.append(schema.XNode(kind(ids[source], ids[node], 0), debug_handle))


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype).copy_(x)


@functools.cache
def _library() -> torch.library.Library:
    """Both registries gain an entry for our own operator, on first use. Nothing else changes."""
    library = torch.library.Library("unclone", "FRAGMENT")
    library.define(f"{_NAME}(Tensor x, ScalarType dtype) -> Tensor")
    library.impl(_NAME, _converted, "CPU")
    torch.library.register_fake(KIND, _converted, lib=library)
    node_visitor.register_node_visitor(_Serializer)
    return library


def convert(build: Builder, source: Node, dtype: torch.dtype) -> Node:
    _library()
    return build(torch.ops.unclone.xnnpack_convert.default, source, dtype)


def fence(build: Builder, source: Node) -> Node:
    return convert(build, source, shapes.value(source).dtype)


def is_fence(node: Node) -> bool:
    return ops.kind(node) == KIND and shapes.value(ops.first(node)).dtype == node.args[1]


@rule(Dialect.EDGE, exact=True)
def undo_portable_converts(rewriter: Rewriter) -> None:
    for node in [node for node in rewriter.graph.nodes if ops.kind(node) == KIND]:
        rewriter.swap(node, rewriter.as_tensor(ops.first(node), shapes.value(node).dtype, node))
