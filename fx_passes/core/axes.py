"""Which axis of an operand feeds an axis of an operator's result.

An axis *feeds* another if index i of the result needs only index i of that operand. For
`mm(a, b)`, axis 0 of `a` feeds axis 0 of the result, so `mm(a, b)[2:4]` is `mm(a[2:4], b)`.
`facts` says which of the cases below applies to each operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.facts import Axes


class Feed(NamedTuple):
    argument: str
    # The operand's position, if the argument is a list.
    item: int | None
    operand: Node
    axis: int


def feeding(node: Node, axis: int) -> list[Feed]:
    """Empty if the operator mixes indices along `axis`. Operands not listed are needed whole."""
    case = ops.facts_of(node).axes
    return list(_CASES[case](node, axis)) if case and ops.schema(node) else []


def along(node: Node, axis: int, *arguments: str) -> list[Feed]:
    """The tensors of these arguments, by default of the first one, as feeding along `axis`."""
    given = ops.arguments(node)
    return [
        Feed(name, None if operand is given[name] else position, operand, axis)
        for name in arguments or list(given)[:1]
        for position, operand in enumerate(ops.nodes_in(given[name]))
        if shapes.is_tensor(operand)
    ]


def starting_alike(reshape: Node, axis: int) -> int | None:
    """The operand's axis that has as many elements before it as `axis` has in the result."""
    old, new = shapes.value(ops.first(reshape)).shape, shapes.value(reshape).shape
    for own, size in enumerate(old):
        # The two tests mean the same, but with dynamic sizes only one may be provable.
        parts = (old[:own], new[:axis]), (old[own:], new[axis:])
        if any(shapes.equal(math.prod(a), math.prod(b)) for a, b in parts):
            if not shapes.equal(size, 1):
                return own
    return None


def reduced(node: Node) -> list[int]:
    """The axes of the first operand that `dim` names. No `dim` names them all."""
    rank, given = _rank(ops.first(node)), ops.arguments(node).get("dim")
    return [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]


def _rank(node: Node) -> int:
    return shapes.results(node)[0].dim()


def _broadcast(node: Node, axis: int, *arguments: str) -> Iterator[Feed]:
    from_end = axis - _rank(node)
    for feed in along(node, axis, *(arguments or ops.arguments(node).keys())):
        shape = shapes.value(feed.operand).shape
        if feed.argument != "out" and not shapes.equal((*[1] * -from_end, *shape)[from_end], 1):
            yield feed._replace(axis=len(shape) + from_end)


def _before_last(node: Node, axis: int, count: int, *arguments: str) -> list[Feed]:
    return along(node, axis, *arguments) if axis < _rank(node) - count else []


def _along_dim(node: Node, axis: int) -> list[Feed]:
    feeds, rank = along(node, axis), _rank(node)
    # `cat` also takes empty vectors, whatever the rank of the rest.
    has_ranks = all(_rank(feed.operand) == rank for feed in feeds)
    return feeds if has_ranks and axis != ops.arguments(node)["dim"] % rank else []


def _reshape(node: Node, axis: int) -> list[Feed]:
    own, old = starting_alike(node, axis), shapes.value(ops.first(node)).shape
    if own is None or not shapes.equal(old[own], shapes.value(node).shape[axis]):
        return []
    return along(node, own)


def _reduction(node: Node, axis: int) -> list[Feed]:
    rank = _rank(ops.first(node))
    kept = [dim for dim in range(rank) if dim not in reduced(node)]
    own = axis if _rank(node) == rank else kept[axis]
    return along(node, own) if own in kept else []


def _product(node: Node, axis: int) -> list[Feed]:
    names, kind = list(ops.arguments(node)), ops.kind(node)
    left, right = names[1:3] if kind == "addmm" else names[:2]
    if axis == _rank(node) - 1 or any(_rank(f.operand) < 2 for f in along(node, 0, left, right)):
        return []
    # Besides the left factor: a bias that has rows, or the right factor's batch.
    more = {"addmm": ["self"], "linear": ["bias"]}.get(kind, [right] * (axis < _rank(node) - 2))
    return list(_broadcast(node, axis, left, *more))


def _batch_norm(node: Node, axis: int) -> list[Feed]:
    by_channel = along(node, 0, "weight", "bias", "running_mean", "running_var")
    return along(node, axis) + (by_channel if axis == 1 else [])


_CASES: dict[Axes, Callable[[Node, int], Iterable[Feed]]] = {
    Axes.SAME: along,
    Axes.BROADCAST: _broadcast,
    Axes.EXPAND: _broadcast,
    Axes.ALONG_DIM: _along_dim,
    Axes.JOIN: _along_dim,
    Axes.INDEX: _along_dim,
    Axes.RESHAPE: _reshape,
    Axes.REDUCTION: _reduction,
    Axes.PRODUCT: _product,
    Axes.BATCH_NORM: _batch_norm,
    Axes.PERMUTE: lambda node, axis: along(node, ops.permutation(node)[axis]),
    Axes.SELECT: lambda node, axis: along(node, axis + (axis >= reduced(node)[0])),
    Axes.PLANES: lambda node, axis: _before_last(node, axis, 2),
    Axes.EMBEDDING: lambda node, axis: _before_last(node, axis, 1, "indices"),
    Axes.LAYER_NORM: lambda node, axis: _before_last(
        node, axis, len(ops.arguments(node)["normalized_shape"])
    ),
}
