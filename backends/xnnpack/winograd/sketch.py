"""Writes XNNPACK operators as one writes PyTorch.

Weights are computed only when a sketch is put into its delegate, so many can be priced quickly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import DEPTHWISE_TAPS
from unclone.fx_passes.core import compat

BATCH, HEIGHT, WIDTH, CHANNELS = range(4)
_MOST_JOINED = 5
_TRANSPOSES_THE_RIGHT = 1


class Unwritable(Exception):
    """XNNPACK has no operator for it."""


class Size(NamedTuple):
    """A dynamic size is its `bound` less some multiple of `step`. A fixed one has a step of 0."""

    bound: int
    step: int = 0

    def plus(self, more: int) -> Size:
        return Size(self.bound + more, self.step)

    def over(self, divisor: int) -> Size:
        """Rounded up."""
        return Size(-(-self.bound // divisor), 1 if self.step % divisor else self.step // divisor)


Shape = tuple[Size, ...]


def product(*factors: Size | int) -> Size:
    sizes = list(map(_as_size, factors))
    fixed = math.prod(size.step or size.bound for size in sizes)
    varying = sum(bool(size.step) for size in sizes)
    return Size(math.prod(size.bound for size in sizes), fixed if varying == 1 else min(varying, 1))


def _as_size(size: Size | int) -> Size:
    return size if isinstance(size, Size) else Size(size)


class Slide(NamedTuple):
    """A convolution along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def outputs(self, size: Size) -> Size:
        reach = self.dilation * (self.taps - 1)
        return size.plus(self.before + self.after - reach).over(self.stride)


Slides = tuple[Slide, Slide]
PIXELWISE = (Slide(), Slide())


def along(dim: int, window: Slide, others: Slides = PIXELWISE) -> Slides:
    return (window, others[1]) if dim == HEIGHT else (others[0], window)


@dataclass(frozen=True)
class Deferred:
    """A weight that is yet to be computed."""

    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]
    # Whether it comes from the layer's weight, which other layers may share.
    is_trained: bool = False

    @staticmethod
    def of(array: np.ndarray, is_trained: bool = False) -> Deferred:
        return Deferred(array.shape, lambda: array, is_trained)

    def then(self, shape: Sequence[int], change: Callable[[np.ndarray], np.ndarray]) -> Deferred:
        return Deferred(tuple(shape), lambda: change(self.compute()), self.is_trained)

    def reshape(self, *shape: int) -> Deferred:
        return self.then(shape, lambda array: array.reshape(shape))


class Sketch:
    """Operators in the place of `layer`, and the weights that they read."""

    def __init__(self, layer: Operator) -> None:
        self._layer = layer
        self.operators: list[Operator] = []
        self.weights: dict[XnnTensor, Deferred] = {}
        self._reshaped: dict[tuple[XnnTensor, Shape], XnnTensor] = {}

    def add(
        self, kind: str, operands: dict[str, Sketched], shape: Sequence[Size], **settings: Any
    ) -> Sketched:
        inputs = {name: self._in_its_shape(value) for name, value in operands.items()}
        result = self._new(shape)
        ends = inputs, {"output_id": result.tensor}
        self.operators.append(
            Operator(kind, *ends, {"flags": 0, **settings}, self._layer.debug_handle)
        )
        return result

    def finish(self, result: Sketched) -> None:
        """Apply the layer's activation, and write to the tensor that the layer wrote to."""
        if self._layer.limits:
            self.add("Clamp", {"input_id": result}, result.shape)
            self.operators[-1].limits = self._layer.limits
        else:
            self._in_its_shape(result)
        assert self.operators[-1].result.dims == self._layer.result.dims
        self.operators[-1].outputs = self._layer.outputs

    def packed(self, weight: Deferred) -> Sketched:
        """A constant that XNNPACK reads once, when it loads."""
        value = self._new(list(map(Size, weight.shape)))
        self.weights[value.tensor] = weight
        return value

    def kept(self, array: Deferred) -> Sketched:
        """A constant that is read in every call."""
        if not compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS:
            raise Unwritable
        return self.packed(array)

    def given(self, tensor: XnnTensor, shape: Sequence[Size]) -> Sketched:
        return Sketched(self, tensor, tuple(shape), tuple(shape))

    def _new(self, shape: Sequence[Size]) -> Sketched:
        return self.given(self._layer.result.like([size.bound for size in shape]), shape)

    def _in_its_shape(self, value: Sketched) -> XnnTensor:
        key = value.tensor, value.shape
        if value.shape != value.written_as and key not in self._reshaped:
            sizes = [0 if size.step else size.bound for size in value.shape]
            source, settings = value.as_written(), {"num_dims": len(sizes), "new_shape": sizes}
            self._reshaped[key] = self.add(
                xnn.RESHAPE, {"input_id": source}, value.shape, **settings
            ).tensor
        return self._reshaped.get(key, value.tensor)


@dataclass(frozen=True)
class Sketched:
    """A tensor in a sketch. Images are NHWC.

    A reshape waits for an operator that needs it, since XNNPACK copies one that has two readers.
    """

    sketch: Sketch
    tensor: XnnTensor
    written_as: Shape
    shape: Shape

    def as_written(self) -> Sketched:
        return replace(self, shape=self.written_as)

    def _unary(self, kind: str, shape: Sequence[Size], **settings: Any) -> Sketched:
        return self.sketch.add(kind, {"input_id": self}, shape, **settings)

    def _binary(
        self, kind: str, other: Sketched, shape: Sequence[Size], **settings: Any
    ) -> Sketched:
        return self.sketch.add(kind, {"input1_id": self, "input2_id": other}, shape, **settings)

    def _elementwise(self, kind: str, other: Sketched) -> Sketched:
        if other.written_as not in (self.written_as, (Size(1),)):
            return self._binary(kind, other, self.shape)
        operands = {"input1_id": self.as_written(), "input2_id": other.as_written()}
        return replace(self.sketch.add(kind, operands, self.written_as), shape=self.shape)

    def resized(self, dim: int, size: Size) -> list[Size]:
        return [*self.shape[:dim], size, *self.shape[dim + 1 :]]

    def __add__(self, other: Sketched) -> Sketched:
        return self._elementwise("Add", other)

    def __sub__(self, other: Sketched) -> Sketched:
        return self._elementwise("Subtract", other)

    def __mul__(self, factor: float) -> Sketched:
        if factor == 1:
            return self
        if not compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS:
            return self.depthwise([factor], PIXELWISE)
        return self._elementwise("Multiply", self.sketch.kept(Deferred.of(np.array([factor]))))

    def plus_bias(self, bias: Deferred | None) -> Sketched:
        return self.depthwise([1], PIXELWISE, bias) if bias else self

    def linear(self, weight: Sketched) -> Sketched:
        operands, shape = (
            {"input1_id": self, "filter_id": weight},
            [*self.shape[:-1], weight.shape[0]],
        )
        return self.sketch.add(xnn.LINEAR, operands, shape, bias_id=xnn.NO_TENSOR)

    def __matmul__(self, other: Sketched) -> Sketched:
        return self._binary(
            xnn.PRODUCT, other, [*other.shape[:-2], self.shape[-2], other.shape[-1]]
        )

    def times_transposed(self, other: Sketched) -> Sketched:
        shape = [*self.shape[:-1], other.shape[-2]]
        return self._binary(xnn.PRODUCT, other, shape, flags=_TRANSPOSES_THE_RIGHT)

    def reshape(self, *sizes: Size | int) -> Sketched:
        shape = tuple(map(_as_size, sizes))
        if shape != self.shape and sum(bool(size.step) for size in shape) > 1:
            raise Unwritable
        return replace(self, shape=shape)

    def permute(self, *order: int) -> Sketched:
        shape = [self.shape[dim] for dim in order]
        moved = [dim for dim in order if self.shape[dim].bound > 1]
        if moved == sorted(moved):
            return self.reshape(*shape)
        return self._unary(xnn.TRANSPOSE, shape, num_dims=len(order), perm=list(order))

    def crop(self, dim: int, front: int, back: int) -> Sketched:
        if not front and not back:
            return self
        if self.shape[dim].step:
            # A slice cannot count from the end.
            taps = [0] * front + [1] + [0] * back
            return self.filtered(dim, taps, Slide(len(taps)))
        shape = self.resized(dim, self.shape[dim].plus(-front - back))
        offsets = [front * (at == dim) for at in range(len(shape))]
        sizes = [size.bound for size in shape]
        return self._unary(xnn.SLICE, shape, num_dims=len(shape), offsets=offsets, sizes=sizes)

    def padded(self, rows: Slide, columns: Slide) -> Sketched:
        """Whole rows at a time, since XNNPACK would start its kernel for each pixel."""
        if not any((rows.before, rows.after, columns.before, columns.after)):
            return self
        batch, height, width, channels = self.shape
        flat = self.reshape(batch, height, product(width, channels))
        before = [0, rows.before, columns.before * channels.bound]
        after = [0, rows.after, columns.after * channels.bound]
        shape = [size.plus(a + b) for size, a, b in zip(flat.shape, before, after, strict=True)]
        settings = {"pre_paddings": before, "post_paddings": after, "padding_value": 0.0}
        flat = self.sketch.add(xnn.PAD, {"input_id": flat}, shape, **settings)
        return flat.reshape(batch, shape[1], width.plus(columns.before + columns.after), channels)

    def filtered(self, dim: int, taps: Sequence[float], window: Slide) -> Sketched:
        """The same taps for every channel. Zeros among them go where padding or dilation allows."""
        _, stride, dilation, before, after = window
        used, end = [at for at, tap in enumerate(taps) if tap], len(taps) - 1
        first, last = min(used[0], before // dilation), max(used[-1], end - after // dilation)
        gap = math.gcd(*(at - first for at in (*used, last))) or 1
        taps = taps[first : last + 1 : gap]
        padding = before - first * dilation, after - (end - last) * dilation
        return self.depthwise(taps, along(dim, Slide(len(taps), stride, dilation * gap, *padding)))

    def depthwise(
        self, taps: Sequence[float], windows: Slides, bias: Deferred | None = None
    ) -> Sketched:
        if len(taps) > max(DEPTHWISE_TAPS):
            raise Unwritable
        channels = self.shape[CHANNELS].bound
        shape = (1, windows[0].taps, windows[1].taps, channels)
        weight = Deferred(shape, lambda: np.repeat(taps, channels).reshape(shape))
        return self._windowed(xnn.DEPTHWISE, weight, bias, windows, 1, channels)

    def convolve(self, weight: Deferred, bias: Deferred | None, windows: Slides) -> Sketched:
        """The weight is [outputs, height, width, inputs]."""
        return self._windowed(xnn.CONVOLUTION, weight, bias, windows, weight.shape[0], 1)

    def _windowed(
        self,
        kind: str,
        weight: Deferred,
        bias: Deferred | None,
        windows: Slides,
        outputs: int,
        groups: int,
    ) -> Sketched:
        operands = {"input1_id": self, "filter_id": self.sketch.packed(weight)}
        settings = {
            "groups": groups,
            "group_input_channels": self.shape[CHANNELS].bound // groups,
            "group_output_channels": outputs,
            "adjustment_height": 0,
            "adjustment_width": 0,
        }
        for names, window in zip(WINDOW_SETTINGS, windows, strict=True):
            settings.update(zip(names, window, strict=True))
        if bias:
            operands["bias_id"] = self.sketch.packed(bias)
        else:
            settings["bias_id"] = xnn.NO_TENSOR
        plane = (
            window.outputs(size) for window, size in zip(windows, self.shape[1:3], strict=True)
        )
        shape = [self.shape[BATCH], *plane, Size(outputs * groups)]
        return self.sketch.add(kind, operands, shape, **settings)


# XNNPACK's names for the fields of a `Slide`, along the height and the width.
WINDOW_SETTINGS = [
    (
        f"kernel_{axis}",
        f"subsampling_{axis}",
        f"dilation_{axis}",
        f"padding_{one}",
        f"padding_{other}",
    )
    for axis, one, other in (("height", "top", "bottom"), ("width", "left", "right"))
]


def cat(parts: Sequence[Sketched], dim: int) -> Sketched:
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(parts) > _MOST_JOINED:
        # What is joined first is copied twice, so that is as little as can be.
        count = min(len(parts) - _MOST_JOINED + 1, _MOST_JOINED)
        joined = cat(parts[:count], dim)
        return cat([joined, *parts[count:]], dim)
    size = Size(sum(part.shape[dim].bound for part in parts), sum(p.shape[dim].step for p in parts))
    operands = {f"input{at + 1}_id": part for at, part in enumerate(parts)}
    absent = {f"input{at + 1}_id": xnn.NO_TENSOR for at in range(len(parts), _MOST_JOINED)}
    kind = f"{xnn.JOIN}{len(parts)}"
    return first.sketch.add(kind, operands, first.resized(dim, size), axis=dim, **absent)
