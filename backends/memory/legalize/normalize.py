"""Brings a graph into the plain form that planning starts from: every copy is an instruction."""

from __future__ import annotations

import copy
from typing import Any

import torch
from executorch.exir import memory
from torch.export.graph_signature import ExportGraphSignature, OutputKind
from torch.fx import GraphModule, Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import compat, ops, shapes


def write_backs(module: GraphModule) -> list[Node]:
    """The `copy_` nodes that ExecuTorch added for mutated buffers and inputs."""
    return [
        node
        for node in module.graph.output_node().all_input_nodes
        if node.target is aten.copy_.default and ops.first(node).op == "placeholder"
    ]


def restore_output_order(module: GraphModule, signature: ExportGraphSignature) -> None:
    """ExecuTorch puts its write-backs first, even ahead of state that needed none."""
    copies = {ops.first(node).target: node for node in write_backs(module)}
    buffers = {target: name for name, target in signature.inputs_to_buffers.items()}
    output = module.graph.output_node()
    others = (node for node in output.args[0] if node not in copies.values())  # type: ignore[union-attr]
    ordered = []
    for spec in signature.output_specs:
        is_buffer = spec.kind == OutputKind.BUFFER_MUTATION
        name = buffers.get(str(spec.target)) if is_buffer else spec.target
        ordered.append(copies[name] if name in copies else next(others))
    output.args = (tuple(ordered),)


def undo_views(module: GraphModule) -> None:
    """ExecuTorch made these copies into views without asking whether that is safe."""
    for node in module.graph.nodes:
        if node.target is memory.view:
            node.meta[compat.SPEC] = spec = outgraph.new_spec(shapes.value(node))
            node.kwargs = {"out": Inserter(node).alloc(shapes.value(node), spec)}
            node.target = aten.view_copy.out
        elif ops.schema(node) and not outgraph.out_names(node) and len(ops.aliased(node)) == 1:
            # An in-place result is its argument; 1.5 gives it a spec of its own.
            node.meta[compat.SPEC] = ops.aliased(node)[0].meta[compat.SPEC]


def plan_for_the_largest(module: GraphModule) -> None:
    """Where ExecuTorch found no largest size for a tensor, it took the example's."""
    for node in module.graph.nodes:
        for spec, fake in zip(outgraph.specs(node), shapes.results(node), strict=False):
            if spec.is_static_shape_tensor or all(map(shapes.is_bounded, fake.shape)):
                continue
            spec.shape = list(map(max, spec.shape, map(shapes.upper_bound, fake.shape)))
            outgraph.relabel(spec, spec.dim_order)


def separate_scratch(module: GraphModule) -> None:
    """Scratch holds nothing from one call to the next, so each call gets its own."""
    for node in list(module.graph.nodes):
        for scratch in outgraph.scratch(node):
            if len(scratch.users) > 1:
                own = copy.copy(scratch.meta[compat.SPEC])
                node.replace_input_with(scratch, Inserter(node).alloc(scratch.meta["val"], own))


def separate_write_backs(module: GraphModule) -> None:
    """Write-backs run one by one, so one that reads other state needs a copy of the old one."""
    copies = write_backs(module)
    targets = {ops.first(node) for node in copies}
    output = module.graph.output_node()
    for node in copies:
        source = ops.nodes_in(node.args)[1]
        if source in targets and source is not ops.first(node):
            output.prepend(node)
            node.update_arg(1, Inserter(node, source).clone(source))
        if compat.STACK_TRACE not in node.meta:
            node.meta[compat.CUSTOM] = source.meta.get(compat.CUSTOM, {})


def separate_results(module: GraphModule, needs_copy: set[Node], distinct: bool) -> None:
    """Copy each result that is in `needs_copy` and, if `distinct`, each repeated one."""
    output = module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    seen = set()
    for position, result in enumerate(results):
        if shapes.is_tensor(result) and (result in needs_copy or (distinct and result in seen)):
            results[position] = Inserter(output, result).clone(result)
        seen.add(result)
    output.args = (tuple(results),)


def separate_returned_constants(module: GraphModule) -> None:
    """Return a copy of each constant that a `.ptd` file holds.

    The runtime reports such an output as having no memory. Python's bindings then give it a new
    buffer, and the constant reads as zeros everywhere in the method.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    constants = {n for n in placeholders if any(spec.const for spec in outgraph.specs(n))}
    separate_results(module, constants, distinct=False)


def make_copies_blocking(module: GraphModule) -> None:
    """On the CPU `non_blocking` means nothing, but the kernels refuse it."""
    for node in module.graph.nodes:
        if ops.is_copy(node) and ops.schema(node):
            given = ops.arguments(node)
            if "non_blocking" in node.kwargs:
                node.update_kwarg("non_blocking", False)
            elif given.get("non_blocking"):
                node.update_arg(list(given).index("non_blocking"), False)


def why_not_index_put_(node: Node) -> str | None:
    """What keeps an `index_put` from the in-place kernel, or None."""
    args = ops.arguments(node)
    given = [(dim, index) for dim, index in enumerate(args["indices"]) if index is not None]
    if len(given) != 1:
        return "the in-place kernel takes one index"
    (dim, index), base, values = given[0], shapes.value(args["self"]), shapes.value(args["values"])
    positions = shapes.value(index)
    if positions.dim() != 1 or positions.dtype not in (torch.int64, torch.int32):
        return "the in-place kernel takes a 1-D integer index"
    wanted = [*base.shape[:dim], positions.shape[0], *base.shape[dim + 1 :]]
    if not shapes.same_sizes(values.shape, wanted) or values.dtype != base.dtype:
        return "the in-place kernel takes values of the exact shape and dtype"
    if not compat.INDEX_PUT_IS_COMPLETE:
        if args["accumulate"]:
            return "ExecuTorch 1.5's in-place kernel cannot accumulate"
        if not isinstance(base.shape[dim], int):
            return "ExecuTorch 1.5's in-place kernel needs a static size to wrap negative indices"
    return None


def wrap_negative_indices(module: GraphModule) -> None:
    if compat.INDEX_PUT_IS_COMPLETE:
        return
    for node in list(module.graph.nodes):
        if ops.kind(node) != "index_put" or why_not_index_put_(node):
            continue
        indices = list(ops.arguments(node)["indices"])
        dim = next(dim for dim, index in enumerate(indices) if index is not None)
        add, fake = Inserter(node), shapes.value(indices[dim])
        negative = add.call(aten.lt.Scalar_out, [indices[dim], 0], fake.shape, torch.bool)
        size = shapes.value(node).shape[dim]
        indices[dim] = add.call_like(aten.add.out, [indices[dim], negative], fake, alpha=size)
        node.update_arg(1, indices)
