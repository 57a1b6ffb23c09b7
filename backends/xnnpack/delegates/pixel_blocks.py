"""Gives an int8 convolution with few channels several pixels of a row at a time.

XNNPACK's int8 kernels take 4 or 8 input channels and 16 output channels at a time, so with fewer
they mostly multiply padding. In NHWC, `n` neighbouring pixels are also one pixel with `n` times the
channels. The same convolution on such blocks has shifted copies of the weight, with zeros around
them. No data moves, and the sums are the same integers. In float, a zero could meet an infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.relayout.sizes import shapes_in

# The backend writes any convolution of one input channel as this.
_DEPTHWISE = "DepthwiseConv2d"
_PIXELS = (1, 2, 4, 8, 16)
_MOST_GROWTH = 64 << 10
_REASON = "with so few channels, XNNPACK is faster on blocks of pixels"


class _Taps(NamedTuple):
    """The innermost of a convolution's axes that has several pixels, and its settings' names."""

    dim: int
    size: str
    before: str
    after: str


_WIDTH, _HEIGHT = _Taps(2, "width", "left", "right"), _Taps(1, "height", "top", "bottom")


class _Blocks(NamedTuple):
    # The pixels in a block of the input, and of the result.
    read: int
    written: int
    # The new kernel and padding, in blocks.
    taps: int
    before: int
    after: int


def convolve_in_blocks(delegates: Sequence[DelegateData]) -> None:
    for delegate in delegates:
        delegate.replace(_layers_in_blocks(delegate), _REASON)


def _layers_in_blocks(delegate: DelegateData) -> dict[Operator, list[Operator]]:
    graph, costs = delegate.graph, delegate.costs
    layers = [one for one in graph.operators if _is_plain_int8_convolution(delegate, one)]
    known = shapes_in(delegate.module, graph) if layers else {}
    new: dict[Operator, list[Operator]] = {}
    for layer in (layer for layer in layers if layer.result in known):
        image = layer.inputs["input1_id"]
        axis = _WIDTH if max(image.dims[2], layer.result.dims[2]) > 1 else _HEIGHT
        marks = [size.is_dynamic for size in known[image]]
        if marks[axis.dim] or sum(marks) > 1 or not (blocks := _best_blocks(layer, axis, costs)):
            continue
        new[layer] = _in_blocks(delegate, layer, axis, blocks, marks)
    return new


def _is_plain_int8_convolution(delegate: DelegateData, layer: Operator) -> bool:
    if layer.kind not in ("Conv2d", _DEPTHWISE) or layer.inputs["input1_id"].dtype != "qint8":
        return False
    is_plain = {layer.settings[name] for name in ("groups", "dilation_height", "dilation_width")}
    stored = all(map(delegate.is_in_the_pte, layer.operands[1:]))
    return is_plain == {1} and not layer.settings["flags"] and stored


def _weight(delegate: DelegateData, layer: Operator) -> np.ndarray:
    """As [outputs, height, width, inputs]."""
    stored = delegate.array(layer.inputs["filter_id"], np.int8)
    return stored.swapaxes(0, 3) if layer.kind == _DEPTHWISE else stored


def _blocks_of(layer: Operator, axis: _Taps, pixels: int) -> _Blocks | None:
    stride, taps = (layer.settings[f"{name}_{axis.size}"] for name in ("subsampling", "kernel"))
    padding, read = layer.settings[f"padding_{axis.before}"], pixels * stride
    old, new = layer.inputs["input1_id"].dims[axis.dim], layer.result.dims[axis.dim]
    if old % read or new % pixels:
        return None
    before = math.ceil(padding / read)
    reach = ((pixels - 1) * stride - padding + taps - 1) // read + 1
    after = new // pixels - 1 + reach - old // read
    return _Blocks(read, pixels, before + reach, before, after) if after >= 0 else None


def _best_blocks(layer: Operator, axis: _Taps, costs: Costs) -> _Blocks | None:
    inputs, outputs = layer.inputs["input1_id"].dims[3], layer.result.dims[3]
    height, width = layer.settings["kernel_height"], layer.settings["kernel_width"]
    rows, taps = (height, width) if axis is _WIDTH else (width, height)

    def cost(blocks: _Blocks) -> float:
        sizes = rows * blocks.taps, inputs * blocks.read, outputs * blocks.written
        return costs.of_int8_pixel(*sizes) / blocks.written

    def growth(blocks: _Blocks) -> int:
        return outputs * rows * inputs * (blocks.written * blocks.taps * blocks.read - taps)

    offered = (_blocks_of(layer, axis, pixels) for pixels in _PIXELS)
    usable = [b for b in offered if b and b.read > 1 and growth(b) <= _MOST_GROWTH]
    if (best := min(usable, key=cost, default=None)) is None:
        return None
    saved = costs.of_int8_pixel(rows * taps, inputs, outputs) - cost(best)
    # Either reshape is a copy if its tensor has a second reader.
    spent = 2 * costs.operator + (layer.inputs["input1_id"].nbytes + layer.result.nbytes) / 4
    return best if common.pays(saved * math.prod(layer.result.dims[:3]), spent) else None


def _shifted(weight: np.ndarray, layer: Operator, axis: _Taps, blocks: _Blocks) -> np.ndarray:
    """From [outputs, height, width, inputs] to the same for blocks."""
    along_rows = weight.swapaxes(axis.dim, 2)
    outputs, rows, taps, inputs = along_rows.shape
    spread = np.zeros((blocks.written, outputs, rows, blocks.taps * blocks.read, inputs), np.int8)
    first = blocks.before * blocks.read - layer.settings[f"padding_{axis.before}"]
    for pixel in range(blocks.written):
        start = first + pixel * (blocks.read // blocks.written)
        spread[pixel, :, :, start : start + taps] = along_rows
    return spread.reshape(-1, rows, blocks.taps, blocks.read * inputs).swapaxes(axis.dim, 2)


def _in_blocks(
    delegate: DelegateData, layer: Operator, axis: _Taps, blocks: _Blocks, dynamic: list[bool]
) -> list[Operator]:
    def blocked(tensor: XnnTensor, pixels: int) -> XnnTensor:
        dims = list(tensor.dims)
        dims[axis.dim], dims[3] = dims[axis.dim] // pixels, dims[3] * pixels
        return tensor.like(dims)

    def reshape(source: XnnTensor, result: XnnTensor) -> Operator:
        sizes = [0 if varies else size for size, varies in zip(result.dims, dynamic, strict=True)]
        return Operator.unary(xnn.RESHAPE, source, result, layer, num_dims=4, new_shape=sizes)

    def constant(model: XnnTensor, data: np.ndarray) -> XnnTensor:
        scales = delegate.scales(model) * blocks.written
        return delegate.constant(model, data.shape, data.tobytes(), scales)

    image, weight = layer.inputs["input1_id"], layer.inputs["filter_id"]
    inputs = {
        "input1_id": blocked(image, blocks.read),
        "filter_id": constant(weight, _shifted(_weight(delegate, layer), layer, axis, blocks)),
    }
    if bias := layer.inputs.get("bias_id"):
        inputs["bias_id"] = constant(bias, np.tile(delegate.array(bias, np.int32), blocks.written))
    result = blocked(layer.result, blocks.written)
    settings = layer.settings | {
        f"kernel_{axis.size}": blocks.taps,
        f"subsampling_{axis.size}": 1,
        f"padding_{axis.before}": blocks.before,
        f"padding_{axis.after}": blocks.after,
        "group_input_channels": inputs["input1_id"].dims[3],
        "group_output_channels": result.dims[3],
    }
    ends = inputs, {"output_id": result}
    convolution = Operator("Conv2d", *ends, settings, layer.debug_handle, layer.limits)
    return [reshape(image, inputs["input1_id"]), convolution, reshape(result, layer.result)]
