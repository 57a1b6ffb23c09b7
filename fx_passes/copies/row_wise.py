"""The operators through which a slice can move up: the table of axes, attention and torchao's."""

from __future__ import annotations

from torch.fx import Node

from unclone.fx_passes.copies.broadcasts import broadcast_source
from unclone.fx_passes.core import axes, filled_attention, ops, shapes
from unclone.fx_passes.core.axes import Feed
from unclone.fx_passes.core.facts import Axes
from unclone.fx_passes.core.quantization import CHOOSE_AFFINE, DEQUANTIZE_AFFINE, QUANTIZE_AFFINE
from unclone.fx_passes.core.rewriter import Rewriter

# What lies between the products of a transformer's layer.
_CROSSED = (Axes.SAME, Axes.BROADCAST, Axes.ALONG_DIM, Axes.PERMUTE, Axes.LAYER_NORM)


def feeding(rewriter: Rewriter, node: Node, dim: int) -> list[Feed]:
    """Empty unless a slice along `dim` of the result may be taken of these operands instead."""
    kind, case = ops.kind(node), ops.facts_of(node).axes
    if kind in (CHOOSE_AFFINE, QUANTIZE_AFFINE, DEQUANTIZE_AFFINE, "getitem"):
        return _of_quantization(node, dim)
    if not shapes.is_tensor(node) or ops.schema(node) is None or ops.nodes_in(node.kwargs):
        return []
    args, shape = ops.arguments(node), shapes.value(node).shape
    is_rows = dim == len(shape) - 2
    if kind == filled_attention.KIND:
        return axes.along(node, 0, "query", "last", "first", "bias") if dim == 0 else []
    if kind == "scaled_dot_product_attention":
        mask = args["attn_mask"] and broadcast_source(rewriter, args["attn_mask"])
        has_one_row = not mask or shapes.equal((1, *shapes.value(mask).shape)[-2], 1)
        is_plain = has_one_row and not args["is_causal"] and not ops.is_random(node)
        return axes.along(node, dim) if is_rows and is_plain else []
    feeds = axes.feeding(node, dim)
    if case is Axes.PRODUCT and feeds and (is_rows or kind == "linear"):
        # A slice between a dequantize and its product would keep a backend from fusing them.
        left = args["mat1"] if kind == "addmm" else ops.first(node)
        return feeds if not ops.is_foreign(left) or is_quantized_by_rows(left, dim) else []
    if case is Axes.RESHAPE:
        # The new reshape can infer one dynamic size, and no more.
        return feeds if shapes.view_sizes([*shape[:dim], *shape[dim + 1 :]]) is not None else []
    is_crossed = case in _CROSSED or (case is Axes.REDUCTION and args.get("keepdim"))
    return feeds if is_crossed and not ops.is_foreign(node) else []


def is_quantized_by_rows(dequantize: Node, dim: int) -> bool:
    """Whether its scales are chosen at run time for each row, and it has one reader alone."""
    if ops.kind(dequantize) != DEQUANTIZE_AFFINE:
        return False
    if ops.kind(quantize := ops.first(dequantize)) != QUANTIZE_AFFINE:
        return False
    scales = set(ops.nodes_in([quantize.args[2:4], dequantize.args[2:4]]))
    if len(scales) != 2 or not all(map(_is_chosen, scales)) or len({*map(ops.first, scales)}) != 1:
        return False
    inner = {quantize, *scales, *map(ops.first, scales)}
    is_private = all(set(node.users) <= inner | {dequantize} for node in inner)
    by_rows = all(_of_quantization(node, dim) for node in (*inner, dequantize))
    return is_private and by_rows and len(dequantize.users) == 1


def _is_chosen(scale: Node) -> bool:
    return ops.kind(scale) == "getitem" and ops.kind(ops.first(scale)) == CHOOSE_AFFINE


def _of_quantization(node: Node, dim: int) -> list[Feed]:
    if ops.kind(node) == "getitem":
        # The scale and the zero point come from one call, so neither can be sliced alone.
        go_together = all(other.users == node.users for other in ops.first(node).users)
        return [Feed("", None, ops.first(node), dim)] if _is_chosen(node) and go_together else []
    *leading, _ = ops.arguments(node)["block_size"]
    if set(leading) != {1} or dim >= len(leading):
        return []
    scales = [] if ops.kind(node) == CHOOSE_AFFINE else axes.along(node, dim, "scale", "zero_point")
    are_chosen = all(ops.kind(scale.operand) == "getitem" for scale in scales)
    return axes.along(node, dim) + scales if are_chosen else []
