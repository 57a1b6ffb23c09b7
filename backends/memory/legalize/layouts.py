"""Gives each kernel the dim order in which it is right.

Most portable kernels either reject channels-last tensors or silently read them as contiguous.
Conversions between orders that hold the same bytes cost nothing once planned.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.backends import registry
from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter
from unclone.fx_passes.control_flow.bodies import ControlFlow
from unclone.fx_passes.core import compat, ops, programs, shapes
from unclone.fx_passes.core.compat import pytree

_REALS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REALS |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Below this, the gain is not worth one more kernel in a selective build.
_LARGE_CAST = 64 << 10


def legalize_layouts(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        _use_standard_labels(node)
        if delegate := ops.delegate_of(module, node):
            _relabel_for_delegate(node, delegate)
        elif ops.kind(node) == "copy_":
            _convert_operand(node, ops.nodes_in(node.args)[1], outgraph.label(ops.first(node)))
        elif outgraph.out_names(node) and not ops.facts_of(node).reads_no_data:
            if not ops.is_foreign(node) and not ops.schema(node).name.startswith("dim_order_ops"):  # type: ignore[union-attr]
                _legalize_kernel(node)


def label_inputs_as_given(call: ControlFlow, body: GraphModule) -> None:
    for formal in call.lay_out_inputs_as_given(body):
        outgraph.relabel(formal.meta[compat.SPEC], shapes.dim_order(shapes.value(formal)))


def cast_by_the_plain_kernel(module: GraphModule) -> None:
    """The kernel that can also change a dim order takes twenty times as long for each element."""
    for node in module.graph.nodes:
        if ops.kind(node) != "_to_copy" or "dim_order" not in node.kwargs:
            continue
        ends = node, ops.first(node)
        dtypes = {shapes.value(end).dtype for end in ends}
        are_plain = all(outgraph.label(end) == _default(end) for end in ends)
        if are_plain and len(dtypes & _REALS) == 2 and shapes.nbytes(node) >= _LARGE_CAST:
            node.target = outgraph.aten._to_copy.out
            node.kwargs = {"out": node.kwargs["out"]}


def _use_standard_labels(node: Node) -> None:
    """No kernel knows a third order, so a tensor that tracing gave one becomes contiguous.

    Dimensions of size 1 can also make up such an order for an ordinary layout, or give a copy
    another order than the one it was asked for, which its kernel rejects.
    """
    is_changed = node.op != "get_attr" and not all(map(shapes.is_standard, shapes.results(node)))
    if is_changed:
        node.meta["val"] = pytree.tree_map_only(Tensor, _standardized, node.meta["val"])
    for spec, fake in zip(outgraph.specs(node), shapes.results(node), strict=False):
        # A view such as `images[::2]` may be labelled channels-last, and just became contiguous.
        is_stale = is_changed and not shapes.is_dense(fake, spec.dim_order)
        if is_stale or list(spec.dim_order) not in (sorted(spec.dim_order), shapes.CHANNELS_LAST):
            outgraph.relabel(spec, shapes.dim_order(fake))
    order = node.kwargs.get("dim_order")
    if isinstance(order, list) and order != outgraph.label(node):
        node.update_kwarg("dim_order", outgraph.label(node))


def _standardized(fake: Tensor) -> Tensor:
    if shapes.is_standard(fake):
        return fake
    return shapes.fake_like(fake, fake.shape, range(fake.dim()))


def _default(node: Node) -> list[int]:
    return list(range(shapes.value(node).dim()))


def _tensor_operands(node: Node) -> list[Node]:
    return list(filter(shapes.is_tensor, dict.fromkeys(outgraph.operands(node))))


def _convert_operand(node: Node, operand: Node, order: list[int]) -> None:
    if len(order) == shapes.value(operand).dim():
        node.replace_input_with(operand, Inserter(node).reorder(operand, order))


def _legalize_kernel(node: Node) -> None:
    operands, results = _tensor_operands(node), outgraph.specs(node)
    orders = [list(spec.dim_order) for spec in results] + list(map(outgraph.label, operands))
    if all(order == sorted(order) for order in orders):
        return
    kind = ops.kind(node)
    if all(order == shapes.CHANNELS_LAST for order in orders[: len(results)]):
        shape = shapes.results(node)[0].shape
        same_shapes = all(shapes.same_sizes(shapes.value(n).shape, shape) for n in operands)
        if ops.facts_of(node).follows_layout:
            _convert_operand(node, ops.first(node), shapes.CHANNELS_LAST)
            return
        if (kind in ops.ELEMENTWISE or kind == "clone") and same_shapes:
            for operand in operands:
                _convert_operand(node, operand, shapes.CHANNELS_LAST)
            _forget_memory_format(node)
            return
    if kind == "as_strided":
        _show_memory_order(node)
        operands = _tensor_operands(node)
    for operand in operands:
        _convert_operand(node, operand, _default(operand))
    _forget_memory_format(node)
    _convert_results(node, [sorted(spec.dim_order) for spec in results])


def _show_memory_order(node: Node) -> None:
    """Strides count elements as they lie in the operand, so it must keep them in that order."""
    source, add = ops.first(node), Inserter(node)
    tensor = shapes.value(source)
    if (order := shapes.dim_order(tensor)) != sorted(order):
        plain, shape = add.reorder(source, sorted(order)), [tensor.shape[dim] for dim in order]
        node.update_arg(0, add.call(outgraph.aten.permute_copy.out, [plain, order], shape))


def _forget_memory_format(node: Node) -> None:
    if "memory_format" in node.kwargs:
        node.update_kwarg("memory_format", None)


def _relabel_for_delegate(node: Node, delegate: Any) -> None:
    """A delegate expects the dim orders that it was compiled for.

    Where dimensions of size 1 allow two orders, a later trace may have chosen the other.
    """
    is_contiguous = registry.of_delegate(delegate.backend_id).has_contiguous_ends

    def order_of(end: Any) -> list[int]:
        if not shapes.is_tensor(end):
            return []
        return _default(end) if is_contiguous else shapes.dim_order(shapes.value(end))

    inputs = map(order_of, programs.user_inputs(delegate.original_module))
    outputs = filter(shapes.is_tensor, programs.user_outputs(delegate.original_module))
    for position, order in enumerate(inputs, start=1):
        if isinstance(operand := node.args[position], Node) and shapes.is_tensor(operand):
            node.update_arg(position, Inserter(node).reorder(operand, order))
    _convert_results(node, list(map(order_of, outputs)))


def _convert_results(node: Node, orders: list[list[int]]) -> None:
    """Have `node` compute in these orders, and restore the ones that its users expect."""
    outs = [node.kwargs[name] for name in outgraph.out_names(node)]
    single = shapes.is_tensor(node)
    specs, fakes = outgraph.specs(node), shapes.results(node)
    # The pieces of a split hang off its list of `out` tensors.
    containers = [node, *(out for out in ops.nodes_in(outs) if not shapes.is_tensor(out))]
    for position, (spec, fake) in enumerate(zip(specs, fakes, strict=True)):
        order = list(spec.dim_order)
        if order == orders[position]:
            continue
        fakes[position] = shapes.fake_like(fake, fake.shape, orders[position])
        outgraph.relabel(spec, orders[position])
        holders = [node] if single else _items(containers, position)
        for holder in holders:
            holder.meta["val"] = fakes[position]
            users = list(holder.users)
            restored = Inserter(max(holder, node).next, node).reorder(holder, order)
            for user in users:
                user.replace_input_with(holder, restored)
    if not single:
        for container in containers:
            container.meta["val"] = fakes


def _items(containers: list[Node], position: int) -> list[Node]:
    return [
        user
        for container in containers
        for user in container.users
        if user.target is operator.getitem and user.args[1] == position
    ]
