"""A rotary embedding in five operators instead of seven, none of them a join.

`x * cos + cat(-high, low) * sin` is `low * cat(cos, sin) + high * cat(-sin, cos)`, where each half
of `x` is broadcast over both halves of a table. All layers share the two tables.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torch.fx import Node

from unclone.backends.xnnpack.faults import MOST_DIMS
from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "a rotary embedding needs fewer operators this way"


class _Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def rotate_by_halves(rewriter: Rewriter) -> None:
    tables: dict[tuple[Node, Node], list[Node]] = {}
    for node in rewriter.calls("add"):
        rotation = _rotation(node)
        if not rotation or not _is_usable(rewriter, rotation, node):
            continue
        (x, cos, sin), build = rotation, rewriter.before(node)
        if (cos, sin) not in tables:
            (cos_low, cos_high), (sin_low, sin_high) = _halves(build, cos), _halves(build, sin)
            pairs = [cos_low, sin_high], [build(aten.neg.default, sin_low), cos_high]
            tables[cos, sin] = [build(aten.cat.default, pair, -2) for pair in pairs]
        factors = zip(_halves(build, x), tables[cos, sin], strict=True)
        rotated = build(aten.add.Tensor, *(build(aten.mul.Tensor, *pair) for pair in factors))
        if not rewriter.replace(
            node, build.view(rotated, shapes.value(x).shape), "rewritten", _REASON
        ):
            del tables[cos, sin]


def _halves(build: Builder, node: Node) -> list[Node]:
    """Each as [..., 1, half]."""
    *outer, width = shapes.value(node).shape
    split = build.view(node, [*outer, 2, width // 2])
    return [build(aten.slice.Tensor, split, len(outer), half, half + 1) for half in (0, 1)]


def _is_usable(rewriter: Rewriter, rotation: _Rotation, result: Node) -> bool:
    whole = shapes.value(result)
    if whole.dim() >= MOST_DIMS or not shapes.same_sizes(
        shapes.value(rotation.x).shape, whole.shape
    ):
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
