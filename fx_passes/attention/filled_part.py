"""Makes attention over a cache read only the slots that its mask leaves visible."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from unclone.fx_passes.attention import masks
from unclone.fx_passes.attention.operands import Operands, operands_of, scaled
from unclone.fx_passes.attention.visible_slots import Visible, visible_slots
from unclone.fx_passes.copies import indexing, regions
from unclone.fx_passes.copies.broadcasts import broadcast_source
from unclone.fx_passes.core import filled_attention, ops, programs, shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# Below this, the loop's own instructions cost more than the slots that it skips.
_FEWEST_SLOTS = 128
# A bias this far below its row's highest hides the slot: its weight is 0 for scores below 1e29.
_SHUT = -1e30
_REASON = "attention over the filled part of the cache only"


@dataclass(frozen=True)
class _Visibility:
    last: Node
    first: Node | None
    window: int
    bias: Node | None
    # 0 for a query that sees nothing. It broadcasts against the attention's result.
    gate: Node | None


@rule(Dialect.ATEN, exact=False, in_bodies=False)
def attend_over_filled_part(rewriter: Rewriter) -> None:
    if not rewriter.options.expands_attention:
        return
    visibilities: dict[object, _Visibility] = {}
    stored = [
        n for n in rewriter.graph.find_nodes(op="placeholder") if n.users and n in rewriter.known
    ]
    for node in rewriter.calls("scaled_dot_product_attention"):
        operands = operands_of(rewriter, node)
        if isinstance(operands, str) or not _reads_a_masked_cache(rewriter, node, operands):
            continue
        build = rewriter.before(node)
        mask = broadcast_source(rewriter, ops.arguments(node)["attn_mask"])
        key = (mask, str(shapes.value(operands.query).shape[:-1]), operands.group)
        if key not in visibilities or not rewriter.stays_valid(mask, mask):
            visibilities[key] = _visibility_of(rewriter, build, mask, operands)
        result = build.cast(
            _attend(build, node, operands, visibilities[key]), shapes.value(node).dtype
        )
        rewriter.replace(node, build.laid_out_like(result, node), "rewritten", _REASON)
    # Drop constants that are now unused, such as a full mask. ExecuTorch would still store them.
    for node in filter(lambda node: not node.users, stored):
        programs.drop_input(rewriter.program, node)


def _reads_a_masked_cache(rewriter: Rewriter, node: Node, operands: Operands) -> bool:
    args = ops.arguments(node)
    q, k, v = map(shapes.value, (operands.query, operands.key, operands.value))
    if args["attn_mask"] is None or args["is_causal"] or q.dtype == torch.float64:
        return False
    is_fixed = all(isinstance(size, int) for size in (*q.shape[:-2], *k.shape, *v.shape))
    if not is_fixed or k.shape[-2] < _FEWEST_SLOTS:
        return False
    if shapes.is_data_dependent(q) or not shapes.is_bounded(q.shape[-2]):
        return False
    mask = broadcast_source(rewriter, args["attn_mask"])
    varies = shapes.same_sizes(shapes.value(mask).shape[-1:], [k.shape[-2]])
    return varies and mask not in rewriter.known and _is_cache(rewriter, operands.key)


def _is_cache(rewriter: Rewriter, node: Node) -> bool:
    """Whether it is state that a method updates, or a view or copy of such state."""
    while ops.kind(node) in ops.STRIDED_VIEWS | ops.SCATTERS | {"clone", "_to_copy", "to"}:
        if ops.kind(node) in ops.SCATTERS:
            return True
        node = ops.first(node)
    return node.op == "placeholder" and rewriter.aliases.is_updated(node)


def _visibility_of(
    rewriter: Rewriter, build: Builder, mask: Node, operands: Operands
) -> _Visibility:
    tokens, slots = build.size(operands.query, -2), shapes.value(operands.key).shape[-2]
    if visible := visible_slots(rewriter, build, mask, slots):
        return _from_ends(build, visible, tokens, slots)
    return _from_values(build, mask, operands, tokens, slots)


def _from_ends(build: Builder, visible: Visible, tokens: Extent, slots: int) -> _Visibility:
    """A query that sees nothing is given some slot, and then its result is zeroed."""
    last, first = build(aten.clamp.default, visible.last, 0, slots - 1), None
    if visible.first is None:
        sees = build(aten.ge.Scalar, visible.last, 0)
    else:
        start = build(aten.clamp.default, visible.first, 0)
        sees = build(aten.le.Tensor, start, build(aten.minimum.default, visible.last, last))
        first = build.expand(build(aten.minimum.default, start, last), [tokens])
    gate = build(aten.unsqueeze.default, build.cast(sees, torch.float32), 1)
    return _Visibility(build.expand(last, [tokens]), first, visible.window, None, gate)


def _from_values(
    build: Builder, mask: Node, operands: Operands, tokens: Extent, slots: int
) -> _Visibility:
    """Any other mask is computed whole, and searched for each query's last open slot."""
    *outer, _, _ = shapes.value(operands.query).shape
    ranked = build.with_rank(mask, len(outer) + 2)
    prepared = masks.from_tensor(build, ranked, torch.float32)
    bias, is_open = prepared.bias, ranked
    if shapes.value(mask).dtype != torch.bool:
        below = build(aten.sub.Tensor, bias, build(aten.amax.default, bias, [-1], True))
        is_open = build(aten.gt.Scalar, below, _SHUT)
    numbers = build.cast(indexing.arange(build, slots), torch.float32)
    marked = build(aten.mul.Tensor, build.cast(is_open, torch.float32), numbers)
    last = build(aten.amax.default, marked, [*range(len(outer)), -1])
    heads = [1, 1]
    if any(size != 1 for size in shapes.value(bias).shape[:-2]):
        heads = [math.prod(outer) // operands.group, operands.group]
    else:
        outer = [1] * len(outer)
    bias = _tokens_first(build, build.expand(bias, [*outer, tokens, slots]))
    bias = build.view(bias, [tokens, *heads, slots])
    last = build.expand(build.cast(last, torch.int64), [tokens])
    return _Visibility(last, None, 0, bias, prepared.gate)


def _tokens_first(build: Builder, node: Node) -> Node:
    rank = shapes.value(node).dim()
    return build.permute(node, [rank - 2, *range(rank - 2), rank - 1])


def _as_stored(build: Builder, cache: Node) -> Node:
    """A cache whose slots come first already lies in pages, of one slot each."""
    *outer, slots, width = shapes.value(cache).shape
    heads = math.prod(outer)
    root, region = regions.locate(cache) or (cache, None)
    if region and region.numel == shapes.value(root).numel() and not region.terms:
        if region.is_contiguous():
            return build.view(root, [heads, slots, width])
        *by_heads, by_slots, by_width = regions.Region.whole([slots, *outer, width]).strides
        strides = (*by_heads[1:], by_slots, by_heads[0], by_width)
        if region.picks_same_as(regions.Region(region.sizes, strides)):
            return build.view(root, [slots, heads, 1, width])
    return build.view(cache, [heads, slots, width])


def _attend(build: Builder, node: Node, operands: Operands, visibility: _Visibility) -> Node:
    *outer, tokens, width = build.sizes(operands.query)
    heads = math.prod(shapes.value(operands.key).shape[:-2])
    query = _tokens_first(build, scaled(build, node, operands.query))
    query = build.view(query, [tokens, heads, operands.group, width])
    keys, values = (_as_stored(build, cache) for cache in (operands.key, operands.value))
    if shapes.value(keys).dim() != shapes.value(values).dim():
        keys, values = (
            build.view(cache, [heads, *shapes.value(cache).shape[-2:]])
            for cache in (operands.key, operands.value)
        )
    limits = (visibility.last, visibility.first, visibility.window, visibility.bias)
    slots = shapes.value(operands.key).shape[-2]
    result = build(filled_attention.operator(), query, keys, values, *limits, None, None, slots)
    result = build.view(result, [tokens, *outer, shapes.value(result).shape[-1]])
    order = [*range(1, len(outer) + 1), 0, len(outer) + 1]
    if visibility.gate is None:
        return build.permute(result, order)
    # Multiply before permuting, so that this permute can cancel against the model's own.
    gate = _tokens_first(build, build.with_rank(visibility.gate, len(order)))
    return build.permute(build(aten.mul.Tensor, result, gate), order)
