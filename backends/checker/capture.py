"""Copy a method's meaning out of its graph, just before memory planning."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from executorch.exir import memory
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.sym_util import eval_upper_bound
from executorch.exir.tensor import TensorSpec, layout_enum, memory_format_enum, scalar_type_enum
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import GraphModule, Node

from unclone.backends.checker import operators, sizes
from unclone.backends.checker.evaluator import Declared
from unclone.backends.checker.intent import (
    COND,
    LITERAL,
    LOOP,
    Intent,
    Placeholder,
    Routine,
    Statement,
    Variable,
    delegate_name,
    require_form,
)
from unclone.backends.checker.terms import Operand, make_form

_KINDS: dict[InputKind, Literal["input", "buffer"]] = {
    InputKind.USER_INPUT: "input",
    InputKind.BUFFER: "buffer",
}
_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_NO_TENSOR = Operand((), make_form("uint8", (0,), (0,)))  # what the emitter passes for None


def capture_intent(
    graph_module: GraphModule,
    graph_signature: ExportGraphSignature,
    donated: Collection[str] = (),
    zero_state: Iterable[str] | None = None,
) -> Intent:
    """Record what an out-variant graph means. It reads the graph and keeps no reference to it.

    Call it at the top of `MemoryPlanningPass.run`. `donated` names the placeholders whose memory
    the program may overwrite although the caller owns it. With `zero_state`, the names of the
    buffers that start at zero, the file must give all state its first value in an arena of garbage.
    """
    nodes = graph_module.graph.find_nodes(op="placeholder")
    if unknown := set(donated) - {node.name for node in nodes}:
        raise ValueError(f"donated names that are not placeholders: {sorted(unknown)}")
    input_specs, output_specs = graph_signature.input_specs, graph_signature.output_specs
    placeholders = tuple(
        Placeholder(
            spec.target or spec.arg.name, _KINDS.get(spec.kind, "constant"), node.name in donated
        )
        for node, spec in zip(nodes, input_specs, strict=True)
    )
    returned = list(_flatten(graph_module.graph.output_node().args[0]))
    # Stock moves its write-backs to the front without reordering the signature, so a
    # write-back's target is read from the node itself.
    write_backs = [
        node
        for node, spec in zip(returned, output_specs, strict=True)
        if spec.kind in _MUTATIONS and _is_write_back(node)
    ]
    reader = _GraphReader(frozenset(write_backs))
    body = reader.read(graph_module)
    inputs = {
        placeholder.name: variable
        for placeholder, variable in zip(placeholders, body.inputs, strict=True)
        if placeholder.kind == "input"
    }
    kept = [
        (spec, output)
        for spec, output in zip(output_specs, body.outputs, strict=True)
        if spec.kind != OutputKind.BUFFER_MUTATION
    ]
    return Intent(
        body=Routine(body.inputs, body.declared, body.steps, tuple(output for _, output in kept)),
        placeholders=placeholders,
        write_backs=tuple(reader.argument(node.args[:2]) for node in write_backs),
        returned_inputs={
            position: inputs[str(spec.target)]
            for position, (spec, _) in enumerate(kept)
            if spec.kind == OutputKind.USER_INPUT_MUTATION
        },
        mutating_ops=reader.mutating_ops,
        scratch_arguments=reader.scratch_arguments,
        random_ops=frozenset(reader.random_ops),
        delegate_inputs=reader.delegate_inputs,
        zero_state=None if zero_state is None else frozenset(zero_state),
    )


def _is_write_back(node: Any) -> bool:
    return (
        isinstance(node, Node)
        and node.target is torch.ops.aten.copy_.default
        and getattr(node.args[0], "op", None) == "placeholder"
        and len(node.users) == 1
    )


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _size(value: Any) -> int | None:
    if isinstance(value, torch.SymInt):
        return sizes.from_sympy(value.node.expr)
    return value if type(value) is int else None


def _declare(spec: Any, value: Any) -> Declared:
    if not isinstance(spec, TensorSpec):
        return _size(value)
    dynamic = not spec.is_static_shape_tensor
    bounds = tuple(size if type(size) is int else eval_upper_bound(size) for size in spec.shape)
    dim_order: Any = tuple(spec.dim_order)
    form = make_form(str(spec.dtype).removeprefix("torch."), bounds, dim_order, dynamic)
    if dynamic:
        return form._replace(shape=tuple(_size(size) or 0 for size in value.shape))
    return form


def _declare_results(node: Node) -> tuple[Declared, ...]:
    spec, value = node.meta.get("spec"), node.meta.get("val")
    if not isinstance(spec, list | tuple):
        return (_declare(spec, value),)
    return tuple(itertools.starmap(_declare, itertools.zip_longest(spec, _flatten(value))))


class _Parameter(NamedTuple):
    name: str
    default: Any
    type: str


class _Schema(NamedTuple):
    op: str
    inputs: tuple[_Parameter, ...]
    outs: tuple[str, ...]
    mutates: tuple[int, ...]
    in_place: bool
    random: bool


@functools.lru_cache(maxsize=1024)
def _schema_of(target: Any) -> _Schema:
    schema = target._schema
    inputs = [argument for argument in schema.arguments if not argument.is_out]
    outs = tuple(argument.name for argument in schema.arguments if argument.is_out)
    in_place = schema.name.endswith("_") and not outs
    return _Schema(
        op=f"{schema.name}.{schema.overload_name}".rstrip("."),
        inputs=tuple(_Parameter(a.name, a.default_value, str(a.type)) for a in inputs),
        outs=outs,
        mutates=tuple(
            position
            for position, argument in enumerate(inputs)
            if argument.alias_info and argument.alias_info.is_write and (position or not in_place)
        ),
        in_place=in_place,
        random=torch.Tag.nondeterministic_seeded in target.tags,
    )


class _GraphReader:
    def __init__(self, write_backs: frozenset[Node]) -> None:
        self.mutating_ops: dict[str, tuple[int, ...]] = {}
        self.scratch_arguments: dict[str, tuple[int, ...]] = {}
        self.random_ops: set[str] = set()
        self.delegate_inputs: dict[str, int] = {}
        self._write_backs = write_backs
        self._values: dict[Node, Any] = {}  # a variable, a tuple of variables, or a submodule
        self._variables = map(Variable, itertools.count())

    def read(self, module: GraphModule) -> Routine:
        inputs, declared, steps = [], [], []
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(self._variables)
                inputs.append(self._values[node])
                declared.append(_declare_results(node)[0])
            elif node.op == "get_attr":
                steps += self._attribute(node, operator.attrgetter(node.target)(module))
            elif node.target is operator.getitem:
                source = self._values[node.args[0]]
                self._values[node] = source[node.args[1]] if type(source) is tuple else source
            elif node in self._write_backs:
                self._values[node] = self._values[node.args[1]]
            elif node.op == "call_function" and node.target not in (memory.alloc, memory.free):
                steps.append(self._call(node))
        outputs = tuple(_flatten(self.argument(module.graph.output_node().args[0])))
        return Routine(tuple(inputs), tuple(declared), tuple(steps), outputs)

    def argument(self, value: Any) -> Any:
        """In the form in which the emitter writes it."""
        if isinstance(value, Node):
            return self._values[value]
        if isinstance(value, list | tuple):
            return tuple(map(self.argument, value))
        if isinstance(value, torch.dtype):
            return int(scalar_type_enum(value))
        if isinstance(value, torch.layout):
            return layout_enum(value)
        if isinstance(value, torch.memory_format):
            return memory_format_enum(value)
        return value

    def _attribute(self, node: Node, value: Any) -> list[Statement]:
        if not isinstance(value, torch.Tensor):
            self._values[node] = value
            return []
        self._values[node] = variable = next(self._variables)
        in_memory_order = value.detach().permute(value.dim_order()).reshape(-1)
        data = in_memory_order.view(torch.uint8).numpy().tobytes()
        declared = _declare(TensorSpec.from_tensor(value), value)
        return [Statement(LITERAL, (data,), (variable,), (declared,))]

    def _step(self, node: Node, op: str, args: tuple[Any, ...], **details: Any) -> Statement:
        declared = _declare_results(node)
        results = tuple(next(self._variables) for _ in declared)
        is_list = isinstance(node.meta.get("spec"), list | tuple)
        self._values[node] = results if is_list else results[0]
        return Statement(op, args, results, declared, **details)

    def _call(self, node: Node) -> Statement:
        target, higher_order = node.target, torch.ops.higher_order
        if hasattr(target, "_schema"):
            return self._kernel(node, _schema_of(target))
        args = self.argument(node.args)
        if target is memory.view:
            return self._step(node, operators.VIEW, args)
        if target is executorch_call_delegate:
            name = delegate_name(args[0].backend_id, args[0].processed_bytes)
            self.delegate_inputs[name] = len(args) - 1
            return self._step(node, name, args[1:])
        if target is higher_order.cond:
            bodies = (self.read(args[1]), self.read(args[2]))
            return self._step(node, COND, (args[0], args[3]), bodies=bodies)
        if target is higher_order.map_impl:
            return self._step(node, LOOP, ((), *args[1:]), bodies=(self.read(args[0]),))
        if target is higher_order.scan:
            return self._step(node, LOOP, args[1:], bodies=(self.read(args[0]),))
        raise ValueError(f"the checker cannot give a meaning to {node.name}, a call of {target}")

    def _kernel(self, node: Node, schema: _Schema) -> Statement:
        args: list[Any] = []
        given, named = node.args, node.kwargs
        scratch = []
        for position, (name, default, kind) in enumerate(schema.inputs):
            value: Any = given[position] if position < len(given) else named.get(name, default)
            is_alloc = isinstance(value, Node) and value.target is memory.alloc
            if value is None and kind == "Tensor":
                args.append(_NO_TENSOR)
            elif is_alloc and value not in self._values:
                scratch.append(position)
                args.append(Operand((), require_form(_declare_results(value)[0])))
            elif value and "List[float]" in kind:
                args.append(tuple(map(float, self.argument(value))))
            else:
                args.append(self.argument(value))
        if scratch:
            self.scratch_arguments[schema.op] = tuple(scratch)
        if schema.mutates:
            self.mutating_ops[schema.op] = schema.mutates
        if schema.random:
            self.random_ops.add(schema.op)
        if schema.in_place:
            self._values[node] = args[0]
            return Statement(schema.op, tuple(args), (args[0],), (), schema.mutates)
        step = self._step(node, schema.op, tuple(args), mutates=schema.mutates)
        # An operator that returns nothing is read through its out argument.
        if len(schema.outs) == 1 and isinstance(out := named[schema.outs[0]], Node):
            self._values[out] = self._values[node]
        return step
