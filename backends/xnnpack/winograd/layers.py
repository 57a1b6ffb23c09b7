"""The float convolutions of a finished delegate, with their weights and sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.fx import Node

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.relayout.sizes import shapes_in
from unclone.backends.xnnpack.winograd.sketch import (
    WINDOW_SETTINGS,
    Deferred,
    Shape,
    Size,
    Slide,
    Slides,
)
from unclone.fx_passes.core import compat, ops, shapes

FLOATS = {"fp32": np.float32, "fp16": np.float16}


@dataclass(frozen=True, eq=False)
class DenseLayer:
    delegate: DelegateData
    operator: Operator
    # Its input, before any padding that it can do itself.
    image: XnnTensor
    shape: Shape
    windows: Slides
    # As [outputs, height, width, inputs].
    weight: Deferred
    bias: Deferred | None

    @property
    def result(self) -> list[int]:
        return self.operator.result.dims

    @property
    def stored(self) -> XnnTensor:
        return self.operator.inputs["filter_id"]

    @property
    def is_transposed(self) -> bool:
        return self.operator.kind == xnn.DECONVOLUTION

    @property
    def geometry(self) -> tuple[object, ...]:
        """All that decides how it can be written, and at what price."""
        extras = bool(self.bias), bool(self.operator.limits), self.delegate.costs
        kinds = self.operator.kind, self.image.dtype, self.stored.dtype
        return *kinds, self.shape, *self.result, self.windows, *extras


def layers_of(delegate: DelegateData) -> Iterator[DenseLayer]:
    operators = delegate.graph.operators
    if not (found := [one for one in operators if _is_dense_and_float(delegate, one)]):
        return
    known, readers = shapes_in(delegate.module, delegate.graph), xnn.readers_of(operators)
    nodes = defaultdict(list)
    for node in delegate.module.original_module.graph.nodes:
        if ops.schema(node) and ops.kind(node) == "convolution":
            nodes[node.meta.get(compat.DEBUG_HANDLE)].append(node)
    pads = {xnn.padded_convolution(one, readers): one for one in operators if one.kind == xnn.PAD}
    for layer in (layer for layer in found if layer.result in known):
        image, settings = layer.inputs["input1_id"], dict(layer.settings)
        if pad := pads.get(layer):
            image = pad.operands[0]
            for side, size in xnn.padded_sides(pad).items():
                settings[side] += size
        rows, columns = (_slide(settings, names) for names in WINDOW_SETTINGS)
        steps = _steps(nodes[layer.debug_handle], layer)
        shape = tuple(
            Size(size.bound, step * size.is_dynamic)
            for size, step in zip(known[image], steps, strict=True)
        )
        weight = Deferred.of(_array(delegate, layer.inputs["filter_id"]), is_trained=True)
        bias = (
            Deferred.of(_array(delegate, given)) if (given := layer.inputs.get("bias_id")) else None
        )
        yield DenseLayer(delegate, layer, image, shape, (rows, columns), weight, bias)


def _slide(settings: Mapping[str, int], names: Sequence[str]) -> Slide:
    given = Slide(*map(settings.__getitem__, names))
    return given if given.taps > 1 else given._replace(dilation=1)


def _is_dense_and_float(delegate: DelegateData, layer: Operator) -> bool:
    if layer.kind not in (xnn.CONVOLUTION, xnn.DECONVOLUTION):
        return False
    settings, image = layer.settings, layer.inputs["input1_id"]
    if (
        settings["groups"] != 1
        or settings["flags"]
        or math.prod(layer.inputs["filter_id"].dims[1:3]) == 1
    ):
        return False
    is_float = all(tensor.dtype in FLOATS for tensor in layer.tensors)
    stored = (tensor for name, tensor in layer.inputs.items() if name != "input1_id")
    return is_float and not image.is_constant and all(map(delegate.is_in_the_pte, stored))


def _array(delegate: DelegateData, constant: XnnTensor) -> np.ndarray:
    return delegate.array(constant, FLOATS[constant.dtype])


def _steps(nodes: Sequence[Node], layer: Operator) -> list[int]:
    """What all values of each of the input's sizes differ by a multiple of, if it is dynamic.

    The delegate knows only upper bounds, so this asks the nodes that the layer may have come from.
    A form can make several of one convolution, on images of different sizes.
    """
    pixels = math.prod(layer.result.dims[1:3])
    images = [
        shapes.value(ops.first(node)).shape[2:]
        for node in nodes
        if math.prod(map(shapes.upper_bound, shapes.value(node).shape[2:])) == pixels
    ]
    # A 1-D layer has gained an axis, which is not dynamic.
    rows, columns = (math.gcd(*(_step(image[at]) for image in images)) or 1 for at in (0, -1))
    return [1, rows, columns, 1]


def _step(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return 1
    constant, varying = size.node.expr.expand().as_coeff_Add()
    step, rest = varying.primitive()
    is_whole = step.is_Integer and rest.is_integer
    return int(step) if is_whole and (shapes.upper_bound(size) - constant) % step == 0 else 1
