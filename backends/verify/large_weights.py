"""Runs a program's own dequantizing operator on a large weight piece by piece.

All at once, it would take 3 GB for the head of a language model with a billion weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import lazy_weights, ops, quantization, shapes

_BY_ROWS = ("input", "scale", "zero_point")


def is_dequantized_by(node: Node) -> bool:
    """Whether `node` gives a large matrix whose rows have their own scales, for layers alone."""
    if node.op != "call_function" or ops.kind(node) != quantization.DEQUANTIZE_AFFINE:
        return False
    value, given = shapes.value(node), ops.arguments(node)
    is_large = shapes.is_static(value) and value.numel() > lazy_weights.PIECE_ELEMENTS
    if not is_large or value.dim() != 2 or given["block_size"][0] != 1:
        return False
    operands = [shapes.value(given[name]) for name in _BY_ROWS if given[name] is not None]
    has_rows = all(one.dim() and len(one) == len(value) for one in operands)
    return has_rows and all(ops.kind(user) in ("linear", "embedding") for user in node.users)


def dequantized(node: Node, value_of: Callable[[Node], Any]) -> Tensor:
    given: Any = map_arg(ops.arguments(node), value_of)
    operands = {name: given[name] for name in _BY_ROWS if given[name] is not None}

    def read(rows: Any) -> Tensor:
        return node.target(**given | {name: one[rows] for name, one in operands.items()})  # type: ignore[operator]

    value = shapes.value(node)
    return lazy_weights.LazyWeight(tuple(value.shape), value.dtype, lambda: read)
