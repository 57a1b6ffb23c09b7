"""Writes `scaled_dot_product_attention` as two batched products around a softmax.

The stock decomposition scales and transposes all keys, repeats grouped keys and values, and
selects over the whole score matrix. Here the scale goes on the queries, a group's queries become
rows of one product, and the mask stays as small as it was made. Only rounding differs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.attention import masks
from unclone.fx_passes.attention.masks import Mask
from unclone.fx_passes.attention.operands import (
    Operands,
    operands_of,
    scaled,
    working_dtype,
)
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.builder import Builder
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# With so few query rows, transposing the scores is cheaper than transposing the keys.
FEW_ROWS = 16
_REASON = "attention without copies of the scores, keys or values"


@dataclass(frozen=True)
class Attention:
    """One call that is being rewritten. A backend may compute it in pieces."""

    build: Builder
    node: Node
    operands: Operands
    given_mask: Node | None
    # Builds the bias and the gate. Its argument says whether to drop the dimension of the heads.
    mask: Callable[[bool], Mask | None]

    def attend(self, operands: Operands, mask: Mask | None) -> Node:
        return _attend(self.build, self.node, operands, mask)


@rule(Dialect.ANY, exact=False, forgoes=("scaled_dot_product_attention",))
def rewrite_attention(rewriter: Rewriter) -> None:
    rewrite_each(rewriter, lambda whole: whole.attend(whole.operands, whole.mask(False)))


def rewrite_each(rewriter: Rewriter, compute: Callable[[Attention], Node]) -> None:
    prepared: dict[object, Mask] = {}
    for node in rewriter.calls("scaled_dot_product_attention"):
        operands = operands_of(rewriter, node)
        if isinstance(operands, str):
            rewriter.keep(node, Refusal(operands))
            continue
        build = rewriter.before(node)
        given = ops.arguments(node)["attn_mask"]
        given = given and masks.smallest(rewriter, given)
        mask = partial(_mask, rewriter, node, given, prepared=prepared)
        result = compute(Attention(build, node, operands, given, mask))
        result = build.cast(result, shapes.value(node).dtype)
        rewriter.replace(node, build.laid_out_like(result, node), "rewritten", _REASON)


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
        prepared[variant] = Mask(*build.trace(masks.bias_and_gate, ranked, dtype))
    return prepared[variant]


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
    swaps_values = has_few_rows and _is_transposed(value)

    def biased(scores: Tensor, bias: Tensor) -> Tensor:
        for_all = all(shapes.equal(size, 1) for size in bias.shape[:-2])
        if for_all and (operands.group == 1 or shapes.equal(bias.shape[-2], 1)):
            return scores + (bias if bias.dim() == 3 else bias.reshape(1, *bias.size()[-2:]))
        return scores.reshape(*outer, rows, slots) + bias

    def attention(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, gate: Tensor | None
    ) -> Tensor:
        if has_few_rows:
            scores = (k.reshape(batch, slots, width) @ q.mT).mT
        else:
            scores = q @ k.mT.reshape(batch, width, slots)
        scores = scores if bias is None else biased(scores, bias)
        weights = scores.softmax(-1).reshape(batch, stacked, slots)
        if swaps_values:
            result = (v.mT.reshape(batch, value_width, slots) @ weights.mT).mT
        else:
            result = weights @ v.reshape(batch, slots, value_width)
        result = result.reshape(*outer, rows, value_width)
        return result if gate is None else result * gate

    return build.trace(attention, query, key, value, *mask or (None, None))
