"""A rotary embedding in five operators instead of seven, none of them a join.

`x * cos + cat(-high, low) * sin` is `low * cat(cos, sin) + high * cat(-sin, cos)`, where each half
of `x` is broadcast over both halves of a table. All layers share the two tables.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.guards.faults import MOST_DIMS
from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_MOST_ELEMENTS = 8192
_REASON = "a rotary embedding needs fewer operators this way"


class _Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def rotate_by_halves(rewriter: Rewriter) -> None:
    tables: dict[object, list[Node]] = {}
    for node in rewriter.calls("add"):
        rotation = _rotation(node)
        if not rotation or not _is_usable(rewriter, rotation, node):
            continue
        result, scale = _with_its_scale(rewriter, node)
        build, key = rewriter.before(result), (rotation.cos, rotation.sin, scale)
        own = tables.get(key) or build.trace(_tables, rotation.cos, rotation.sin, scale)
        rotated = build.trace(_rotated, rotation.x, *own)
        if rewriter.replace(result, rotated, "rewritten", _REASON):
            tables[key] = own


def _with_its_scale(rewriter: Rewriter, node: Node) -> tuple[Node, float]:
    """The tables take over the number by which attention multiplies its queries."""
    reader, *others = node.users
    if others or rewriter.options.exact or ops.kind(reader) != "mul" or reader.args[0] is not node:
        return node, 1
    scale = rewriter.known.peek(reader.args[1])
    is_usable = shapes.value(reader).dtype == torch.float32 and not rewriter.leaves_alone(reader)
    if not is_usable or scale is None or scale.dim():
        return node, 1
    return reader, float(scale)


def _rotated(x: Tensor, for_low: Tensor, for_high: Tensor) -> Tensor:
    low, high = _halves(x)
    return (low * for_low + high * for_high).reshape(x.shape)


def _tables(cos: Tensor, sin: Tensor, scale: float) -> list[Tensor]:
    (cos_low, cos_high), (sin_low, sin_high) = _halves(cos), _halves(sin)
    tables = [torch.cat(pair, -2) for pair in ([cos_low, sin_high], [-sin_low, cos_high])]
    return tables if scale == 1 else [table * scale for table in tables]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each as [..., 1, half]."""
    split = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    return split[..., 0:1, :], split[..., 1:2, :]


def _is_usable(rewriter: Rewriter, rotation: _Rotation, result: Node) -> bool:
    whole, is_stepwise = shapes.value(result), programs.is_stepwise(rewriter.program)
    keeps_shape = shapes.same_sizes(shapes.value(rotation.x).shape, whole.shape)
    if whole.dim() >= MOST_DIMS or not keeps_shape:
        return False
    # Its runs are half as long, which costs more than it saves on many tokens.
    fixed = (size for size in whole.shape if isinstance(size, int) or not is_stepwise)
    if math.prod(map(shapes.upper_bound, fixed)) > _MOST_ELEMENTS:
        return False
    return all(
        common.is_fit(rewriter, node, result)
        and rewriter.stays_valid(node, node)
        and shapes.is_contiguous(tensor := shapes.value(node))
        and shapes.view_sizes(tensor.shape)
        and tensor.dtype == whole.dtype
        and shapes.same_sizes(tensor.shape[-1:], whole.shape[-1:])
        for node in rotation
    ) and common.elements(rotation.cos) < common.elements(result)


def _operands(node: Node, kind: str) -> list[tuple[Node, ...]]:
    """The two operands of a sum or a product, in both orders."""
    is_plain = ops.kind(node) == kind and not node.kwargs and len(node.args) == 2
    if not is_plain or not all(map(shapes.is_tensor, node.args)):
        return []
    return list(itertools.permutations(ops.nodes_in(node.args)))


def _rotation(total: Node) -> _Rotation | None:
    for straight, turned in _operands(total, "add"):
        pairs = itertools.product(_operands(straight, "mul"), _operands(turned, "mul"))
        for (x, cos), (swapped, sin) in pairs:
            is_private = all(len(node.users) == 1 for node in (straight, turned, swapped))
            if is_private and _swaps_halves(swapped, x):
                return _Rotation(x, cos, sin)
    return None


def _swaps_halves(join: Node, x: Node) -> bool:
    shape = shapes.value(x).shape
    if ops.kind(join) != "cat" or not shape or not isinstance(shape[-1], int) or shape[-1] % 2:
        return False
    negated, *others = ops.nodes_in(join.args[0])
    if ops.arguments(join)["dim"] % len(shape) != len(shape) - 1 or ops.kind(negated) != "neg":
        return False
    parts, half = [ops.first(negated), *others], shape[-1] // 2
    taken = [common.range_along(part, len(shape) - 1) for part in parts]
    are_halves = taken == [range(half, 2 * half), range(half)]
    return are_halves and all(ops.first(part) is x for part in parts)
