"""Stores the weights of float16 convolutions in float16.

ExecuTorch's backend writes them as float32, and XNNPACK rounds them when it loads. It takes
float16 just as well, so rounding them here halves the file and changes no result.
"""

from __future__ import annotations

import numpy as np
from executorch.exir import EdgeProgramManager

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData, delegates_of
from unclone.fx_passes.core import compat

# For a transposed convolution, XNNPACK takes only float32 weights.
_CONVOLUTIONS = ("Conv2d", "DepthwiseConv2d")


def narrow_convolution_weights(edge: EdgeProgramManager) -> None:
    if [module for module in delegates_of(edge) if _narrow(DelegateData(module))]:
        compat.collect_named_data_again(edge)


def _widened(layer: Operator) -> list[XnnTensor]:
    """The weight and the bias of a float16 convolution."""
    if layer.kind not in _CONVOLUTIONS or layer.inputs["input1_id"].dtype != "fp16":
        return []
    stored = [tensor for name, tensor in layer.inputs.items() if name != "input1_id"]
    return stored if all(t.is_constant and t.dtype == "fp32" for t in stored) else []


def _narrow(delegate: DelegateData) -> bool:
    graph = delegate.graph
    readers = xnn.readers_of(graph.operators)
    widened = dict.fromkeys(tensor for layer in graph.operators for tensor in _widened(layer))
    # A weight and its bias must have one dtype, so it is all of them or none.
    if any(tensor not in _widened(reader) for tensor in widened for reader in readers[tensor]):
        return False
    if not widened:
        return False
    halves = {}
    for tensor in widened:
        data = delegate.array(tensor, np.float32).astype(np.float16).tobytes()
        halves[tensor] = delegate.constant(tensor, tensor.dims, data)
        halves[tensor].fields["datatype"] = "xnn_datatype_fp16"
    graph.operators = [operator.reading(halves) for operator in graph.operators]
    delegate.store_edits()
    return True
