"""Finds two layers that XNNPACK's weight cache would take for one.

The Android and iOS builds look a layer's packed weights up by the names of its weight and its bias.
Whatever else went into the packing must therefore be the same wherever those names are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unclone.backends.checker.findings import Finding
from unclone.backends.pte import Program
from unclone.backends.pte.reader import refusing_damage
from unclone.backends.pte.xnnpack_operators import BACKEND, Operator, XnnGraph, XnnTensor

Key = tuple[str, str]
# What went into the packing, by the words for it.
Packing = dict[str, Any]

_STRIDES = ("subsampling_height", "subsampling_width", "dilation_height", "dilation_width")


def clashing_keys(program: Program) -> Iterator[Finding]:
    first: dict[Key, tuple[str, int, Packing]] = {}
    for method in program.methods.values():
        calls = {one.target: at for at, one in enumerate(method.instructions) if one.op == BACKEND}
        for delegate, position in calls.items():
            with refusing_damage("an XNNPACK delegate"):
                layers = list(_layers(XnnGraph(method.delegates[delegate].blob)))
            for key, packing in layers:
                other, at, packed = first.setdefault(key, (method.name, position, packing))
                if differences := [what for what in packing if packing[what] != packed[what]]:
                    message = (
                        f"a layer has the weight of one in {other}, instruction {at}, but other "
                        f"{differences[0]}, and on Android and iOS gets what was packed for that "
                        "one; call separate_packed_weights before to_executorch"
                    )
                    yield Finding(method.name, position, "weight-cache", message)


def _layers(graph: XnnGraph) -> Iterator[tuple[Key, Packing]]:
    def name_at(index: int) -> str:
        return str(graph.fields["constant_data"][index].get("named_key", "")) if index else ""

    def name(tensor: XnnTensor | None) -> str:
        return name_at(tensor.fields["constant_buffer_idx"]) if tensor else ""

    def scales(tensor: XnnTensor) -> object:
        given = tensor.quantization.get("quant_params", {})
        numbers = [given.get(field) for field in ("scale", "zero_point", "group_size")]
        return tensor.dtype, numbers, name_at(given.get("scale_buffer_idx", 0))

    for layer in graph.operators:
        weight, bias = _weight(layer), layer.inputs.get("bias_id")
        if weight is None or not name(weight):
            continue
        given = layer.inputs["input1_id"]
        is_static = given.dtype == "qint8"
        # Any other bias is converted, or packed with the scales, and the cache never sees it.
        is_in_key = bias is not None and (is_static or bias.dtype == weight.dtype)
        strides = _STRIDES if layer.kind == "ConvTranspose2d" else ()
        settings = map(layer.settings.get, ("flags", "groups", *strides))
        packing = {
            "shapes or settings": (layer.kind, weight.dims, *settings),
            "scales": scales(weight),
            "scales for its input or result": is_static and (scales(given), scales(layer.result)),
            "biases": name(bias),
        }
        yield (name(weight), name(bias) if is_in_key else ""), packing


def _weight(layer: Operator) -> XnnTensor | None:
    return layer.inputs.get("input2_id" if layer.kind == "BatchMatrixMultiply" else "filter_id")
