"""How each of ExecuTorch's own kernels computes a band of its result. No other kernel is cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.tiling.reach import ArgumentPlace, Band, Border, Cut, Reach, Window
from unclone.fx_passes.core import axes, facts, ops, quantization, shapes
from unclone.fx_passes.core.facts import Axes, Copy

# How an operator is cut along an axis of its result, if it can be.
CutRule = Callable[["Operation", int], Cut | None]
# In floats: no optimized kernel works on wider vectors.
_WIDEST_VECTOR = 16


class Operation:
    """An instruction, as the rules see it."""

    def __init__(self, node: Node) -> None:
        self.node, self.kind, self.args = node, ops.kind(node), ops.arguments(node)
        self.shape = list(shapes.results(node)[0].shape)
        self.first: ArgumentPlace = (next(iter(self.args)), None)

    def tensors(self) -> dict[ArgumentPlace, Node]:
        outs = outgraph.out_names(self.node)
        feeds = axes.along(self.node, 0, *(name for name in self.args if name not in outs))
        return {feed[:2]: feed.operand for feed in feeds if not outgraph.is_alloc(feed.operand)}

    def shape_of(self, name: str | None = None) -> list[int]:
        return list(shapes.value(self.args[name or self.first[0]]).shape)

    def along(self, axis: int, *vectors: str) -> Cut:
        """The first operand is cut along `axis`, and so are the named vectors."""
        return Cut({self.first: Reach(axis), **self.by_rows(*vectors)})

    def by_rows(self, *names: str) -> dict[ArgumentPlace, Reach]:
        return {(name, None): Reach(0) for name in names if self.args[name] is not None}

    def per_axis(self, name: str, count: int) -> list[int]:
        given = list(self.args[name] or self.args["kernel_size"])
        return given * (count // len(given))


def row_for_row(call: Operation, axis: int) -> Cut | None:
    """Each row of the result comes from the same row of the operands that feed its axis."""
    reaches = {feed[:2]: Reach(feed.axis) for feed in axes.feeding(call.node, axis)}
    return Cut(reaches, _sized if call.kind == "expand" else lambda band: {}) if reaches else None


def _reshape(call: Operation, axis: int) -> Cut | None:
    if (dim := axes.starting_alike(call.node, axis)) is None:
        return None
    old, new = call.shape_of()[dim], call.shape[axis]
    # A squeeze would drop a band of one row, though it keeps that dimension of the whole.
    if (old % new and new % old) or (call.kind == "squeeze" and dim in axes.reduced(call.node)):
        return None
    reach = Reach(dim, max(old // new, 1), max(new // old, 1))
    return Cut({call.first: reach}, _sized if call.kind == "view" else lambda band: {})


def _sized(band: Band) -> dict[str, Any]:
    return {"size": band.shape}


def _per_channel(call: Operation, axis: int) -> Cut | None:
    if outgraph.label(call.node) != list(range(len(call.shape))):
        return None
    is_channel = axis == call.args["axis"] % len(call.shape)
    return call.along(axis, *(("scales", "zero_points") if is_channel else ()))


def windowed(call: Operation, axis: int, kernel: Sequence[int], position: int) -> Cut | None:
    """`position` is the axis's among those that `kernel` spans."""
    count = len(kernel)
    stride, padding = call.per_axis("stride", count), call.per_axis("padding", count)
    dilation = call.per_axis("dilation", count)[position] if "dilation" in call.args else 1
    window = Window(
        axis,
        stride[position],
        size=call.shape_of()[axis],
        extent=dilation * (kernel[position] - 1) + 1,
        padding=padding[position],
        ceil_mode=bool(call.args.get("ceil_mode")),
    )
    if window.padding >= window.extent:
        return None
    inner = [*padding[:position], 0, *padding[position + 1 :]]
    return Cut({call.first: window}, lambda band: {} if band.is_padded else {"padding": inner})


def _convolution(call: Operation, axis: int) -> Cut | None:
    kernel, groups = call.shape_of("weight")[2:], call.args["groups"]
    if axis == 0:
        return call.along(0)
    if call.args["transposed"]:
        return _spreading(call, axis, kernel) if axis > 1 else None
    if axis > 1:
        return windowed(call, axis, kernel, axis - 2)
    filters = call.by_rows("weight", "bias")
    if outgraph.label(call.args["weight"])[0] != 0:
        return None
    if groups == 1:
        return Cut(filters)
    made = call.shape[1] // groups
    inputs = Reach(1, call.shape_of()[1] // groups, made)
    return Cut({call.first: inputs, **filters}, lambda band: {"groups": band.shape[1] // made})


def _spreading(call: Operation, axis: int, kernel: list[int]) -> Cut | None:
    """A transposed convolution whose windows do not overlap."""
    stride, padding, dilation, extra = (
        call.per_axis(name, len(kernel))[axis - 2] if call.args[name] else 0
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    is_apart = (stride, padding, dilation, extra) == (kernel[axis - 2], 0, 1, 0)
    return Cut({call.first: Reach(axis, 1, stride)}) if is_apart else None


def _pool(call: Operation, axis: int) -> Cut | None:
    position = axis - len(call.shape) + 2
    if position < 0:
        return call.along(axis)
    return windowed(call, axis, call.per_axis("kernel_size", 2), position)


def _nearest(call: Operation, axis: int) -> Cut | None:
    if axis < 2:
        return call.along(axis)
    scales = [new / old for new, old in zip(call.shape[2:], call.shape_of()[2:], strict=True)]
    # With any other scale, rounding could pick another row in a band than in the whole.
    is_exact = all(scale >= 1 and math.log2(scale).is_integer() for scale in scales)
    if not is_exact or "scale_factors" not in call.args:
        return None
    if list(call.args["scale_factors"] or scales) != scales:
        return None
    return Cut(
        {call.first: Reach(axis, 1, int(scales[axis - 2]))},
        lambda band: {"output_size": band.shape[2:], "scale_factors": None},
    )


def _pad(call: Operation, axis: int) -> Cut | None:
    name = "pad" if "pad" in call.args else "padding"
    amounts, at = list(call.args[name]), 2 * (len(call.shape) - 1 - axis)
    before, after = amounts[at : at + 2] or (0, 0)
    inner = {name: [*amounts[:at], 0, 0, *amounts[at + 2 :]]}
    return bordered(call, axis, before, after, inner)


def bordered(
    call: Operation, axis: int, before: int, after: int, inner: dict[str, Any]
) -> Cut | None:
    """`inner` are the arguments for a band that touches neither border."""
    if min(before, after) < 0:
        return None
    if not before and not after:
        return call.along(axis)
    border = Border(axis, size=call.shape_of()[axis], before=before, after=after)
    return Cut({call.first: border}, lambda band: {} if band.is_padded else inner)


_NOT_ROW_FOR_ROW = (None, Axes.RESHAPE, Axes.INDEX)
RULES: dict[str, CutRule] = {
    **dict.fromkeys(facts.kinds(lambda known: known.axes not in _NOT_ROW_FOR_ROW), row_for_row),
    **dict.fromkeys(("view", "unsqueeze", "squeeze"), _reshape),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d"), _pool),
    **dict.fromkeys(facts.copying(Copy.PAD), _pad),
    quantization.QUANTIZE_PER_TENSOR: Operation.along,
    quantization.DEQUANTIZE_PER_TENSOR: Operation.along,
    quantization.QUANTIZE_PER_CHANNEL: _per_channel,
    quantization.DEQUANTIZE_PER_CHANNEL: _per_channel,
    "full_like": Operation.along,
    "convolution": _convolution,
    "upsample_nearest2d": _nearest,
}


def may_round_differently(call: Operation, axis: int) -> bool:
    """Whether an optimized kernel picks its arithmetic by sizes that this cut changes."""
    if call.kind in ("mm", "bmm", "linear"):
        return call.kind != "bmm" or axis != 0
    if call.kind in ("gelu", "elu", "cortex_m::quantize_per_tensor"):
        # Elements beyond the last whole vector go through scalar code.
        return bool(math.prod(call.shape) // call.shape[axis] % _WIDEST_VECTOR)
    if call.kind == "div":
        # A divisor of one element becomes a factor.
        divisor = call.args["other"]
        return isinstance(divisor, Node) and shapes.value(divisor).numel() == call.shape[axis]
    if call.kind in ("mean", "sum", "amax", "amin", "var", "_softmax", "_log_softmax"):
        return any(min(axes.reduced(call.node)) < f.axis for f in axes.feeding(call.node, axis))
    return False
