"""Edits a graph in out-variant form, where every result has a `TensorSpec` and an `alloc`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.sym_util import eval_shape_upper_bound
from executorch.exir.tensor import TensorSpec, stride_from_dim_order
from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.builder import Cursor, Extent

aten = torch.ops.aten

# Keys of `meta` on the nodes that tiling adds.
_PIECE = "unclone_piece"
_SEAM = "unclone_seam"


def specs(node: Node) -> list[TensorSpec]:
    found = None if node.op == "get_attr" else node.meta.get(compat.SPEC)
    found = found if isinstance(found, (list, tuple)) else [found]
    return [spec for spec in found if isinstance(spec, TensorSpec)]


def label(node: Node) -> list[int]:
    """The dim order that the runtime's kernels will see."""
    return list(node.meta[compat.SPEC].dim_order)


def is_alloc(node: Node) -> bool:
    return node.target is memory.alloc


def first_instruction(module: GraphModule) -> Node:
    return next(node for node in module.graph.nodes if node.op != "placeholder")


def out_names(node: Node) -> list[str]:
    declared = ops.schema(node)
    return [formal.name for formal in declared.arguments if formal.is_out] if declared else []


def operands(node: Node) -> list[Node]:
    """The nodes that an instruction reads, once for each time that it is given."""
    outs = out_names(node)
    return ops.nodes_in([node.args, [v for k, v in node.kwargs.items() if k not in outs]])


def scratch(node: Node) -> list[Node]:
    """The operands that nothing has written: memory for the kernel's own use during the call."""
    return [n for n in operands(node) if is_alloc(n) and all(n in operands(u) for u in n.users)]


def is_piece(node: Node) -> bool:
    return _PIECE in node.meta


def mark_whole(node: Node) -> None:
    for holder in (node, *filter(is_alloc, node.all_input_nodes)):
        holder.meta[_PIECE] = False


def is_band(node: Node) -> bool:
    """Whether tiling added it, and it holds only some rows, not a joined result."""
    return node.meta.get(_PIECE, False)


def mark_seam(node: Node, kept_copies: Iterable[int] = ()) -> None:
    """A *seam* is a slice or a join that tiling adds. The listed operands must really be copied."""
    node.meta[_SEAM] = frozenset(kept_copies)


def kept_copies(node: Node) -> frozenset[int] | None:
    """None for a node that is no seam."""
    return node.meta.get(_SEAM)


def erase(call: Node) -> None:
    """Remove a call that nothing reads, with its `alloc` and `getitem` nodes."""
    for node in (call, *filter(is_alloc, call.all_input_nodes)):
        for unused in (*node.users, node):
            node.graph.erase_node(unused)


def new_spec(fake: Tensor, order: Sequence[int] | None = None) -> TensorSpec:
    spec = TensorSpec.from_tensor(fake)
    theirs, ours = eval_shape_upper_bound(fake.shape), map(shapes.upper_bound, fake.shape)
    spec.shape = list(map(max, theirs, ours))
    relabel(spec, spec.dim_order if order is None else order)
    return spec


def relabel(spec: TensorSpec, order: Sequence[int]) -> None:
    spec.dim_order = tuple(order)
    spec.stride = tuple(stride_from_dim_order(spec.shape, spec.dim_order))


class Inserter(Cursor):
    """A cursor in out-variant form. It is told each result's shape, and gives it a spec."""

    def __init__(self, position: Node, model: Node | None = None, is_piece: bool = False) -> None:
        super().__init__(position, model)
        self._marks = {_PIECE: True} if is_piece else {}

    def raw(self, op: Any, args: Any, kwargs: Any, fake: Any, spec: Any = None) -> Node:
        node = super().raw(op, args, kwargs, fake)
        node.meta.update({compat.SPEC: spec, **self._marks})
        return node

    def fake(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        sizes = list(map(shapes.scalar, shape))
        return shapes.fake_like(shapes.results(self.model)[0], sizes, range(len(sizes)), dtype)

    def alloc(self, fake: Tensor, spec: TensorSpec) -> Node:
        return self.raw(memory.alloc, [(tuple(spec.shape), spec.dtype)], {}, fake, spec)

    def view(self, base: Node, sizes: Sequence[Any], fake: Tensor, spec: TensorSpec) -> Node:
        """A tensor that is pointed at `base`'s data at run time."""
        return self.raw(memory.view, [base, list(sizes)], {}, fake, spec)

    def reshape(self, node: Node, shape: Sequence[Extent]) -> Node:
        if shapes.same_sizes(shapes.value(node).shape, list(map(shapes.scalar, shape))):
            return node
        return self.call(aten.view_copy.out, [node, list(shape)], shape)

    def call(self, op: Any, args: Any, shape: Sequence[Any], dtype: Any = None) -> Node:
        """The result is contiguous, and has the first argument's dtype unless one is given."""
        return self.call_like(op, args, self.fake(shape, dtype or shapes.value(args[0]).dtype))

    def call_like(
        self, op: Any, args: Any, fake: Tensor, order: Sequence[int] | None = None, **kwargs: Any
    ) -> Node:
        spec = new_spec(fake, order)
        return self.raw(op, args, {**kwargs, "out": self.alloc(fake, spec)}, fake, spec)

    def again(self, call: Node, args: dict[str, Any], fakes: list[Tensor], orders: Any) -> Node:
        """The first result of `call`'s kernel on other arguments, with results like `fakes`."""
        specs = list(map(new_spec, fakes, orders))
        args = args | dict(zip(out_names(call), map(self.alloc, fakes, specs), strict=True))
        formals = ops.schema(call).arguments  # type: ignore[union-attr]
        positional = [args[formal.name] for formal in formals if not formal.kwarg_only]
        named = {formal.name: args[formal.name] for formal in formals if formal.kwarg_only}
        if len(fakes) == 1:
            return self.raw(call.target, positional, named, fakes[0], specs[0])
        return self.result(self.raw(call.target, positional, named, fakes, specs), 0)

    def copy_into(self, source: Node, target: Node) -> Node:
        """Copy between tensors of one shape and dim order."""
        fake, spec = target.meta["val"], target.meta[compat.SPEC]
        return self.raw(aten.clone.out, [source], {"out": target}, fake, spec)

    def clone(self, source: Node) -> Node:
        return self.call_like(aten.clone.out, [source], shapes.value(source), label(source))

    def reorder(self, source: Node, order: Sequence[int]) -> Node:
        if label(source) == list(order):
            return source
        tensor = shapes.value(source)
        op = compat.edge_operator("dim_order_ops", "_to_dim_order_copy", "").to_out_variant()
        fake = shapes.fake_like(tensor, tensor.shape, order)
        return self.call_like(op, [source], fake, order, dim_order=list(order))

    def result(self, container: Node, position: int) -> Node:
        fake, spec = container.meta["val"][position], container.meta[compat.SPEC][position]
        return self.raw(operator.getitem, [container, position], {}, fake, spec)

    def scalar(self, name: str, left: Any, right: Any) -> Any:
        value = getattr(operator, name)(shapes.scalar(left), shapes.scalar(right))
        if not ops.nodes_in([left, right]):
            return value
        if (name, right) in (("mul", 1), ("floordiv", 1), ("add", 0)):
            return left
        return self.raw(compat.scalar_operator(name), [left, right], {}, value)

    def item(self, tensor: Node, most: int) -> Node:
        value = compat.new_size(shapes.value(tensor), 0, most)
        return self.raw(compat.READ_SCALAR, [tensor], {}, value)

    def within(self, scalar: Node, most: int) -> Node:
        """Declare that a computed size lies between 1 and `most`."""
        scalar.meta["val"] = compat.new_size(shapes.value(self.model), 1, most)
        return scalar
