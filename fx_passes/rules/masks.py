"""Turns an attention mask into a small bias for the scores and a gate for the result.

PyTorch gives zeros for a query that may attend to nothing, where a plain softmax gives NaN.
So such a row's bias is set to 0, and its gate to 0. The arithmetic is what XNNPACK can take in.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from unclone.fx_passes.core import shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten
from unclone.fx_passes.rules import indexing


@dataclass(frozen=True)
class Mask:
    bias: Node
    # 1 for each row with something to attend to, else 0. None if all rows have.
    gate: Node | None


def _bias(build: Builder, allowed: Node) -> Node:
    """0 for 1 and -inf for 0."""
    return build(aten.div.Tensor, build(aten.sub.Scalar, allowed, 1), allowed)


def lower_triangle(build: Builder, queries: Extent, keys: Extent) -> Node:
    rows = build(aten.unsqueeze.default, indexing.arange(build, queries), 1)
    return build(aten.le.Tensor, indexing.arange(build, keys), rows)


def causal(build: Builder, queries: Extent, keys: Extent, dtype: torch.dtype) -> Mask:
    return Mask(_bias(build, build.cast(lower_triangle(build, queries, keys), dtype)), None)


def from_tensor(build: Builder, mask: Node, dtype: torch.dtype) -> Mask:
    if shapes.value(mask).dtype == torch.bool:
        allowed = build.cast(mask, dtype)
        gate = build(aten.amax.default, allowed, [-1], True)
        opened = build(aten.add.Tensor, allowed, build(aten.rsub.Scalar, gate, 1))
        return Mask(_bias(build, opened), gate)
    mask = build.cast(mask, dtype)
    highest = build(aten.amax.default, mask, [-1], True)
    empty = build.cast(build(aten.eq.Scalar, highest, -torch.inf), dtype)
    # `maximum` may drop a NaN of the mask, so the gate carries it: NaN * 0 is NaN.
    poison = build(aten.mul.Scalar, build(aten.clamp.default, highest, -1), 0)
    gate = build(aten.add.Tensor, build(aten.rsub.Scalar, empty, 1), poison)
    return Mask(build(aten.maximum.default, mask, _bias(build, empty)), gate)
