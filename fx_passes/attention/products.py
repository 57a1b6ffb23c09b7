"""Writes `scaled_dot_product_attention` as two batched products around a softmax.

The stock decomposition scales and transposes all keys, repeats grouped keys and values, and
selects over the whole score matrix. Here the scale goes on the queries, a group's queries become
rows of one product, and the mask stays as small as it was made. Only rounding differs.
"""

from __future__ import annotations

from functools import partial

import torch
from torch.fx import Node

from unclone.fx_passes.attention import masks
from unclone.fx_passes.attention.masks import Mask
from unclone.fx_passes.attention.operands import (
    Operands,
    operands_of,
    scaled,
    working_dtype,
)
from unclone.fx_passes.attention.pieces import head_by_head, in_pieces, needs_sliced_heads
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# With so few query rows, transposing the scores is cheaper than transposing the keys.
FEW_ROWS = 16


@rule(Dialect.ANY, exact=False, forgoes=("scaled_dot_product_attention",))
def rewrite_attention(rewriter: Rewriter) -> None:
    prepared: dict[object, Mask] = {}
    for node in rewriter.calls("scaled_dot_product_attention"):
        operands = operands_of(rewriter, node)
        if isinstance(operands, str):
            rewriter.keep(node, Refusal(operands))
            continue
        build = rewriter.before(node)
        given = ops.arguments(node)["attn_mask"]
        given = given and masks.smallest(rewriter, given)
        is_sliced = rewriter.options.cuts_scores and needs_sliced_heads(operands, given)
        attend, mask = (
            partial(_attend, build, node),
            _mask(rewriter, node, given, is_sliced, prepared),
        )
        if is_sliced:
            result = head_by_head(build, operands, mask, partial(scaled, build, node))
        elif rewriter.options.cuts_scores:
            result = in_pieces(build, operands, mask, attend)
        else:
            result = attend(operands, mask)
        result = build.cast(result, shapes.value(node).dtype)
        rewriter.replace(node, build.laid_out_like(result, node), "rewritten", _REASON)


_REASON = "attention without copies of the scores, keys or values"


def _mask(
    rewriter: Rewriter,
    node: Node,
    mask: Node | None,
    drops_heads: bool,
    prepared: dict[object, Mask],
) -> Mask | None:
    """The bias and gate for this attention's mask. Layers with the same mask share them."""
    args, build = ops.arguments(node), rewriter.before(node)
    query, key, dtype = args["query"], args["key"], working_dtype(node)
    if args["is_causal"]:
        extent = (str(shapes.value(query).shape[-2]), str(shapes.value(key).shape[-2]), dtype)
        if extent not in prepared:
            rows, slots = build.size(query, -2), build.size(key, -2)
            prepared[extent] = masks.causal(build, rows, slots, dtype)
        return prepared[extent]
    if mask is None:
        return None
    known = rewriter.known.peek(mask)
    if known is not None and (known.all() if known.dtype == torch.bool else not known.any()):
        return None
    variant = mask, dtype, drops_heads
    if variant not in prepared or not rewriter.stays_valid(mask, mask):
        ranked = build.with_rank(mask, max(shapes.value(mask).dim(), 2))
        if drops_heads:
            sizes = build.sizes(ranked)
            ranked = build.view(ranked, [*sizes[:-3], *sizes[-2:]])
        prepared[variant] = masks.from_tensor(build, ranked, dtype)
    return prepared[variant]


def _swap_last(build: Builder, node: Node) -> Node:
    rank = shapes.value(node).dim()
    return build.permute(node, [*range(rank - 2), rank - 1, rank - 2])


def _is_transposed(node: Node) -> bool:
    """Whether `node` lies in memory with its last two dimensions swapped.

    Its transpose is then free, and can be a product's left operand, which a backend does not
    repack.
    """
    tensor, rank = shapes.value(node), shapes.value(node).dim()
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    return not shapes.is_contiguous(tensor) and shapes.is_dense(tensor, swapped)


def _attend(build: Builder, node: Node, operands: Operands, mask: Mask | None) -> Node:
    *outer, rows, width = build.sizes(operands.query)
    *shared, slots, value_width = build.sizes(operands.value)
    batch, stacked = build.product(shared), build.product([operands.group, rows])
    key, value = (build.cast(n, working_dtype(node)) for n in (operands.key, operands.value))

    query = build.view(scaled(build, node, operands.query), [batch, stacked, width])
    has_few_rows = isinstance(stacked, int) and stacked <= FEW_ROWS
    if has_few_rows:
        keys = build.view(key, [batch, slots, width])
        scores = _swap_last(build, build(aten.bmm.default, keys, _swap_last(build, query)))
    else:
        keys = build.view(_swap_last(build, key), [batch, width, slots])
        scores = build(aten.bmm.default, query, keys)

    if mask is not None:
        *mask_outer, mask_rows, _ = shapes.value(mask.bias).shape
        for_all = all(shapes.equal(size, 1) for size in mask_outer)
        if for_all and (operands.group == 1 or shapes.equal(mask_rows, 1)):
            scores = build(aten.add.Tensor, scores, build.with_rank(mask.bias, 3))
        else:
            scores = build(aten.add.Tensor, build.view(scores, [*outer, rows, slots]), mask.bias)
    weights = build.view(build(aten._softmax.default, scores, -1, False), [batch, stacked, slots])
    if has_few_rows and _is_transposed(value):
        values = build.view(_swap_last(build, value), [batch, value_width, slots])
        result = _swap_last(build, build(aten.bmm.default, values, _swap_last(build, weights)))
    else:
        result = build(aten.bmm.default, weights, build.view(value, [batch, slots, value_width]))
    result = build.view(result, [*outer, rows, value_width])
    if mask is None or mask.gate is None:
        return result
    return build(aten.mul.Tensor, result, mask.gate)
