"""Edits a graph in out-variant form, where every result has a `TensorSpec` and an `alloc`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.sym_util import eval_shape_upper_bound
from executorch.exir.tensor import TensorSpec
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, origin, shapes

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


def fake_like(
    model: Tensor, shape: Sequence[Any], order: Sequence[int], dtype: Any = None
) -> Tensor:
    with model.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_permuted(list(shape), list(order), dtype=dtype or model.dtype)


def new_spec(fake: Tensor, order: Sequence[int] | None = None) -> TensorSpec:
    spec = TensorSpec.from_tensor(fake)
    spec.shape = list(
        map(max, eval_shape_upper_bound(fake.shape), map(shapes.upper_bound, fake.shape))
    )
    relabel(spec, spec.dim_order if order is None else order)
    return spec


def relabel(spec: TensorSpec, order: Sequence[int]) -> None:
    spec.dim_order = tuple(order)
    strides, step = [0] * len(order), 1
    for dim in reversed(spec.dim_order):
        strides[dim], step = step, step * max(spec.shape[dim], 1)
    spec.stride = tuple(strides)


class Inserter:
    """Adds nodes before `position` on behalf of `model`, whose origin they take."""

    def __init__(self, position: Node, model: Node | None = None, is_piece: bool = False) -> None:
        self._position = position
        self._marks = {_PIECE: True} if is_piece else {}
        self._model = model or position

    def raw(self, op: Any, args: Any, kwargs: Any, fake: Any, spec: Any) -> Node:
        with self._position.graph.inserting_before(self._position):
            node = self._position.graph.call_function(op, tuple(args), kwargs)
        node.meta.update({"val": fake, compat.SPEC: spec, **self._marks})
        origin.inherit(node, self._model)
        return node

    def alloc(self, fake: Tensor, spec: TensorSpec) -> Node:
        return self.raw(memory.alloc, [(tuple(spec.shape), spec.dtype)], {}, fake, spec)

    def size(self, node: Node, dim: int) -> int | Node:
        """A fixed size as it is, and a dynamic one as the instruction that reads it."""
        size = shapes.value(node).shape[dim]
        if isinstance(size, int):
            return size
        return self.raw(aten.sym_size.int, [node, dim], {}, size, None)

    def view(self, base: Node, sizes: Sequence[Any], fake: Tensor, spec: TensorSpec) -> Node:
        """A tensor that is pointed at `base`'s data at run time."""
        return self.raw(memory.view, [base, list(sizes)], {}, fake, spec)

    def call(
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
        return self.item(self.raw(call.target, positional, named, fakes, specs), 0)

    def copy_into(self, source: Node, target: Node) -> Node:
        """Copy between tensors of one shape and dim order."""
        fake, spec = target.meta["val"], target.meta[compat.SPEC]
        return self.raw(aten.clone.out, [source], {"out": target}, fake, spec)

    def clone(self, source: Node) -> Node:
        return self.call(aten.clone.out, [source], shapes.value(source), label(source))

    def reorder(self, source: Node, order: Sequence[int]) -> Node:
        if label(source) == list(order):
            return source
        tensor = shapes.value(source)
        op = compat.edge_operator("dim_order_ops", "_to_dim_order_copy", "").to_out_variant()
        fake = fake_like(tensor, tensor.shape, order)
        return self.call(op, [source], fake, order, dim_order=list(order))

    def item(self, container: Node, position: int) -> Node:
        fake, spec = container.meta["val"][position], container.meta[compat.SPEC][position]
        return self.raw(operator.getitem, [container, position], {}, fake, spec)
