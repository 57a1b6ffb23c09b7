"""Stores the weights of float16 convolutions in float16.

ExecuTorch's backend writes them as float32, and XNNPACK rounds them when it loads. It takes
float16 just as well, so rounding them here halves the file and changes no result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData

# For a transposed convolution, XNNPACK takes only float32 weights.
_CONVOLUTIONS = ("Conv2d", "DepthwiseConv2d")


def _widened(layer: Operator) -> list[XnnTensor]:
    """The weight and the bias of a float16 convolution."""
    if layer.kind not in _CONVOLUTIONS or layer.inputs["input1_id"].dtype != "fp16":
        return []
    stored = [tensor for name, tensor in layer.inputs.items() if name != "input1_id"]
    return stored if all(t.is_constant and t.dtype == "fp32" for t in stored) else []


def narrow_convolution_weights(delegates: Sequence[DelegateData]) -> None:
    for delegate in delegates:
        operators = delegate.graph.operators
        readers = xnn.readers_of(operators)
        widened = dict.fromkeys(tensor for layer in operators for tensor in _widened(layer))
        # A weight and its bias must have one dtype, so it is all of them or none.
        if any(tensor not in _widened(reader) for tensor in widened for reader in readers[tensor]):
            continue
        narrow = {}
        for tensor in widened:
            data = delegate.array(tensor, np.float32).astype(np.float16).tobytes()
            narrow[tensor] = delegate.constant(tensor, tensor.dims, data)
            narrow[tensor].fields["datatype"] = "xnn_datatype_fp16"
        new = {layer: [layer.reading(narrow)] for layer in filter(_widened, operators)}
        delegate.replace(new, "its weights are stored in float16")
