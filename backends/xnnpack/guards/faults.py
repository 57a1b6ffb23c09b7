"""Operators that XNNPACK's partitioner takes, but its backend computes wrongly or fails on.

Each guard returns a sentence, or None. It serves ATen and Edge nodes alike, since an operator that
XNNPACK wants whole has to be turned down before decomposition.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from unclone.backends.xnnpack.guards.empty_tensors import why_too_empty
from unclone.backends.xnnpack.guards.quantized_weights import why_unpackable
from unclone.fx_passes.core import compat, ops, quantization, shapes

MOST_DIMS = 6

Guard = Callable[[Node, dict[str, Any]], str | None]


def _shape(node: Node) -> tuple[shapes.Size, ...]:
    return tuple(shapes.value(node).shape)


def _needs_batch(node: Node, _: dict[str, Any]) -> str | None:
    return None if len(_shape(ops.first(node))) == 4 else "XNNPACK takes it for 4-D tensors only"


def _average(node: Node, args: dict[str, Any]) -> str | None:
    if args["divisor_override"] is not None and any(args["padding"]):
        return "XNNPACK ignores `divisor_override` where the window covers padding"
    return _sums_in_float16(node, args) or _needs_batch(node, args)


def _sums_in_float16(node: Node, _: dict[str, Any]) -> str | None:
    is_float16 = shapes.value(node).dtype == torch.float16
    return "XNNPACK would add it up in float16, which can overflow" if is_float16 else None


def _resize(node: Node, args: dict[str, Any]) -> str | None:
    if args.get("scale_factors") and not args["align_corners"]:
        sizes = zip(
            _shape(ops.first(node))[2:], _shape(node)[2:], args["scale_factors"], strict=True
        )
        if any(isinstance(old, int) and old * scale != new for old, new, scale in sizes):
            return "XNNPACK scales by the ratio of the sizes, which is not `scale_factor` here"
    return _needs_batch(node, args)


def _linear(node: Node, args: dict[str, Any]) -> str | None:
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return "XNNPACK ignores `alpha` and `beta`"
    if "weight" in args and len(_shape(args["weight"])) != 2:
        return "XNNPACK takes only a matrix as the weight"
    bias = args.get("bias", args.get("self"))
    if bias is not None and not shapes.same_sizes(_shape(bias), _shape(node)[-1:]):
        return "XNNPACK reads any bias as one value for each column"
    return None


def _maximum(node: Node, args: dict[str, Any]) -> str | None:
    shape, dim = _shape(ops.first(node)), args.get("dim")
    if len(shape) == 4 and dim in (2, 3) and args["keepdim"] and isinstance(shape[dim], int):
        return None
    return "XNNPACK makes it a pooling, which runs over a fixed height or width only"


def _slice(node: Node, args: dict[str, Any]) -> str | None:
    start, size = args["start"], _shape(ops.first(node))[args["dim"]]
    if isinstance(start, int) and isinstance(size, int) and start < -size:
        return "XNNPACK does not clamp a start that lies before the first element"
    return None


def _hardtanh(node: Node, _: dict[str, Any]) -> str | None:
    # Export leaves out an upper bound that equals the default.
    return "XNNPACK's backend fails on it without an upper bound" if len(node.args) == 2 else None


def _gelu(node: Node, args: dict[str, Any]) -> str | None:
    if args["approximate"] != "none" and not compat.XNNPACK_KNOWS_TANH_GELU:
        return "this XNNPACK backend ignores `approximate`"
    return None


def _prelu(node: Node, args: dict[str, Any]) -> str | None:
    if not compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS:
        return "on Android and iOS, this XNNPACK backend frees the slopes while it needs them"
    return _needs_batch(node, args)


def _reshapes(node: Node, _: dict[str, Any]) -> str | None:
    if sum(not isinstance(size, int) for size in _shape(node)) > 1:
        return "it needs a reshape, and XNNPACK's can have only one dynamic size"
    return None


def _batch_norm(node: Node, args: dict[str, Any]) -> str | None:
    """The backend makes it a convolution."""
    return _reshapes(ops.first(node), args) if len(_shape(ops.first(node))) == 3 else None


def _convolution(node: Node, args: dict[str, Any]) -> str | None:
    # A list of one stands for both dimensions.
    pairs = zip((args["output_padding"] * 2)[:2], (args["stride"] * 2)[:2], strict=True)
    if any(padding >= stride for padding, stride in pairs):
        return "XNNPACK needs `output_padding` to be less than the stride"
    return _reshapes(node, args) if len(_shape(node)) == 3 else None


GUARDS: dict[str, Guard] = {
    "avg_pool2d": _average,
    "mean": _sums_in_float16,
    "max_pool2d": _needs_batch,
    "prelu": _prelu,
    "upsample_bilinear2d": _resize,
    "addmm": _linear,
    "linear": _linear,
    "max": _maximum,
    "slice": _slice,
    "hardtanh": _hardtanh,
    "gelu": _gelu,
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "unsqueeze": _reshapes,
}


def why_wrong(node: Node, state: Collection[Node]) -> str | None:
    """Why XNNPACK must not get `node`, which one of its configs would take."""
    operands = [n for n in node.all_input_nodes if n.op != "get_attr"]
    tensors = [shapes.value(n) for n in (node, *operands) if shapes.is_tensor(n)]
    if any(tensor.dim() > MOST_DIMS for tensor in tensors):
        return f"XNNPACK has at most {MOST_DIMS} dimensions"
    # Before Edge, a permute is a view. There it becomes a copy in a layout that XNNPACK knows.
    orders = map(shapes.dim_order, tensors)
    if ops.is_edge(node) and any(one not in (sorted(one), shapes.CHANNELS_LAST) for one in orders):
        return "XNNPACK takes any layout but channels-last for contiguous"
    if any(weight in state for weight in packed_operands(node)):
        return "XNNPACK would pack the state's first value as a weight"
    if reasons := list(filter(None, map(why_unpackable, packed_operands(node)))):
        return reasons[0]
    if changes_scale_by_moving(node):
        return "XNNPACK moves integers as they are, though the scale changes here"
    if reason := why_too_empty(node):
        return reason
    guard = GUARDS.get(ops.kind(node))
    return guard(node, ops.arguments(node)) if guard else None


def changes_scale_by_moving(node: Node) -> bool:
    """Whether the backend would move integers between two quantizations that differ."""
    if not ops.is_copy(node) or len(node.users) != 1:
        return False
    operands, (reader,) = node.all_input_nodes, node.users
    if {*map(ops.kind, operands)} != {quantization.DEQUANTIZE_PER_TENSOR}:
        return False
    is_quantized = ops.kind(reader) == quantization.QUANTIZE_PER_TENSOR
    return is_quantized and any(operand.args[1:3] != reader.args[1:3] for operand in operands)


def packed_operands(node: Node) -> list[Node]:
    """The operands that XNNPACK reads once, when it loads."""
    kind = ops.kind(node)
    if kind == "addmm":
        return ops.nodes_in(node.args[::2])
    packs = kind in ("linear", "convolution", "mm", "prelu") or "batch_norm" in kind
    return ops.nodes_in(node.args[1:]) if packs else []
