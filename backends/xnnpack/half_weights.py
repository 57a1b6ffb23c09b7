"""Stores the weights of float16 convolutions in float16.

ExecuTorch's backend writes them as float32, and XNNPACK rounds them when it loads. It takes
float16 just as well, so rounding them here halves the file and changes no result.
"""

from __future__ import annotations

import numpy as np
from executorch.exir import EdgeProgramManager

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegate_data import (
    DelegateData,
    delegates_of,
    dtype_of,
    name_for,
    renamed_store,
)
from unclone.backends.xnnpack.relayout.writing import serialize
from unclone.fx_passes.core import compat

# For a transposed convolution, XNNPACK takes only float32 weights.
_CONVOLUTIONS = ("Conv2d", "DepthwiseConv2d")


def narrow_convolution_weights(edge: EdgeProgramManager) -> None:
    if [module for module in delegates_of(edge) if _narrow(DelegateData(module))]:
        compat.collect_named_data_again(edge)


def _widened(layer: Operator) -> list[XnnTensor]:
    """The weight and the bias of a float16 convolution."""
    if layer.kind not in _CONVOLUTIONS or dtype_of(layer.inputs["input1_id"]) != "fp16":
        return []
    stored = [tensor for name, tensor in layer.inputs.items() if name != "input1_id"]
    return stored if all(t.is_constant and dtype_of(t) == "fp32" for t in stored) else []


def _narrow(delegate: DelegateData) -> bool:
    graph = delegate.graph
    readers = xnn.readers_of(graph.operators)
    widened = dict.fromkeys(tensor for layer in graph.operators for tensor in _widened(layer))
    # A weight and its bias must have one dtype, so it is all of them or none.
    if any(tensor not in _widened(reader) for tensor in widened for reader in readers[tensor]):
        return False
    if not widened:
        return False
    delegate.store = renamed_store(delegate.store, {})
    old_names = set(map(delegate.name, widened))
    for tensor in widened:
        old = delegate.name(tensor)
        halves = np.frombuffer(delegate.data(old), np.float32).astype(np.float16).tobytes()
        index = delegate.add(name_for([old, "fp16"]), old, halves)
        tensor.fields.update(datatype="xnn_datatype_fp16", constant_buffer_idx=index)
    for name in old_names - {delegate.name(t) for t in graph.tensors if t.is_constant}:
        del delegate.table_of(name)[name]
    compat.replace_blob(delegate.module, serialize(graph, delegate.module.processed_bytes))
    compat.replace_named_data(delegate.module, delegate.store)
    return True
