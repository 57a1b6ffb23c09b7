"""Builds scalars, loops and branches in out-variant form, after ExecuTorch's last trace."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.tensor import TensorSpec
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.builder import Extent
from unclone.fx_passes.core.errors import UncloneError

NamedNodes = dict[str, Node]
# An out variant may lack these arguments, since its `out` tensor says the same.
_SAID_BY_OUT = {"dtype", "layout", "device", "pin_memory"}


def keywords_for(out_variant: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of a functional call's keyword arguments, those that its out variant has to get."""
    taken = {formal.name for formal in compat.schema_of(out_variant).arguments}  # type: ignore[union-attr]
    if lost := given.keys() - taken - _SAID_BY_OUT:
        raise UncloneError(f"{out_variant} does not take the argument {min(lost)!r}.")
    return {name: value for name, value in given.items() if name in taken}


class LateGraph:
    """Adds nodes to `module` on behalf of `model`: before it or `position`, or at a body's end."""

    def __init__(self, module: GraphModule, model: Node, position: Node | None = None) -> None:
        self._module, self._model = module, model
        usual = model if model.graph is module.graph else module.graph.output_node()
        self._position = position or usual
        self._add = Inserter(self._position, model)
        self.size = self._add.size

    def _fake(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        sizes = list(map(shapes.scalar, shape))
        return outgraph.fake_like(shapes.value(self._model), sizes, range(len(sizes)), dtype=dtype)

    def call(
        self, op: Any, args: Sequence[Any], shape: Sequence[Any], dtype: torch.dtype | None = None
    ) -> Node:
        """The result has the first argument's dtype, unless one is given."""
        return self._add.call(op, args, self._fake(shape, dtype or shapes.value(args[0]).dtype))

    def placed(self, spec: TensorSpec) -> Node:
        """A tensor whose address is settled already."""
        return self._add.alloc(self._fake(spec.shape, spec.dtype), spec)

    def fill_with_zeros(self, spec: TensorSpec) -> None:
        out = self.placed(spec)
        self._add.raw(aten.full.out, [list(spec.shape), 0], {"out": out}, shapes.value(out), spec)

    def view(self, node: Node, shape: Sequence[Extent]) -> Node:
        if shapes.same_sizes(shapes.value(node).shape, list(map(shapes.scalar, shape))):
            return node
        return self.call(aten.view_copy.out, [node, list(shape)], shape)

    def scalar(self, name: str, left: Any, right: Any) -> Any:
        value = getattr(operator, name)(shapes.scalar(left), shapes.scalar(right))
        if not ops.nodes_in([left, right]):
            return value
        if (name, right) in (("mul", 1), ("floordiv", 1), ("add", 0)):
            return left
        return self._add.raw(compat.scalar_operator(name), [left, right], {}, value, None)

    def item(self, tensor: Node, most: int) -> Node:
        value = compat.new_size(shapes.value(tensor), 0, most)
        return self._add.raw(compat.READ_SCALAR, [tensor], {}, value, None)

    def within(self, scalar: Node, most: int) -> Node:
        """Declare that a computed size lies between 1 and `most`."""
        scalar.meta["val"] = compat.new_size(shapes.value(self._model), 1, most)
        return scalar

    def _attribute(self, value: torch.nn.Module) -> Node:
        names = (f"late_{number}" for number in itertools.count(len(self._module.graph.nodes)))
        # ExecuTorch copies a module's children by identity, and would lose a second name.
        given = (name for name, child in self._module.named_children() if child is value)
        name = next(given, None) or next(n for n in names if not hasattr(self._module, n))
        self._module.add_module(name, value)
        with self._module.graph.inserting_before(self._position):
            return self._module.graph.get_attr(name)

    def _body(self, fakes: Sequence[Tensor], build: Callable[..., Node]) -> tuple[Node, Tensor]:
        graph = Graph()
        inputs = [graph.placeholder(f"operand_{position}") for position in range(len(fakes))]
        for node, fake in zip(inputs, fakes, strict=True):
            spec = outgraph.new_spec(fake) if isinstance(fake, Tensor) else None
            node.meta.update({"val": fake, compat.SPEC: spec})
            origin.inherit(node, self._model)
        output = graph.output(())
        body = GraphModule(torch.nn.Module(), graph)
        result = build(LateGraph(body, self._model), *inputs)
        output.args = ((result,),)
        output.meta.update({"val": [result.meta["val"]], compat.SPEC: [result.meta[compat.SPEC]]})
        body.recompile()
        return self._attribute(body), shapes.value(result)

    def _results(self, op: Any, args: Sequence[Any], fakes: list[Tensor]) -> Node:
        return self._add.raw(op, args, {}, fakes, list(map(outgraph.new_spec, fakes)))

    def only_if(self, predicate: Node, build: Callable[[LateGraph], None]) -> None:
        """A `cond` without results. It takes its first branch if all elements are true."""
        sides = [GraphModule(torch.nn.Module(), Graph()) for _ in range(2)]
        for side in sides:
            side.graph.output(())
        build(LateGraph(sides[0], self._model))
        for side in sides:
            side.meta[compat.ARENA_SIZES] = self._module.meta[compat.ARENA_SIZES]
            side.recompile()
        self._results(
            torch.ops.higher_order.cond, [predicate, *map(self._attribute, sides), []], []
        )

    def cond(
        self,
        predicate: Node,
        if_true: Callable[[LateGraph, NamedNodes], Node],
        if_false: Callable[[LateGraph, NamedNodes], Node],
        operands: NamedNodes,
    ) -> Node:
        def side(build: Callable[[LateGraph, NamedNodes], Node]) -> tuple[Node, Tensor]:
            return self._body(
                list(map(shapes.value, operands.values())),
                lambda graph, *inputs: build(graph, dict(zip(operands, inputs, strict=True))),
            )

        (one, fake), (other, _) = side(if_true), side(if_false)
        args = [predicate, one, other, list(operands.values())]
        return self._add.item(self._results(torch.ops.higher_order.cond, args, [fake]), 0)

    def map(
        self, turn: Callable[[LateGraph, Node, NamedNodes], Node], rows: Node, operands: NamedNodes
    ) -> Node:
        table = shapes.value(rows)
        body, fake = self._body(
            [self._fake(table.shape[1:], table.dtype), *map(shapes.value, operands.values())],
            lambda graph, row, *inputs: turn(graph, row, dict(zip(operands, inputs, strict=True))),
        )
        stack = self._fake([table.shape[0], *fake.shape], fake.dtype)
        args = [body, [rows], list(operands.values())]
        return self._add.item(self._results(torch.ops.higher_order.map_impl, args, [stack]), 0)

    def inline(
        self, program: ExportedProgram, inputs: Sequence[Node], example: int, actual: Node
    ) -> Node:
        """An Edge program without constants, whose dynamic sizes are multiples of one size.

        That size was `example` when the program was exported, and is `actual` here.
        """

        def fake_of(tensor: Tensor) -> Tensor:
            shape = [
                size if isinstance(size, int) else size.node.hint // example * shapes.scalar(actual)
                for size in tensor.shape
            ]
            return self._fake(shape, tensor.dtype)

        copies: dict[Node, Any] = dict(
            zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in program.graph.nodes:
            if node.op == "get_attr":
                delegate = getattr(program.graph_module, node.target)
                compat.share_between_calls(delegate)
                copies[node] = self._attribute(delegate)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                if node.target is operator.getitem:
                    copies[node] = self._add.item(*args)
                elif node.target is aten.sym_size.int:
                    copies[node] = self.size(*args)
                elif node.target is operator.mul:
                    copies[node] = self.scalar("mul", *args)
                elif node.target is executorch_call_delegate:
                    fakes = list(map(fake_of, shapes.results(node)))
                    copies[node] = self._results(node.target, args, fakes)
                else:
                    op = node.target.to_out_variant()
                    named = keywords_for(op, kwargs)
                    copies[node] = self._add.call(op, args, fake_of(shapes.value(node)), **named)
        (result,) = program.graph.output_node().all_input_nodes
        return copies[result]
