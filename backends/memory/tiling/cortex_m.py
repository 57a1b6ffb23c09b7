"""How the Cortex-M backend's kernels are cut.

Several of these kernels choose their code by the sizes of their input, and some of that code is
wrong. So every band must make its kernel choose as it does for the whole tensor. A band then also
needs the same scratch memory as the whole, since CMSIS-NN sizes that by the code it chooses.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from unclone.backends.memory import outgraph
from unclone.backends.memory.tiling import cuts
from unclone.backends.memory.tiling.cuts import CutRule, Operation
from unclone.backends.memory.tiling.reach import Band, Cut, Reach
from unclone.fx_passes.core.shapes import CHANNELS_LAST

NAMESPACE = "cortex_m::"

# From the shape of a call's input and from its arguments, whatever decides which code runs.
_Choice = Callable[[list[int], Mapping[str, Any]], object]


def _choosing_alike(call: Operation, cut: Cut | None, choice: _Choice) -> Cut | None:
    """`cut`, but only for the bands at which the kernel chooses as it does for the whole."""
    if cut is None:
        return None
    shape, axis = call.shape_of(), cut.leading.axis

    def allows(rows: int, is_padded: bool) -> bool:
        args = {**call.args, **cut.adapt(Band(call.shape, is_padded))}
        return choice([*shape[:axis], rows, *shape[axis + 1 :]], args) == choice(shape, call.args)

    return replace(cut, allows=cache(allows))


def _height(call: Operation) -> int:
    return 1 if call.kind.endswith("_nhwc") else 2


def _convolution(call: Operation, axis: int) -> Cut | None:
    kernel, is_depthwise = call.shape_of("weight")[1:3], "depthwise" in call.kind

    def choice(shape: list[int], args: Mapping[str, Any]) -> object:
        padding, dilation = args["padding"], list(args["dilation"])
        is_pointwise = kernel == dilation == [1, 1] and not any(padding)
        # On Helium, the code for one row under a kernel of one row is wrong at some borders.
        is_one_row = shape[_height(call)] == kernel[0] == 1 and not is_pointwise
        # Depthwise convolutions have code of their own for one image, and for 3×3 with a thin pad.
        is_thinly_padded = kernel == [3, 3] and dilation == [1, 1] and max(padding) <= 1
        return is_one_row, is_depthwise and (shape[0] == 1, is_thinly_padded)

    if axis == 0:
        return _choosing_alike(call, call.along(0), choice)
    # A list of four paddings must be TensorFlow's SAME padding, and a band's paddings are not.
    if axis != _height(call) or len(call.args["padding"]) != 2:
        return None
    return _choosing_alike(call, cuts.windowed(call, axis, kernel, 0), choice)


def _pool(call: Operation, axis: int) -> Cut | None:
    if axis != _height(call) or call.args["ceil_mode"]:
        return None
    return cuts.windowed(call, axis, call.per_axis("kernel_size", 2), 0)


def _pad(call: Operation, axis: int) -> Cut | None:
    order = outgraph.label(call.node)
    if len(order) != 4 or call.shape[1] == 1:
        return None
    is_labelled = outgraph.label(call.args["input"]) == CHANNELS_LAST

    def reads_channels_last(shape: list[int], args: Mapping[str, Any]) -> bool:
        """The kernel assumes that order for one channel or one pixel, whatever the tensor says."""
        return is_labelled or shape[1] == 1 or shape[2:] == [1, 1]

    if reads_channels_last(call.shape_of(), call.args) != (order == CHANNELS_LAST):
        return None
    # The lists of amounts follow the order in memory.
    at = order.index(axis)
    lists = {name: list(call.args[name]) for name in ("pre_pad", "post_pad")}
    inner = {name: [*given[:at], 0, *given[at + 1 :]] for name, given in lists.items()}
    cut = cuts.bordered(call, axis, lists["pre_pad"][at], lists["post_pad"][at], inner)
    return _choosing_alike(call, cut, reads_channels_last)


def _extreme(call: Operation, axis: int) -> Cut | None:
    """CMSIS-NN's minimum and maximum broadcast with other code for each pattern of sizes."""
    is_broadcast = any(call.shape_of(name) != call.shape for name, _ in call.tensors())
    return None if is_broadcast else Cut(dict.fromkeys(call.tensors(), Reach(axis)))


def _rows_of_matrix(call: Operation, axis: int) -> Cut | None:
    return call.along(axis) if axis < len(call.shape) - 1 else None


def _each(names: str, rule: CutRule) -> dict[str, CutRule]:
    return {NAMESPACE + name: rule for name in names.split()}


RULES: dict[str, CutRule] = {
    **_each("minimum maximum", _extreme),
    **_each("quantize_per_tensor dequantize_per_tensor quantized_activation", Operation.along),
    **_each("quantized_conv2d quantized_conv2d_nhwc", _convolution),
    **_each("quantized_depthwise_conv2d quantized_depthwise_conv2d_nhwc", _convolution),
    **_each("quantized_max_pool2d quantized_max_pool2d_nhwc", _pool),
    **_each("quantized_avg_pool2d quantized_avg_pool2d_nhwc", _pool),
    **_each("quantized_linear", _rows_of_matrix),
    **_each("pad", _pad),
}
