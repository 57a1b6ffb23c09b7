"""Adds nodes to a graph in its own dialect, each with its fake value and its origin."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from unclone.fx_passes.core import compat, origin, shapes, traced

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


def _fake_mode(node: Node) -> Any:
    near = [node, *node.all_input_nodes]
    if not any(map(shapes.results, near)):
        # A node that works on numbers alone does not show the mode.
        near = node.graph.find_nodes(op="placeholder")
    return compat.fake_mode_of([n.meta.get("val") for n in near])


def evaluate(node: Node, lookup: Callable[[Node], Any]) -> Any:
    """The node's fake value if its operands had the values that `lookup` gives."""
    args, kwargs = map_arg((node.args, node.kwargs), lookup)
    with compat.faking(_fake_mode(node)):
        return node.target(*args, **kwargs)  # type: ignore[operator]


def fake_of(tensor: torch.Tensor, neighbour: Node) -> torch.Tensor:
    """A fake of a real tensor, in the mode of the graph that `neighbour` is in."""
    return compat.fake_mode_of([neighbour.meta["val"]]).from_tensor(tensor, static_shapes=True)


class Cursor:
    """Adds nodes before `position`, on behalf of `model`, whose origin they take."""

    def __init__(self, position: Node, model: Node | None = None) -> None:
        self.position, self.model = position, model or position

    def raw(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Node:
        """Exactly this call, with this value."""
        with self.position.graph.inserting_before(self.position):
            node = self.position.graph.call_function(op, tuple(args), kwargs)
        node.meta["val"] = fake
        origin.inherit(node, self.model)
        return node

    def size(self, node: Node, dim: int) -> Extent:
        """A fixed size as it is, and a dynamic one as the node that reads it."""
        shape = shapes.value(node).shape
        if isinstance(shape[dim], int):
            return shape[dim]
        return self.raw(aten.sym_size.int, [node, dim % len(shape)], {}, shape[dim])

    def sizes(self, node: Node) -> list[Any]:
        return [self.size(node, dim) for dim in range(shapes.value(node).dim())]


class Host(NamedTuple):
    """What a builder needs of the program. Without one, it adds ATen's operators only."""

    edge: bool = False
    uses_dim_order: bool = False
    # Is told of each new node, and of the one before which it stands.
    added: Callable[[Node, Node], None] = lambda *_: None
    # Makes a real tensor a constant of the program, on behalf of a node.
    store: Callable[[torch.Tensor, Node], Node] | None = None


class Builder(Cursor):
    """A cursor in a functional graph, which works out each value itself."""

    def __init__(self, position: Node, model: Node | None = None, host: Host | None = None) -> None:
        super().__init__(position, model)
        self._host = host or Host()

    @functools.cached_property
    def _mode(self) -> Any:
        return _fake_mode(self.model)

    def raw(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Node:
        node = super().raw(op, args, kwargs, fake)
        self._host.added(node, self.position)
        return node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """One operator. A real tensor among its arguments becomes a constant."""
        if self._host.edge and isinstance(op, compat.OpOverload) and op != compat.ASSERT_TENSOR:
            op = to_edge(op)
        args = map_aggregate(args, self._stored)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        is_on_numbers = getattr(op, "__module__", None) in (operator.add.__module__, "torch")
        with contextlib.nullcontext() if is_on_numbers else compat.faking(self._mode):
            fake = op(*fake_args, **fake_kwargs)
        return self.raw(op, args, kwargs, fake)

    def _stored(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        assert self._host.store, "a tensor can be stored only by a rewriter, and outside bodies"
        return self._host.store(argument, self.model)

    def trace(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The nodes of a plain PyTorch function, which gets a tensor for each node given here."""
        guards = getattr(self._mode.shape_env, "guards", ())
        count = len(guards)
        results = traced.call(self, function, *args, **kwargs)
        assert len(guards) == count, f"{function} branches on a dynamic size"
        return results

    def again(self, node: Node, first: Any) -> Node:
        """`node`'s call with another first argument."""
        return self(node.target, first, *node.args[1:], **node.kwargs)

    def product(self, sizes: Sequence[Extent]) -> Any:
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

    def cast(self, operand: Any, dtype: torch.dtype) -> Node:
        """A tensor or a number as a tensor of `dtype`."""
        if not shapes.is_tensor(operand):
            return self.full([], operand, dtype)
        if (tensor := shapes.value(operand)).dtype == dtype:
            return operand
        if self._host.uses_dim_order:
            convert = torch.ops.dim_order_ops._to_dim_order_copy.default
            return self(convert, operand, dtype=dtype, dim_order=shapes.dim_order(tensor))
        return self(aten._to_copy.default, operand, dtype=dtype)

    def clone(self, node: Node, order: list[int]) -> Node:
        """A copy in a dim order that the runtime has."""
        if self._host.uses_dim_order:
            return self(torch.ops.dim_order_ops._clone_dim_order.default, node, dim_order=order)
        layout = torch.contiguous_format if order == sorted(order) else torch.channels_last
        return self(aten.clone.default, node, memory_format=layout)

    def contiguous(self, node: Node) -> Node:
        tensor = shapes.value(node)
        return node if shapes.is_contiguous(tensor) else self.clone(node, list(range(tensor.dim())))

    def full(self, sizes: Sequence[Extent], fill: Any, dtype: torch.dtype) -> Node:
        return self(aten.full.default, list(sizes), fill, dtype=dtype)

    def laid_out_like(self, node: Node, model: Node) -> Node:
        """`node` with `model`'s dim order, on which later ATen views may rely."""
        return self.in_order(node, shapes.dim_order(shapes.value(model)))

    def in_order(self, node: Node, order: list[int]) -> Node:
        if shapes.is_dense(shapes.value(node), order):
            return node
        packed = self.clone(self.permute(node, order), sorted(order))
        return self.permute(packed, [order.index(dim) for dim in range(len(order))])
