"""Runs an attention in pieces: a large one, and one that a delegate could not reshape."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.attention.masks import Mask
from unclone.fx_passes.attention.operands import Operands, scaled
from unclone.fx_passes.attention.products import Attention, rewrite_each
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

MOST_SCORES = 4 << 20
# XNNPACK packs the keys and values again for each block of queries, so blocks stay large.
FEWEST_ROWS = 512
# Each piece adds to the time that lowering takes. Beyond about this many, pieces grow instead.
MOST_PIECES = 32
_ROWS = -2
_HEADS_FIRST = [0, 2, 1, 3]


@rule(Dialect.ANY, exact=False, forgoes=("scaled_dot_product_attention",))
def attend_in_pieces(rewriter: Rewriter) -> None:
    rewrite_each(rewriter, _whole_or_in_pieces)


def _whole_or_in_pieces(attention: Attention) -> Node:
    build, operands = attention.build, attention.operands
    if needs_sliced_heads(operands, attention.given_mask):
        scale = partial(scaled, build, attention.node)
        return head_by_head(build, operands, attention.mask(True), scale)
    return in_pieces(build, operands, attention.mask(False), attention.attend)


def in_pieces(
    build: Builder,
    operands: Operands,
    mask: Mask | None,
    attend: Callable[[Operands, Mask | None], Node],
    limit: int = 0,
) -> Node:
    """By batch, then by head, then by blocks of queries, until no piece has over `limit` scores.

    A delegate's workspace then never holds all the scores.
    """
    query, key = shapes.value(operands.query), shapes.value(operands.key)
    if not shapes.is_static(query) or not shapes.is_static(key):
        return attend(operands, mask)
    dim = next((dim for dim in range(-key.dim(), _ROWS) if key.shape[dim] > 1), _ROWS)
    count = (query if dim == _ROWS else key).shape[dim]
    scores = math.prod(query.shape[:-1]) * key.shape[_ROWS]
    limit = limit or max(MOST_SCORES, math.ceil(scores / MOST_PIECES))
    most = max(count * limit // scores, FEWEST_ROWS if dim == _ROWS else 1)
    if most >= count:
        return attend(operands, mask)
    step = math.ceil(count / math.ceil(count / most))

    def part(node: Node, start: int) -> Node:
        """Grouped queries, and a mask for them, have several heads for each of the keys'."""
        shape = shapes.value(node).shape
        if len(shape) < -dim or shape[dim] == 1:
            return node
        each, end = shape[dim] // count, min(start + step, count)
        return build(aten.slice.Tensor, node, len(shape) + dim, start * each, end * each)

    results = []
    for start in range(0, count, step):
        piece = replace(operands, query=part(operands.query, start))
        if dim != _ROWS:
            piece = replace(piece, key=part(piece.key, start), value=part(piece.value, start))
        own = mask and Mask(part(mask.bias, start), mask.gate and part(mask.gate, start))
        results.append(in_pieces(build, piece, own, attend, limit))
    return build(aten.cat.default, results, query.dim() + dim)


def _is_split_into_heads(node: Node) -> bool:
    """Whether it is the usual view of a tensor of [batch, tokens, heads * width]."""
    if ops.kind(node) not in ops.PERMUTES or ops.permutation(node) != _HEADS_FIRST:
        return False
    if ops.kind(view := ops.first(node)) != "view":
        return False
    *outer, heads, width = shapes.value(view).shape
    was_flat = shapes.same_sizes(shapes.value(ops.first(view)).shape, [*outer, heads * width])
    return was_flat and isinstance(heads, int) and isinstance(width, int) and heads <= MOST_PIECES


def needs_sliced_heads(operands: Operands, mask: Node | None) -> bool:
    """Whether a dynamic batch of dynamic length had its heads split in the usual way.

    XNNPACK's reshape takes one dynamic size at most, so it can neither split those heads nor merge
    them. But each head is a slice of the last dimension.
    """
    split = operands.query, operands.key, operands.value
    if all(shapes.view_sizes(shapes.value(node).shape) for node in split):
        return False
    mask_heads = shapes.value(mask).shape[-3:-2] if mask else ()
    masks_heads_alike = all(shapes.equal(size, 1) for size in mask_heads)
    return masks_heads_alike and all(map(_is_split_into_heads, split))


def head_by_head(
    build: Builder, operands: Operands, mask: Mask | None, scale: Callable[[Node], Node]
) -> Node:
    """The mask must have no dimension for the heads."""
    flat = [ops.first(ops.first(n)) for n in (operands.query, operands.key, operands.value)]
    batch, heads, rows, _ = build.sizes(operands.query)
    merged = build.trace(_each_head, scale(flat[0]), *flat[1:], heads, operands.group, *mask or ())
    merged = build.cast(merged, shapes.value(operands.query).dtype)
    width = shapes.value(operands.value).shape[-1]
    return build.permute(build.view(merged, [batch, rows, heads, width]), _HEADS_FIRST)


def _each_head(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    group: int,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    def part(whole: Tensor, number: int, count: int) -> Tensor:
        width = whole.shape[-1] // count
        return whole[..., number * width : (number + 1) * width]

    keys, values, results = keys.to(queries.dtype), values.to(queries.dtype), []
    for head in range(heads):
        own_keys = part(keys, head // group, heads // group).mT
        scores = part(queries, head, heads) @ own_keys
        weights = (scores if bias is None else scores + bias).softmax(-1)
        results.append(weights @ part(values, head // group, heads // group))
    return torch.cat(results, 2) if gate is None else torch.cat(results, 2) * gate
