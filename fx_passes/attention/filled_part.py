"""Makes attention over a cache read only the slots that its mask leaves visible."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.attention import masks
from unclone.fx_passes.attention.operands import Operands, operands_of, scaled
from unclone.fx_passes.attention.visible_slots import visible_slots
from unclone.fx_passes.copies import indexing, regions
from unclone.fx_passes.copies.broadcasts import broadcast_source
from unclone.fx_passes.core import filled_attention, ops, programs, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# Below this, the loop's own instructions cost more than the slots that it skips.
_FEWEST_SLOTS = 128
# A bias this far below its row's highest hides the slot: no float32 score makes up for it.
_SHUT = -3e38
_REASON = "attention over the filled part of the cache only"


class _Visibility(NamedTuple):
    """Up to `gate`, these are arguments of `filled_attention`."""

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
        result = _attend(build, node, operands, visibilities[key])
        result = build.cast(result, shapes.value(node).dtype)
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
        last, first, gate = build.trace(
            _within_the_cache, visible.last, visible.first, tokens, slots
        )
        return _Visibility(last, first, visible.window, None, gate)
    # Any other mask is computed whole, and searched for each query's last open slot.
    *outer, _, _ = shapes.value(operands.query).shape
    mask = build.with_rank(mask, len(outer) + 2)
    bias, gate = build.trace(masks.bias_and_gate, mask, torch.float32)
    if shapes.value(mask).dtype != torch.bool:
        mask = build.trace(lambda bias: bias - bias.amax(-1, keepdim=True) > _SHUT, bias)
    last = build.trace(_last_open, mask, indexing.arange(build, slots))
    heads = [1, 1]
    if any(size != 1 for size in shapes.value(bias).shape[:-2]):
        heads = [math.prod(outer) // operands.group, operands.group]
    else:
        outer = [1] * len(outer)
    bias = build.trace(_tokens_first, build.expand(bias, [*outer, tokens, slots]))
    bias = build.view(bias, [tokens, *heads, slots])
    return _Visibility(build.expand(build.cast(last, torch.int64), [tokens]), None, 0, bias, gate)


def _within_the_cache(
    end: Tensor, start: Tensor | None, tokens: int, slots: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The last slots, the first ones and the gate. A query that sees nothing is given some slot."""
    last, first = end.clamp(0, slots - 1), None
    if start is None:
        sees = end >= 0
    else:
        start = start.clamp(min=0)
        sees = start <= end.minimum(last)
        first = start.minimum(last).expand(tokens)
    gate = sees.to(torch.float32)[:, None]
    return last.expand(tokens), first, gate


def _last_open(is_open: Tensor, slots: Tensor) -> Tensor:
    numbers = slots.to(torch.float32)
    return (is_open.to(torch.float32) * numbers).amax([*range(is_open.dim() - 2), -1])


def _tokens_first(x: Tensor) -> Tensor:
    return x.permute(x.dim() - 2, *range(x.dim() - 2), x.dim() - 1)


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
    query = build.trace(_tokens_first, scaled(build, node, operands.query))
    query = build.view(query, [tokens, heads, operands.group, width])
    keys, values = (_as_stored(build, cache) for cache in (operands.key, operands.value))
    if shapes.value(keys).dim() != shapes.value(values).dim():
        keys, values = (
            build.view(cache, [heads, *shapes.value(cache).shape[-2:]])
            for cache in (operands.key, operands.value)
        )
    *limits, gate = visibility
    slots = shapes.value(operands.key).shape[-2]
    result = build(filled_attention.operator(), query, keys, values, *limits, None, None, slots)
    result = build.view(result, [tokens, *outer, shapes.value(result).shape[-1]])
    order = [*range(1, len(outer) + 1), 0, len(outer) + 1]
    if gate is None:
        return build.permute(result, order)
    # Multiply before permuting, so that this permute can cancel against the model's own.
    gate = build.trace(_tokens_first, build.with_rank(gate, len(order)))
    return build.permute(build(aten.mul.Tensor, result, gate), order)
