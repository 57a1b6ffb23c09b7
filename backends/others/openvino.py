"""OpenVINO, on the CPU."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.fx import Node

from unclone.backends.others import common
from unclone.fx_passes.core import compat, ops, shapes

_WIDE = (torch.float64, torch.complex64, torch.complex128)
# It adds up in float32, where PyTorch has float64.
_LONGEST_RUNNING_SUM = 1024


def _goes_wrong(node: Node) -> bool:
    """OpenVINO takes these, but computes everything in float32, and skips a cast to less."""
    # Fused with its neighbours, `isinf` spoils their values.
    if ops.kind(node) in ("isinf", "isnan"):
        return True
    tensors = [tensor for one in (node, *node.all_input_nodes) for tensor in shapes.results(one)]
    if any(tensor.dtype in _WIDE for tensor in tensors):
        return True
    if ops.kind(node) == "cumsum":
        result = shapes.value(node)
        length = shapes.upper_bound(result.shape[ops.arguments(node)["dim"]]) if result.dim() else 1
        return result.is_floating_point() and length > _LONGEST_RUNNING_SUM
    is_cast = ops.kind(node) == "_to_copy" and tensors[0].dtype != tensors[1].dtype
    return is_cast and tensors[0].dtype in (torch.float16, torch.bfloat16)


def _module() -> Any:
    # When it is imported, OpenVINO reports that to its makers, unless it seems to be in CI.
    with mock.patch.dict(os.environ, CI="true"):
        remedy = 'In a clone of unclone, run: pip install ".[openvino]"'
        return common.imported("openvino.partitioner", remedy)


def _stock_partitioner() -> Any:
    return _module().OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def _partitioner() -> Any:
    support: Any = _module().OpenvinoOperatorsSupport
    stock: Any = _module().OpenvinoPartitioner

    class RightOperators(support):
        def is_node_supported(self, modules: Any, node: Node) -> bool:
            return not _goes_wrong(node) and super().is_node_supported(modules, node)

    class Careful(stock):
        partition = compat.rebound(stock.partition, OpenvinoOperatorsSupport=RightOperators)

    return Careful([CompileSpec("device", b"CPU")])


BACKEND = common.compiler(
    "openvino",
    "OpenVINO",
    "OpenvinoBackend",
    _partitioner,
    stock_partitioner=_stock_partitioner,
    runs_here=True,
)
