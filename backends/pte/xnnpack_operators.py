"""An XNNPACK delegate's operators and tensors, and which of the operators only copy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unclone.backends.pte.delegate_blobs import xnnpack_graph
from unclone.backends.pte.reader import refusing_damage

BACKEND = "XnnpackBackend"
NO_TENSOR = 2**32 - 1
TRANSPOSE, RESHAPE, SLICE, PAD = (
    f"Static{name}" for name in ("Transpose", "Reshape", "Slice", "ConstantPad")
)
JOIN, CONVERT = "Concatenate", "Convert"
CONVOLUTION, DEPTHWISE, DECONVOLUTION = "Conv2d", "DepthwiseConv2d", "ConvTranspose2d"
LINEAR, PRODUCT = "FullyConnected", "BatchMatrixMultiply"
_ITEM_SIZES = {"fp32": 4, "pfp32": 4, "int32": 4, "qint32": 4, "qcint32": 4, "fp16": 2, "bf16": 2}
_FOLD_PADDING = ("Conv2d", "DepthwiseConv2d")


@dataclass(eq=False)
class XnnTensor:
    """`dims` are in memory order, and at their upper bounds."""

    fields: dict[str, Any]
    quantization: dict[str, Any]

    @property
    def dims(self) -> list[int]:
        return self.fields.get("dims", [])

    @property
    def dtype(self) -> str:
        return str(self.fields["datatype"]).removeprefix("xnn_datatype_")

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * _ITEM_SIZES.get(self.dtype, 1)

    @property
    def is_constant(self) -> bool:
        return bool(self.fields["constant_buffer_idx"])

    @property
    def is_external(self) -> bool:
        return self.fields["external_id"] != NO_TENSOR

    def has_type_of(self, other: XnnTensor) -> bool:
        return (self.dtype, self.quantization) == (other.dtype, other.quantization)

    def like(self, dims: Sequence[int]) -> XnnTensor:
        """A new tensor of this type for use inside the delegate. It is computed, not stored."""
        own = {"dims": list(dims), "num_dims": len(dims), "external_id": NO_TENSOR, "flags": 0}
        fields = {**self.fields, **own, "id_out": None, "constant_buffer_idx": 0}
        return XnnTensor(fields, self.quantization)


@dataclass(eq=False)
class Operator:
    kind: str
    # By the name of the field that holds each.
    inputs: dict[str, XnnTensor]
    outputs: dict[str, XnnTensor]
    settings: dict[str, Any]
    debug_handle: int
    limits: dict[str, float] | None = None

    @property
    def operands(self) -> list[XnnTensor]:
        return list(self.inputs.values())

    @property
    def result(self) -> XnnTensor:
        return next(iter(self.outputs.values()))

    @property
    def tensors(self) -> list[XnnTensor]:
        return [*self.operands, self.result]

    @staticmethod
    def unary(
        kind: str, source: XnnTensor, result: XnnTensor, cause: Operator, **settings: Any
    ) -> Operator:
        """A new operator, which profiles ascribe to the source line of `cause`."""
        ends = {"input_id": source}, {"output_id": result}
        return Operator(kind, *ends, {**settings, "flags": 0}, cause.debug_handle)

    def reading(self, renamed: Mapping[XnnTensor, XnnTensor]) -> Operator:
        return replace(self, inputs={name: renamed.get(t, t) for name, t in self.inputs.items()})


Readers = dict[XnnTensor, list[Operator]]


class XnnGraph:
    @refusing_damage("an XNNPACK delegate")
    def __init__(self, blob: bytes | memoryview) -> None:
        self.fields = xnnpack_graph(blob)
        self.tensors = [_tensor(entry["xvalue_union"]) for entry in self.fields.pop("xvalues", [])]
        by_id = {tensor.fields["id_out"]: tensor for tensor in self.tensors}
        self.operators = [_operator(entry, by_id) for entry in self.fields.pop("xnodes", [])]

    @refusing_damage("an XNNPACK delegate")
    def copies(self) -> list[Operator]:
        readers = readers_of(self.operators)
        return [operator for operator in self.operators if is_copy(operator, readers)]


def _tensor(entry: dict[str, Any]) -> XnnTensor:
    fields = entry.pop("tensor_value", entry)
    return XnnTensor(fields, {} if fields is entry else entry)


def _operator(entry: dict[str, Any], by_id: dict[int, XnnTensor]) -> Operator:
    kind, settings = entry["xnode_union_type"].removeprefix("XNN"), entry["xnode_union"]
    names = [name for name, value in settings.items() if name.endswith("_id") and value in by_id]
    if kind.startswith(JOIN):
        names = ["output_id", *(f"input{number + 1}_id" for number in range(int(kind[-1])))]
    outputs = {name: by_id[settings.pop(name)] for name in names if name.startswith("output")}
    inputs = {name: by_id[settings.pop(name)] for name in names if name not in outputs}
    handle, limits = entry["debug_handle"], entry.get("output_min_max")
    return Operator(kind, inputs, outputs, settings, handle, limits)


def readers_of(operators: Sequence[Operator]) -> Readers:
    readers: Readers = defaultdict(list)
    for operator in operators:
        for operand in dict.fromkeys(operator.operands):
            readers[operand].append(operator)
    return readers


def without_unused(operators: Sequence[Operator]) -> list[Operator]:
    used: set[XnnTensor] = set()
    kept = []
    for operator in reversed(operators):
        if any(result.is_external or result in used for result in operator.outputs.values()):
            used.update(operator.operands)
            kept.append(operator)
    return kept[::-1]


def _only_reader(operator: Operator, readers: Readers) -> Operator | None:
    result = operator.result
    return readers[result][0] if len(readers[result]) == 1 and not result.is_external else None


def paddings(pad: Operator) -> tuple[list[int], list[int]]:
    return pad.settings["pre_paddings"], pad.settings["post_paddings"]


def padded_sides(pad: Operator) -> dict[str, int]:
    """The padding of an image, under the names of a convolution's settings."""
    (_, top, left, _), (_, bottom, right, _) = paddings(pad)
    sides = {"top": top, "left": left, "bottom": bottom, "right": right}
    return {f"padding_{side}": size for side, size in sides.items()}


def padded_convolution(pad: Operator, readers: Readers) -> Operator | None:
    """The convolution that alone reads this padding, if it could just as well pad by itself."""
    reader = _only_reader(pad, readers)
    is_border = not any(side[0] or side[-1] for side in paddings(pad))
    is_zero = pad.settings["padding_value"] == 0
    return reader if reader and reader.kind in _FOLD_PADDING and is_border and is_zero else None


def is_copy(operator: Operator, readers: Readers) -> bool:
    """Whether XNNPACK moves bytes for it, rather than share them or fold it into its reader."""
    kind, result = operator.kind, operator.result
    if kind not in (TRANSPOSE, RESHAPE, PAD, "Copy"):
        return kind == SLICE or kind.startswith(JOIN)
    (source,) = operator.operands
    if (reader := _only_reader(operator, readers)) is None:
        return True
    if kind == PAD:
        return result.dtype == "fp16" or not padded_convolution(operator, readers)
    if kind == TRANSPOSE:
        *batch, rows, columns = [0, 0, *operator.settings["perm"]][-max(len(source.dims), 2) :]
        swaps_last_two = rows > columns and batch == list(range(len(batch)))
        is_right = reader.kind == "BatchMatrixMultiply" and reader.operands[0] is not result
        return not (swaps_last_two and is_right)
    return source.is_external or source.is_constant or len(readers[source]) > 1
