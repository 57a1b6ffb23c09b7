"""Writes `scaled_dot_product_attention` as two batched products around a softmax.

The stock decomposition scales and transposes all keys, repeats grouped keys and values, and
selects over the whole score matrix. Here the scale goes on the queries, a group's queries become
rows of one product, and the mask stays as small as it was made. Only rounding differs.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.builder import Builder, Extent, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.rules import masks
from unclone.fx_passes.rules.broadcasts import broadcast_source
from unclone.fx_passes.rules.masks import Mask

# With so few query rows, transposing the scores is cheaper than transposing the keys.
_FEW_ROWS = 16


@dataclass(frozen=True)
class _Operands:
    """Queries [*batch, heads * group, rows, width]; keys and values [*batch, heads, slots, *]."""

    query: Node
    key: Node
    value: Node
    group: int


@rule(Dialect.ANY, exact=False, forgoes=("scaled_dot_product_attention",))
def rewrite_attention(rewriter: Rewriter) -> None:
    prepared: dict[object, Mask] = {}
    for node in rewriter.calls("scaled_dot_product_attention"):
        operands = _operands(rewriter, node)
        if isinstance(operands, str):
            rewriter.keep(node, Refusal(operands))
            continue
        build = rewriter.before(node)
        result = _attend(build, node, operands, _mask(rewriter, node, prepared))
        rewriter.replace(node, build.laid_out_like(result, node), "rewritten", _REASON)


_REASON = "attention without copies of the scores, keys or values"


def _operands(rewriter: Rewriter, node: Node) -> _Operands | str:
    args = ops.arguments(node)
    query, key, value = args["query"], args["key"], args["value"]
    q, k, v = map(shapes.value, (query, key, value))
    if args["dropout_p"] != 0 or isinstance(args["scale"], Node):
        return "it has dropout or a run-time scale"
    if q.dtype not in (torch.float32, torch.float64) or not q.dtype == k.dtype == v.dtype:
        return "PyTorch computes low-precision attention in float32"
    if rewriter.observes_strides or not isinstance(q.shape[-1], int) or 0 in _fixed(q, k, v):
        return "its heads are empty or of dynamic width, or `as_strided` may see its layout"
    if not q.dim() == k.dim() == v.dim() or not shapes.same_sizes(k.shape[:-1], v.shape[:-1]):
        return "its keys and values broadcast"
    if not shapes.same_sizes(q.shape[:-3], k.shape[:-3]):
        return "its batch dimensions broadcast"
    if not shapes.same_sizes(q.shape[:-1], shapes.value(node).shape[:-1]):
        return "its queries broadcast over the heads"
    if q.dim() == 2:
        return _Operands(query, key, value, 1)
    shared_key, shared_value = _ungrouped(rewriter, key), _ungrouped(rewriter, value)
    if shapes.equal(shapes.value(shared_key).shape[-3], shapes.value(shared_value).shape[-3]):
        key, value = shared_key, shared_value
    heads, shared = q.shape[-3], shapes.value(key).shape[-3]
    if shapes.equal(heads, shared):
        return _Operands(query, key, value, 1)
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared == 0:
        return _Operands(query, key, value, heads // shared)
    return "its head counts do not divide"


def _fixed(*tensors: torch.Tensor) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape if isinstance(size, int)]


def _ungrouped(rewriter: Rewriter, node: Node) -> Node:
    """The tensor whose heads `node` repeats, each several times in a row; else `node`."""
    shape = shapes.value(node).shape
    source = node
    if ops.kind(node) == "repeat_interleave":
        args = ops.arguments(node)
        by_heads = args.get("dim") in (-3, len(shape) - 3) and isinstance(args["repeats"], int)
        source = ops.first(node) if by_heads else node
    elif ops.kind(node) == "view":
        repeated = ops.first(node)
        single = broadcast_source(rewriter, repeated)
        large, small = shapes.value(repeated).shape, shapes.value(single).shape
        splits_heads = len(large) == len(shape) + 1 and shapes.same_sizes(
            [*large[:-4], *large[-2:]], [*shape[:-3], *shape[-2:]]
        )
        if splits_heads and shapes.same_sizes(small, [*large[:-3], 1, *large[-2:]]):
            source = _without_group_dim(rewriter, single, node)
    else:
        single = broadcast_source(rewriter, node)
        if shapes.same_sizes(shapes.value(single).shape, [*shape[:-3], 1, *shape[-2:]]):
            source = single
    return source if rewriter.stays_valid(source, source) else node


def _without_group_dim(rewriter: Rewriter, single: Node, before: Node) -> Node:
    shape = shapes.value(single).shape
    source = single
    while ops.kind(source) in ops.RESHAPES:
        source = ops.first(source)
        if shapes.same_sizes(shapes.value(source).shape, [*shape[:-3], *shape[-2:]]):
            return source
    return rewriter.before(before)(aten.squeeze.dim, single, len(shape) - 3)


def _mask(rewriter: Rewriter, node: Node, prepared: dict[object, Mask]) -> Mask | None:
    """The layers of a model mostly share one mask, so they share its bias and gate."""
    args, build = ops.arguments(node), rewriter.before(node)
    query, key, dtype = args["query"], args["key"], shapes.value(node).dtype
    if args["is_causal"]:
        extent = (str(shapes.value(query).shape[-2]), str(shapes.value(key).shape[-2]), dtype)
        if extent not in prepared:
            rows, slots = build.size(query, -2), build.size(key, -2)
            prepared[extent] = masks.causal(build, rows, slots, dtype)
        return prepared[extent]
    if args["attn_mask"] is None:
        return None
    mask = broadcast_source(rewriter, args["attn_mask"])
    known = rewriter.known.peek(mask)
    if known is not None and (known.all() if known.dtype == torch.bool else not known.any()):
        return None
    if (mask, dtype) not in prepared or not rewriter.stays_valid(mask, mask):
        ranked = build.with_rank(mask, max(shapes.value(mask).dim(), 2))
        prepared[mask, dtype] = masks.from_tensor(build, ranked, dtype)
    return prepared[mask, dtype]


def _product(build: Builder, factors: list[Extent]) -> Extent:
    product: Extent = math.prod(factor for factor in factors if isinstance(factor, int))
    for factor in ops.nodes_in(factors):
        product = factor if product == 1 else build(operator.mul, product, factor)
    return product


def _swap_last(build: Builder, node: Node) -> Node:
    rank = shapes.value(node).dim()
    return build.permute(node, [*range(rank - 2), rank - 1, rank - 2])


def _attend(build: Builder, node: Node, operands: _Operands, mask: Mask | None) -> Node:
    *outer, rows, width = build.sizes(operands.query)
    *shared, slots, value_width = build.sizes(operands.value)
    batch, stacked = _product(build, shared), _product(build, [operands.group, rows])
    scale = ops.arguments(node)["scale"]
    scale = 1 / math.sqrt(shapes.scalar(width)) if scale is None else scale

    query = build.view(build(aten.mul.Scalar, operands.query, scale), [batch, stacked, width])
    if isinstance(stacked, int) and stacked <= _FEW_ROWS:
        keys = build.view(operands.key, [batch, slots, width])
        scores = _swap_last(build, build(aten.bmm.default, keys, _swap_last(build, query)))
    else:
        keys = build.view(_swap_last(build, operands.key), [batch, width, slots])
        scores = build(aten.bmm.default, query, keys)

    if mask is not None:
        *mask_outer, mask_rows, _ = shapes.value(mask.bias).shape
        for_all = all(shapes.equal(size, 1) for size in mask_outer)
        if for_all and (operands.group == 1 or shapes.equal(mask_rows, 1)):
            scores = build(aten.add.Tensor, scores, build.with_rank(mask.bias, 3))
        else:
            scores = build(aten.add.Tensor, build.view(scores, [*outer, rows, slots]), mask.bias)
    weights = build.view(build(aten._softmax.default, scores, -1, False), [batch, stacked, slots])
    values = build.view(operands.value, [batch, slots, value_width])
    result = build.view(build(aten.bmm.default, weights, values), [*outer, rows, value_width])
    if mask is None or mask.gate is None:
        return result
    return build(aten.mul.Tensor, result, mask.gate)
