"""Delegates the bodies of `cond`, `map` and `scan`, each as a program of its own.

In a body a weight is just an operand, and XNNPACK takes a layer only if it can pack its weight.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.backend.backend_api import to_backend
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from unclone.backends.backend import rewrite_edge
from unclone.backends.xnnpack.copy_config import DELEGATED_KINDS, CopyConfig
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import alias, compat, labels, ops, origin, programs, shapes, values
from unclone.fx_passes.core.builder import aten, fake_of
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.quantization import is_dequantize
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.passes import run_rules

Weights = dict[Node, tuple[InputSpec, Any]]


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def delegate_bodies(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*bodies.KINDS):
        call = bodies.ControlFlow(node, rewriter.module)
        if not call.is_editable:
            rewriter.note(
                node, "declined", "its body is shared or writes in place, so it stays portable"
            )
            continue
        weights = _weights(rewriter, call)
        for position in range(len(call.bodies)):
            if _may_gain(call.bodies[position]):
                _delegate(rewriter, call, position, weights)
            else:
                for inner in call.bodies[position].graph.nodes:
                    origin.note_objection(inner, "its loop or branch has no work for XNNPACK")
        call.drop_unused()


def _delegate(
    rewriter: Rewriter, call: bodies.ControlFlow, position: int, weights: Weights
) -> None:
    body = call.bodies[position]
    call.lay_out_inputs_as_given(body)
    stored = {formal: n for formal, n in call.operands_in(body).items() if n in weights}
    program = _as_program(rewriter.program, body, stored, weights)
    backend = rewriter.options.backend
    run_rules(program, [_rebuild_quantized_linears], rewriter.record, rewriter.options)
    rewrite_edge(program, [backend], rewriter.record, rewriter.options)
    for partitioner in map(_without_copy_nodes, backend.partitioners):
        program = to_backend(program, backend.hasten(partitioner))

    free = (at for at, formal in enumerate(bodies.inputs(body)) if formal not in stored)
    places = dict(zip(programs.user_inputs(program), free, strict=True))
    result = next(iter(call.node.users))
    outer = {id(tensor): node for node, (_, tensor) in weights.items()}
    for node, _, tensor in programs.stored(program):
        if node.users:
            held = outer.get(id(tensor)) or rewriter.add_constant(node.name, tensor, result)
            places[node] = call.add_operand(held)
    graph = Graph()
    formals = [graph.node_copy(formal) for formal in bodies.inputs(body)]
    for formal in formals:
        formal.target = formal.name
    copies: dict[Node, Any] = dict.fromkeys(programs.inputs(program))
    copies |= {node: formals[at] for node, at in places.items()}
    results = graph.graph_copy(program.graph, copies)
    graph.output(results).meta.update(body.graph.output_node().meta)
    call.set_body(position, GraphModule(program.graph_module, graph))


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def _rebuild_quantized_linears(rewriter: Rewriter) -> None:
    """`to_edge` keeps no linear whole in a body, and XNNPACK takes a quantized one only so."""
    for product in rewriter.calls("addmm", "mm"):
        *bias, rows, columns = ops.nodes_in(product.args)
        if product.kwargs or ops.kind(columns) != "permute" or ops.permutation(columns) != [1, 0]:
            continue
        x, weight = alias.before(rows, ["view"]), ops.first(columns)
        has_those_rows = shapes.same_sizes(*(shapes.value(n).shape[-1:] for n in (x, rows)))
        if has_those_rows and all(map(is_dequantize, (x, weight))):
            build = rewriter.before(product)
            linear = build(aten.linear.default, x, weight, *bias)
            rewriter.swap(product, build.view(linear, shapes.value(product).shape))


def _weights(rewriter: Rewriter, call: bodies.ControlFlow) -> Weights:
    """The operands that are stored, or are only a transpose of what is."""
    found = {
        node: (spec, tensor)
        for node, spec, tensor in programs.stored(rewriter.program)
        if node in call.operands and not rewriter.aliases.is_mutated(node)
    }
    for node in (node for node in call.operands if _is_rearranged_weight(rewriter, node)):
        spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name)
        found[node] = spec, rewriter.known.compute(node).contiguous()
    return found


def _is_rearranged_weight(rewriter: Rewriter, node: Node) -> bool:
    source = alias.before(node, ops.PERMUTES | ops.RESHAPES)
    is_stored = source is not node and source.op == "placeholder" and node in rewriter.known
    return is_stored and shapes.is_contiguous(shapes.value(node))


def _without_copy_nodes(partitioner: Any) -> Any:
    """A copy of the partitioner that leaves clones outside, where the planner can remove them."""
    duplicate = copy.copy(partitioner)
    configs = partitioner.target_partitioner_configs.items()
    duplicate.target_partitioner_configs = {
        target: config for target, config in configs if not isinstance(config, CopyConfig)
    }
    return duplicate


def _may_gain(body: GraphModule) -> bool:
    results = body.graph.output_node().args[0]
    given = [node.meta.get("val") for node in bodies.inputs(body)]
    if not isinstance(results, (list, tuple)) or not all(map(shapes.is_tensor, results)):
        return False
    if not all(isinstance(value, (torch.Tensor, torch.SymInt)) for value in given):
        return False
    return any(
        ops.kind(node) in DELEGATED_KINDS and not ops.is_copy(node)
        for node in programs.all_nodes(body)
        if shapes.is_tensor(node) and shapes.value(node).is_floating_point()
    )


def _as_program(
    outer: ExportedProgram, body: GraphModule, stored: dict[Node, Node], weights: Weights
) -> ExportedProgram:
    """The body as a program. `stored` maps those of its inputs that are weights to outer nodes."""
    graph, specs, copies = Graph(), [], {}
    tables: dict[bool, dict[str, Any]] = {True: {}, False: {}}
    for weight in dict.fromkeys(stored.values()):
        (spec, tensor), copies[weight] = weights[weight], graph.placeholder(weight.name)
        copies[weight].meta = {key: weight.meta[key] for key in ("val", compat.CUSTOM)}
        specs.append(replace(spec, arg=TensorArgument(copies[weight].name)))
        tables[spec.target in outer.state_dict][str(spec.target)] = tensor
    for node in body.graph.find_nodes(op="get_attr"):
        if isinstance(literal := getattr(body, str(node.target)), torch.Tensor):
            copies[node] = lifted = graph.placeholder(f"c_literal_{values.digest(literal)}")
            lifted.meta.update(node.meta, val=fake_of(literal, bodies.inputs(body)[0]))
            origin.inherit(lifted, next(iter(node.users), node))
            specs.append(
                InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(lifted.name), lifted.name)
            )
            tables[False][lifted.name] = literal
    for formal in bodies.inputs(body):
        copies[formal] = copies[stored[formal]] if formal in stored else graph.node_copy(formal)
        if formal not in stored:
            kind = TensorArgument if shapes.is_tensor(formal) else SymIntArgument
            specs.append(InputSpec(InputKind.USER_INPUT, kind(copies[formal].name), None))
    for node in graph.nodes:
        node.target = node.name
    results: Any = graph.graph_copy(body.graph, copies)
    graph.output(tuple(results)).meta.update(body.graph.output_node().meta)
    labels.unlabel(graph, graph.nodes, labels.LINEARS)
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in results]
    signature = ExportGraphSignature(specs, outputs)
    in_spec, out_spec = map(
        pytree.tree_structure, [(signature.user_inputs, {}), signature.user_outputs]
    )
    return ExportedProgram(
        root=GraphModule(body, graph),
        graph=graph,
        graph_signature=signature,
        state_dict=tables[True],
        range_constraints=dict(outer.range_constraints),
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec))],
        constants=tables[False],
        verifiers=[outer.verifier],
    )
