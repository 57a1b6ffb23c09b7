"""Adds nodes to a graph in its own dialect, each with its fake value and its origin."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import compat, origin, shapes

aten = torch.ops.aten
Extent = int | Node

_EDGE_NAMES = {
    "reshape": "view_copy",
    **{name: f"{name}_copy" for name in ("expand", "permute", "slice", "unsqueeze")},
}


def to_edge(op: compat.OpOverload) -> Any:
    schema = compat.schema_of(op)
    assert schema is not None
    namespace, name = schema.name.split("::")
    return compat.edge_operator(namespace, _EDGE_NAMES.get(name, name), schema.overload_name)


def _faking(node: Node) -> contextlib.AbstractContextManager[None]:
    near = [node, *node.all_input_nodes]
    if not any(map(shapes.results, near)):
        # A node that works on numbers alone does not show the mode.
        near = node.graph.find_nodes(op="placeholder")
    fakes = [n.meta.get("val") for n in near]
    return compat.faking(compat.fake_mode_of(fakes))


def evaluate(node: Node, lookup: Callable[[Node], Any]) -> Any:
    """The node's fake value if its operands had the values that `lookup` gives."""
    args, kwargs = map_arg((node.args, node.kwargs), lookup)
    with _faking(node):
        return node.target(*args, **kwargs)  # type: ignore[operator]


def fake_of(tensor: torch.Tensor, neighbour: Node) -> torch.Tensor:
    """A fake of a real tensor, in the mode of the graph that `neighbour` is in."""
    return compat.fake_mode_of([neighbour.meta["val"]]).from_tensor(tensor, static_shapes=True)


class Builder:
    """Adds nodes on behalf of `anchor`: before it, or before `position` if that is given."""

    def __init__(
        self,
        anchor: Node,
        edge: bool = False,
        added: Callable[[Node, Node], None] = lambda *_: None,
        position: Node | None = None,
    ) -> None:
        self._anchor = anchor
        self._position = position or anchor
        self._edge = edge
        self._added = added

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        in_edge = self._edge and isinstance(op, compat.OpOverload)
        if in_edge and op not in (aten.sym_size.int, compat.ASSERT_TENSOR):
            op = to_edge(op)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        is_on_numbers = getattr(op, "__module__", None) in (operator.add.__module__, "torch")
        with contextlib.nullcontext() if is_on_numbers else _faking(self._anchor):
            fake = op(*fake_args, **fake_kwargs)
        with self._anchor.graph.inserting_before(self._position):
            node = self._anchor.graph.call_function(op, args, kwargs)
        node.meta["val"] = fake
        origin.inherit(node, self._anchor)
        self._added(node, self._position)
        return node

    def size(self, node: Node, dim: int) -> Extent:
        size = shapes.value(node).shape[dim]
        if isinstance(size, int):
            return size
        return self(aten.sym_size.int, node, dim % shapes.value(node).dim())

    def sizes(self, node: Node) -> list[Extent]:
        return [self.size(node, dim) for dim in range(shapes.value(node).dim())]

    def product(self, sizes: Sequence[Extent]) -> Extent:
        product: Extent = math.prod(size for size in sizes if isinstance(size, int))
        for size in (size for size in sizes if isinstance(size, Node)):
            product = size if product == 1 else self(operator.mul, product, size)
        return product

    def view(self, node: Node, sizes: Sequence[Extent]) -> Node:
        wanted = [shapes.scalar(size) for size in sizes]
        if shapes.same_sizes(shapes.value(node).shape, wanted):
            return node
        # XNNPACK takes a reshape with one inferred size, but none with a computed one.
        plain = shapes.view_sizes(wanted)
        return self(aten.reshape.default, node, list(sizes) if plain is None else plain)

    def expand(self, node: Node, sizes: Sequence[Extent]) -> Node:
        if shapes.same_sizes(shapes.value(node).shape, [shapes.scalar(size) for size in sizes]):
            return node
        return self(aten.expand.default, node, list(sizes))

    def with_rank(self, node: Node, rank: int) -> Node:
        """`node` with leading dimensions of size 1 added or dropped."""
        extra = rank - shapes.value(node).dim()
        if extra == 0:
            return node
        return self.view(node, [1] * extra + self.sizes(node)[max(-extra, 0) :])

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return node
        return self(aten.permute.default, node, list(order))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if shapes.value(node).dtype == dtype:
            return node
        return self(aten._to_copy.default, node, dtype=dtype)

    def full(self, sizes: Sequence[Extent], fill: Any, dtype: torch.dtype) -> Node:
        return self(aten.full.default, list(sizes), fill, dtype=dtype)

    def laid_out_like(self, node: Node, model: Node) -> Node:
        """`node` with `model`'s dim order, on which later ATen views may rely."""
        return self.in_order(node, shapes.dim_order(shapes.value(model)))

    def in_order(self, node: Node, order: list[int]) -> Node:
        if shapes.is_dense(shapes.value(node), order):
            return node
        packed = self(
            aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format
        )
        return self.permute(packed, [order.index(dim) for dim in range(len(order))])
