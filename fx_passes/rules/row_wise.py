"""Which operators compute each step along a dimension from the same step of their operands."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.fx import Node

from unclone.fx_passes.core import filled_attention, ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.rules.broadcasts import broadcast_source

# For the position of each argument that has those steps, the dimension in which it has them.
Steps = dict[int, int]

PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm")
_POINTWISE = ops.ELEMENTWISE | {"silu", "mish", "hardswish", "relu6", "clone", "_to_copy", "to"}
_ALONG_A_DIM = ("softmax", "_softmax", "log_softmax", "_log_softmax", "slice", "cumsum")
_REDUCTIONS = ("mean", "sum", "amax", "amin")
_CHOOSE, _QUANTIZE, _DEQUANTIZE = (
    f"torchao::{name}_affine" for name in ("choose_qparams", "quantize", "dequantize")
)


def steps_of(rewriter: Rewriter, node: Node, dim: int) -> Steps | None:
    """None unless steps along `dim` of the result can be computed apart."""
    kind = ops.kind(node)
    if node.op != "call_function" or ops.written(node) or ops.is_random(node):
        return None
    if kind in (_CHOOSE, _QUANTIZE, _DEQUANTIZE, "getitem"):
        return _of_quantization(node, dim)
    if not shapes.is_tensor(node) or ops.schema(node) is None or ops.nodes_in(node.kwargs):
        return None
    args, rank = ops.arguments(node), shapes.value(node).dim()
    if kind in _POINTWISE:
        return _broadcast(node, dim, range(len(node.args)))
    if kind == filled_attention.KIND:
        by_token = [at for at in (0, 3, 4, 6) if node.args[at] is not None]
        return dict.fromkeys(by_token, 0) if dim == 0 else None
    if kind in ops.PERMUTES:
        return {0: ops.permutation(node)[dim]}
    if kind in ops.RESHAPES:
        return _of_reshape(node, dim)
    if kind in PRODUCTS:
        return _of_product(node, dim)
    if kind in ("layer_norm", "rms_norm"):
        return {0: dim} if dim < rank - len(args["normalized_shape"]) else None
    if kind in _ALONG_A_DIM:
        return {0: dim} if args["dim"] % rank != dim else None
    if kind in _REDUCTIONS and args.get("keepdim") and args["dim"]:
        return {0: dim} if dim not in [each % rank for each in args["dim"]] else None
    if kind == "scaled_dot_product_attention" and dim == rank - 2 and not args["is_causal"]:
        mask = args["attn_mask"]
        if mask is None:
            return {0: dim}
        rows = (1, *shapes.value(broadcast_source(rewriter, mask)).shape)[-2]
        return _broadcast(node, dim, (0, 3)) if shapes.equal(rows, 1) else None
    return None


def _broadcast(node: Node, dim: int, positions: Iterable[int]) -> Steps:
    from_end = dim - shapes.value(node).dim()
    return {
        position: tensor.dim() + from_end
        for position in positions
        if shapes.is_tensor(operand := node.args[position])
        if (tensor := shapes.value(operand)).dim() >= -from_end  # type: ignore[arg-type]
        if not shapes.equal(tensor.shape[from_end], 1)
    }


def _of_reshape(node: Node, dim: int) -> Steps | None:
    old, new = shapes.value(ops.first(node)).shape, shapes.value(node).shape
    if shapes.view_sizes([*new[:dim], *new[dim + 1 :]]) is None:
        return None
    for position, size in enumerate(old):
        starts_alike = shapes.equal(math.prod(old[:position]), math.prod(new[:dim]))
        if starts_alike and shapes.equal(size, new[dim]):
            return {0: position}
    return None


def _of_product(node: Node, dim: int) -> Steps | None:
    rank, kind = shapes.value(node).dim(), ops.kind(node)
    *_, left, right = ops.nodes_in(node.args[: 3 if kind == "addmm" else 2])
    if shapes.value(right).dim() < 2 or shapes.value(left).dim() < 2:
        return None
    # A slice between a dequantize and its product would keep a backend from fusing them.
    if ops.is_foreign(left) and not is_quantized_by_rows(left, dim):
        return None
    if kind == "linear":
        has_row_bias = len(node.args) > 2 and node.args[2] and shapes.value(node.args[2]).dim() > 1  # type: ignore[arg-type]
        return {0: dim} if dim < rank - 1 and not has_row_bias else None
    return _broadcast(node, dim, (0, 1) if kind == "addmm" else (0,)) if dim == rank - 2 else None


def is_quantized_by_rows(dequantize: Node, dim: int) -> bool:
    """By scales that are chosen at run time for each row, and for one reader alone."""
    if ops.kind(dequantize) != _DEQUANTIZE or ops.kind(ops.first(dequantize)) != _QUANTIZE:
        return False
    quantize = ops.first(dequantize)
    scales = ops.nodes_in([quantize.args[2:4], dequantize.args[2:4]])
    if not all(ops.kind(n) == "getitem" and ops.kind(ops.first(n)) == _CHOOSE for n in scales):
        return False
    if len(set(scales)) != 2 or len(set(map(ops.first, scales))) != 1:
        return False
    inner = {quantize, *scales, *map(ops.first, scales)}
    is_private = all(set(node.users) <= inner | {dequantize} for node in inner)
    by_rows = all(_of_quantization(node, dim) for node in (*inner, dequantize))
    return is_private and by_rows and len(dequantize.users) == 1


def _of_quantization(node: Node, dim: int) -> Steps | None:
    if ops.kind(node) == "getitem":
        return {0: dim} if ops.kind(ops.first(node)) == _CHOOSE else None
    *leading, _ = ops.arguments(node)["block_size"]
    if set(leading) != {1} or dim >= len(leading):
        return None
    if ops.kind(node) == _CHOOSE:
        return {0: dim}
    scales = {at: node.args[at] for at in (2, 3) if at < len(node.args) and node.args[at]}
    are_chosen = all(ops.kind(scale) == "getitem" for scale in ops.nodes_in(scales))
    return dict.fromkeys([0, *scales], dim) if are_chosen else None
