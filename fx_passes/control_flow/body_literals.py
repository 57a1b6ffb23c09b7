"""Moves tensor literals out of branches and loops, since torch cannot trace them there again.

`torch.tensor(2.0)` in a body gives one, and so do some decompositions. Each becomes an operand.
"""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import builder, ops, origin, programs
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter


def make_operands(program: ExportedProgram) -> None:
    # Innermost first, so that a literal passes through each body around it.
    for module in reversed(list(programs.graph_modules(program.graph_module))):
        calls = [n for n in module.graph.nodes if ops.kind(n) in (*bodies.KINDS, "while_loop")]
        for flow in (bodies.ControlFlow(call, module) for call in calls):
            if flow.has_own_bodies:
                for body in flow.bodies:
                    _pass_in(program, module, flow, body)


def _pass_in(
    program: ExportedProgram, module: GraphModule, flow: bodies.ControlFlow, body: GraphModule
) -> None:
    literals = {
        holder: getattr(body, str(holder.target))
        for holder in body.graph.find_nodes(op="get_attr")
        if torch.is_tensor(getattr(body, str(holder.target), None))
    }
    for holder, literal in literals.items():
        flow.add_operand(_stored(program, module, literal, flow.node))
        holder.replace_all_uses_with(bodies.inputs(body)[-1])
        body.graph.erase_node(holder)
    for name in {str(holder.target) for holder in literals}:
        delattr(body, name)
    if literals:
        for edited in (module, *flow.bodies):
            edited.recompile()


def _stored(
    program: ExportedProgram, module: GraphModule, literal: torch.Tensor, call: Node
) -> Node:
    if module is program.graph_module:
        return Rewriter(program, module, Record(), Options()).add_constant("literal", literal, call)
    with module.graph.inserting_before(call):
        holder = module.graph.create_node("get_attr", "literal")
    holder.target, holder.meta["val"] = holder.name, builder.fake_of(literal, call)
    module.register_buffer(holder.name, literal)
    origin.inherit(holder, call)
    return holder
