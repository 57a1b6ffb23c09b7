"""Builds loops, branches and whole programs in out-variant form, after ExecuTorch's last trace."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import compat, origin, shapes
from unclone.fx_passes.core.errors import UncloneError

NamedNodes = dict[str, Node]
Branch = Callable[[Inserter, NamedNodes], Node]
# An out variant may lack these arguments, since its `out` tensor says the same.
_SAID_BY_OUT = {"dtype", "layout", "device", "pin_memory"}


def keywords_for(out_variant: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of a functional call's keyword arguments, those that its out variant has to get."""
    taken = {formal.name for formal in compat.schema_of(out_variant).arguments}  # type: ignore[union-attr]
    if lost := given.keys() - taken - _SAID_BY_OUT:
        raise UncloneError(f"{out_variant} does not take the argument {min(lost)!r}.")
    return {name: value for name, value in given.items() if name in taken}


def _module(add: Inserter) -> GraphModule:
    assert add.position.graph.owning_module is not None
    return add.position.graph.owning_module


def _attribute(add: Inserter, value: torch.nn.Module) -> Node:
    module = _module(add)
    names = (f"late_{number}" for number in itertools.count(len(module.graph.nodes)))
    # ExecuTorch copies a module's children by identity, and would lose a second name.
    given = (name for name, child in module.named_children() if child is value)
    name = next(given, None) or next(n for n in names if not hasattr(module, n))
    module.add_module(name, value)
    with module.graph.inserting_before(add.position):
        return module.graph.get_attr(name)


def _body(
    add: Inserter, build: Callable[..., Node], rows: list[Tensor], operands: NamedNodes
) -> tuple[Node, Tensor]:
    """`build` gets an inserter, an input like each of `rows`, and the operands' inputs by name."""
    graph, fakes = Graph(), [*rows, *map(shapes.value, operands.values())]
    inputs = [graph.placeholder(f"operand_{position}") for position in range(len(fakes))]
    for node, fake in zip(inputs, fakes, strict=True):
        spec = outgraph.new_spec(fake) if isinstance(fake, Tensor) else None
        node.meta.update({"val": fake, compat.SPEC: spec})
        origin.inherit(node, add.model)
    output = graph.output(())
    body = GraphModule(torch.nn.Module(), graph)
    named = dict(zip(operands, inputs[len(rows) :], strict=True))
    result = build(Inserter(output, add.model), *inputs[: len(rows)], named)
    output.args = ((result,),)
    output.meta.update({"val": [result.meta["val"]], compat.SPEC: [result.meta[compat.SPEC]]})
    body.recompile()
    return _attribute(add, body), shapes.value(result)


def _results(add: Inserter, op: Any, args: Sequence[Any], fakes: list[Tensor]) -> Node:
    return add.raw(op, args, {}, fakes, list(map(outgraph.new_spec, fakes)))


def only_if(add: Inserter, predicate: Node, build: Callable[[Inserter], None]) -> None:
    """A `cond` without results. It takes its first branch if all elements are true."""
    sides = [GraphModule(torch.nn.Module(), Graph()) for _ in range(2)]
    for side in sides:
        side.graph.output(())
    build(Inserter(sides[0].graph.output_node(), add.model))
    for side in sides:
        side.meta[compat.ARENA_SIZES] = _module(add).meta[compat.ARENA_SIZES]
        side.recompile()
    holders = [_attribute(add, side) for side in sides]
    _results(add, torch.ops.higher_order.cond, [predicate, *holders, []], [])


def cond(
    add: Inserter, predicate: Node, if_true: Branch, if_false: Branch, operands: NamedNodes
) -> Node:
    (one, fake), (other, _) = (_body(add, side, [], operands) for side in (if_true, if_false))
    args = [predicate, one, other, list(operands.values())]
    return add.result(_results(add, torch.ops.higher_order.cond, args, [fake]), 0)


def for_each(
    add: Inserter,
    turn: Callable[[Inserter, Node, NamedNodes], Node],
    rows: Node,
    operands: NamedNodes,
) -> Node:
    table = shapes.value(rows)
    body, fake = _body(add, turn, [add.fake(table.shape[1:], table.dtype)], operands)
    stack = add.fake([table.shape[0], *fake.shape], fake.dtype)
    args = [body, [rows], list(operands.values())]
    return add.result(_results(add, torch.ops.higher_order.map_impl, args, [stack]), 0)


def call_delegate(add: Inserter, delegate: Any, inputs: Sequence[Node], result: Tensor) -> Node:
    args = [_attribute(add, delegate), *inputs]
    return add.result(_results(add, executorch_call_delegate, args, [result]), 0)


def inline(
    add: Inserter, program: ExportedProgram, inputs: Sequence[Node], example: int, actual: Node
) -> Node:
    """An Edge program without constants, whose dynamic sizes are multiples of one size.

    That size was `example` when the program was exported, and is `actual` here.
    """

    def fake_of(tensor: Tensor) -> Tensor:
        shape = [
            size if isinstance(size, int) else size.node.hint // example * shapes.scalar(actual)
            for size in tensor.shape
        ]
        return add.fake(shape, tensor.dtype)

    copies: dict[Node, Any] = dict(
        zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )
    for node in program.graph.nodes:
        if node.op == "get_attr":
            delegate = getattr(program.graph_module, node.target)
            compat.share_between_calls(delegate)
            copies[node] = _attribute(add, delegate)
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.target is operator.getitem:
                copies[node] = add.result(*args)
            elif node.target is aten.sym_size.int:
                copies[node] = add.size(*args)
            elif node.target is operator.mul:
                copies[node] = add.scalar("mul", *args)
            elif node.target is executorch_call_delegate:
                fakes = list(map(fake_of, shapes.results(node)))
                copies[node] = _results(add, node.target, args, fakes)
            else:
                op = node.target.to_out_variant()
                named = keywords_for(op, kwargs)
                copies[node] = add.call_like(op, args, fake_of(shapes.value(node)), **named)
    (result,) = program.graph.output_node().all_input_nodes
    return copies[result]
