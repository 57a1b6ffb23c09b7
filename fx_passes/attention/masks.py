"""Turns an attention mask into a small bias for the scores and a gate for the result.

PyTorch gives zeros for a query that may attend to nothing, where a plain softmax gives NaN.
So such a row's bias is set to 0, and its gate to 0. The arithmetic is what XNNPACK can take in.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.copies import indexing
from unclone.fx_passes.copies.broadcasts import FILLS, broadcast_source, fill_of
from unclone.fx_passes.core import alias, ops, shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten
from unclone.fx_passes.core.rewriter import Rewriter


class Mask(NamedTuple):
    bias: Node
    # 1 for each row with something to attend to, else 0. None if all rows have.
    gate: Node | None


def smallest(rewriter: Rewriter, mask: Node) -> Node:
    """The smallest existing value that broadcasts to `mask`.

    transformers joins a padding mask with `arange(tokens) >= 0`, which makes it a square.
    """
    mask = broadcast_source(rewriter, mask)
    if _is_conjunction(mask) and rewriter.stays_valid(mask, mask):
        for one, other in (ops.nodes_in(mask.args)[::step] for step in (1, -1)):
            if _is_all_true(rewriter, one) and rewriter.stays_valid(other, mask):
                return smallest(rewriter, other)
    return mask


def _is_conjunction(node: Node) -> bool:
    if ops.kind(node) not in ("logical_and", "bitwise_and") or ops.written(node):
        return False
    return [shapes.value(n).dtype for n in ops.nodes_in(node.args)] == [torch.bool] * 2


def _is_all_true(rewriter: Rewriter, flags: Node) -> bool:
    flags = alias.before(flags, ops.RESHAPES)
    if rewriter.aliases.is_mutated(flags):
        return False
    if _is_conjunction(flags):
        return all(_is_all_true(rewriter, one) for one in flags.all_input_nodes)
    if ops.kind(flags) == "ge" and flags.args[1] == 0:
        counted = alias.before(ops.first(flags), ops.RESHAPES)
        is_arange = ops.kind(counted) == "arange" and len(counted.args) == 1
        is_wide = shapes.value(counted).dtype == torch.int64
        return is_arange and is_wide and not rewriter.aliases.is_mutated(counted)
    if ops.kind(flags) in FILLS:
        return fill_of(flags) == 1
    known = rewriter.known.peek(flags)
    return known is not None and bool(known.all())


def _bias(allowed: Tensor) -> Tensor:
    """0 for 1 and -inf for 0."""
    return (allowed - 1) / allowed


def lower_triangle(build: Builder, queries: Extent, keys: Extent) -> Node:
    rows = build(aten.unsqueeze.default, indexing.arange(build, queries), 1)
    return build(aten.le.Tensor, indexing.arange(build, keys), rows)


def causal(build: Builder, queries: Extent, keys: Extent, dtype: torch.dtype) -> Mask:
    return Mask(build.trace(_bias, build.cast(lower_triangle(build, queries, keys), dtype)), None)


def bias_and_gate(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values = mask.to(dtype)
    highest = values.amax(-1, keepdim=True)
    if mask.dtype == torch.bool:
        return _bias(values + (1 - highest)), highest
    empty = (highest == -torch.inf).to(dtype)
    # `maximum` may drop a NaN of the mask, so the gate carries it: NaN * 0 is NaN.
    poison = highest.clamp(min=-1) * 0
    gate = 1 - empty + poison
    return values.maximum(_bias(empty)), gate
