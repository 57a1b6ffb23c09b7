"""Turns an edited graph back into a delegate's blob."""

from __future__ import annotations

import itertools
import math
from typing import Any

from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    XNNHeader,
    serialize_xnnpack_binary,
)

from unclone.backends.pte.xnnpack_operators import Operator, XnnGraph, XnnTensor


def serialize(graph: XnnGraph, old_blob: bytes) -> bytes:
    """The blob for `graph`, with `old_blob`'s constants. New tensors get their ids here."""
    used = (t for one in graph.operators for t in (*one.operands, *one.outputs.values()))
    tensors = list(dict.fromkeys([*(t for t in graph.tensors if t.is_external), *used]))
    unused_ids = itertools.count(1 + max(tensor.fields["id_out"] or 0 for tensor in tensors))
    for tensor in tensors:
        if tensor.fields["id_out"] is None:
            tensor.fields["id_out"] = next(unused_ids)
    constants = [
        vars(schema.ConstantDataOffset(**entry)) for entry in graph.fields["constant_data"]
    ]
    typed = schema.XNNGraph(
        xnodes=list(map(_node, graph.operators)),
        xvalues=list(map(_value, sorted(tensors, key=lambda tensor: tensor.fields["id_out"]))),
        **{**graph.fields, "constant_data": constants},
    )
    header = XNNHeader.from_bytes(old_blob[: XNNHeader.EXPECTED_LENGTH])
    return serialize_xnnpack_binary(typed, bytearray(old_blob[header.constant_data_offset :]))


def _for_json(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }


def _union(name: str, member: Any) -> dict[str, Any]:
    """As flatc's JSON has it. ExecuTorch's encoder is slow to get there."""
    return {name: vars(member), f"{name}_type": type(member).__name__}


def _node(operator: Operator) -> Any:
    ids = {name: t.fields["id_out"] for name, t in (operator.inputs | operator.outputs).items()}
    node = getattr(schema, f"XNN{operator.kind}")(**_for_json(operator.settings), **ids)
    limits = operator.limits and _for_json(operator.limits)
    return _union("xnode_union", node) | {
        "debug_handle": operator.debug_handle,
        "output_min_max": limits,
    }


def _value(tensor: XnnTensor) -> Any:
    datatype = schema.XNNDatatype[tensor.fields["datatype"]]
    value = schema.XNNTensorValue(**{**tensor.fields, "datatype": datatype})
    if not tensor.quantization:
        return _union("xvalue_union", value)
    kind = getattr(schema, tensor.quantization["quant_params_type"])
    scales = _union("quant_params", kind(**tensor.quantization["quant_params"]))
    quantized = {"tensor_value": vars(value), **scales}
    return {"xvalue_union": quantized, "xvalue_union_type": schema.XNNQuantizedTensorValue.__name__}
