"""How the Cortex-M backend's kernels are cut, and how much scratch CMSIS-NN wants for a band."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from unclone.backends.memory import outgraph
from unclone.backends.memory.tiling import cuts
from unclone.backends.memory.tiling.cuts import Operation, Rule
from unclone.backends.memory.tiling.reach import Cut
from unclone.fx_passes.core import compat, ops, shapes

NAMESPACE = "cortex_m::"


def _height(call: Operation) -> int:
    return 1 if call.kind.endswith("_nhwc") else 2


def _convolution(call: Operation, axis: int) -> Cut | None:
    kernel = call.shape_of("weight")[1:3]
    if axis == 0:
        return call.along(0)
    # Four paddings must be TensorFlow's SAME, which a band's are not. And for one row under a
    # kernel of one row, CMSIS-NN changes to code that ExecuTorch knows to be wrong at some borders.
    if axis != _height(call) or len(call.args["padding"]) != 2 or kernel[0] == 1 < kernel[1]:
        return None
    return cuts.windowed(call, axis, kernel, 0)


def _pool(call: Operation, axis: int) -> Cut | None:
    if axis != _height(call) or call.args["ceil_mode"]:
        return None
    return cuts.windowed(call, axis, call.per_axis("kernel_size", 2), 0)


def _pad(call: Operation, axis: int) -> Cut | None:
    if len(call.shape) != 4 or call.shape[1] == 1:
        return None
    # Its lists follow the order in memory.
    at = outgraph.label(call.node).index(axis)
    lists = {name: list(call.args[name]) for name in ("pre_pad", "post_pad")}
    inner = {name: [*given[:at], 0, *given[at + 1 :]] for name, given in lists.items()}
    return cuts.bordered(call, axis, lists["pre_pad"][at], lists["post_pad"][at], inner)


def _rows_of_matrix(call: Operation, axis: int) -> Cut | None:
    return call.along(axis) if axis < len(call.shape) - 1 else None


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return {NAMESPACE + name: rule for name in names.split()}


RULES: dict[str, Rule] = {
    **_each("quantized_add quantized_mul quantized_div minimum maximum", cuts.elementwise),
    **_each("quantize_per_tensor dequantize_per_tensor quantized_activation", cuts.first_only),
    **_each("quantized_conv2d quantized_conv2d_nhwc", _convolution),
    **_each("quantized_depthwise_conv2d quantized_depthwise_conv2d_nhwc", _convolution),
    **_each("quantized_max_pool2d quantized_max_pool2d_nhwc", _pool),
    **_each("quantized_avg_pool2d quantized_avg_pool2d_nhwc", _pool),
    **_each("quantized_linear", _rows_of_matrix),
    **_each("softmax", cuts.across_dim),
    **_each("pad", _pad),
}


class ScratchSizes:
    """The graph does not name its processor, so this serves all that its own sizes agree with."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        calls = [n for n in nodes if ops.kind(n) in RULES and outgraph.scratch(n)]
        self._processors = [
            processor
            for processor in (_processors() if calls else ())
            if all(
                _required(node, ops.arguments(node), shapes.value(node), processor)
                == [scratch.meta[compat.SPEC].nbytes() for scratch in outgraph.scratch(node)]
                for node in calls
            )
        ]

    @property
    def are_known(self) -> bool:
        return bool(self._processors)

    def of_band(self, node: Node, args: Mapping[str, Any], result: Tensor) -> list[int]:
        wanted = (_required(node, args, result, processor) for processor in self._processors)
        return [max(sizes) for sizes in zip(*wanted, strict=True)]


def _processors() -> list[Any]:
    from executorch.backends.cortex_m.library import cmsis_nn

    return [cmsis_nn.Backend.MVE, cmsis_nn.Backend.DSP, cmsis_nn.Backend.SCALAR]


def _required(node: Node, args: Mapping[str, Any], result: Tensor, processor: Any) -> list[int]:
    """The backend's own answer, for which it wants an Edge node."""
    from executorch.backends.cortex_m.passes import scratch_buffer_sizes

    graph = Graph()

    def stand_in(operand: Node) -> Node:
        made = graph.placeholder(operand.name)
        made.meta["val"] = operand.meta.get("val")
        return made

    given = tuple(value for name, value in args.items() if name not in outgraph.out_names(node))
    target = compat.edge_operator("cortex_m", ops.kind(node).removeprefix(NAMESPACE), "")
    call = graph.call_function(target, map_arg(given, stand_in))
    call.meta["val"] = result
    return scratch_buffer_sizes.required_cmsis_nn_buffer_sizes(call, processor) or []
