"""Runs a large attention in pieces, so that a delegate's workspace never holds all the scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from unclone.fx_passes.core import shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.rules.attention_operands import Operands
from unclone.fx_passes.rules.masks import Mask

MOST_SCORES = 4 << 20
# XNNPACK packs the keys and values again for each block of queries, so blocks stay large.
FEWEST_ROWS = 512
# Each piece adds to the time that lowering takes. Beyond about this many, pieces grow instead.
MOST_PIECES = 32
_ROWS = -2


def in_pieces(
    build: Builder,
    operands: Operands,
    mask: Mask | None,
    attend: Callable[[Operands, Mask | None], Node],
    limit: int = 0,
) -> Node:
    """By batch, then by head, then by blocks of queries, until no piece has over `limit` scores."""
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
