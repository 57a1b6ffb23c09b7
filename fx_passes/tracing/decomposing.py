"""`run_decompositions` node by node, for a graph that needs none of what makes that slow.

torch traces the whole program twice, through layers that undo mutation and keep gradients. Here an
operator that stays is only copied, and one that decomposes has its parts recorded.
"""

from __future__ import annotations

import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.fx.traceback import NodeSource

from unclone.fx_passes.core import compat, ops, programs, shapes
from unclone.fx_passes.core.values import is_dense_tensor
from unclone.fx_passes.tracing import fake_values, internals

Table = dict[Any, Callable[..., Any]]
_NUMBERS = torch.types.py_sym_types
_ON_SIZES = ("sym_", "_assert")
# In place, these do more than store what their other variant gives.
_NOT_ONLY_A_STORE = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


class _NeedsTorch(Exception):
    """The program has something that only torch's own trace handles."""


def decomposed(
    program: ExportedProgram, table: Table, only_torch: Collection[Any] = ()
) -> ExportedProgram:
    """What `program.run_decompositions(table)` gives. `program` is left unchanged.

    Where an operator of `only_torch` turns up, torch does all the work.
    """
    if fake_values.is_plain(program.graph_module) and _has_plain_ends(program):
        try:
            return _node_by_node(
                program, ChainMap(dict.fromkeys(only_torch, _leave_to_torch), table)
            )
        except _NeedsTorch:
            pass
    return ExportedProgram.run_decompositions(program, table)


def _leave_to_torch(*args: Any, **kwargs: Any) -> None:
    raise _NeedsTorch


def _has_plain_ends(program: ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return (
        all(internals.is_ordinary_fake(v) for v in values if isinstance(v, Tensor))
        and not program.graph.find_nodes(op="get_attr")
        and not any(entry.signature for entry in program.module_call_graph[1:])
        and program.graph_signature.backward_signature is None
    )


def _node_by_node(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    inputs = programs.inputs(program)
    # Write-backs that the program has already would have to be merged with the new ones.
    buffers = [] if programs.write_backs(program) else _buffers_apart(program)
    with fake_values.computing(program.graph_module) as mode, internals.as_export_traces():
        recorder = _Recorder(mode, table, buffers)
        for node in program.graph.nodes:
            recorder.take(node)
    module = internals.module_without_code(program.graph_module, recorder.graph)
    module.graph.eliminate_dead_code()
    internals.derive_sizes_from_inputs(module)
    result = internals.with_module(program, module)
    result.graph_signature.output_specs[:0] = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(""), inputs[buffer].target)
        for buffer in recorder.updated
    ]
    programs.sync_outputs(result)
    return result


def _buffers_apart(program: ExportedProgram) -> list[Node]:
    """Those that share their storage with no other stored tensor."""
    dense = [one for one in programs.stored(program) if is_dense_tensor(one[2])]
    places = [tensor.untyped_storage().data_ptr() for *_, tensor in dense]
    counts = Counter(places)
    return [
        node
        for (node, spec, _), place in zip(dense, places, strict=True)
        if spec.kind == InputKind.BUFFER and counts[place] == 1
    ]


def _drop_last_copy(state: Node) -> None:
    """Writing the state back is that copy, as long as it neither casts nor broadcasts."""
    if ops.kind(state) == "copy" and ops.kind(source := ops.nodes_in(state.args)[1]) == "copy":
        given, written = (fake_values.description(node.meta["val"]) for node in (source, state))
        if given == written:
            state.replace_all_uses_with(source)


class _Recorder(compat.TorchDispatchMode):
    def __init__(self, mode: Any, table: Mapping[Any, Any], buffers: Collection[Node]) -> None:
        """`buffers` may be updated in place."""
        super().__init__()
        self._buffers = dict.fromkeys(buffers)
        # Once the output is taken: the buffers whose new values come first in it.
        self.updated: list[Node] = []
        self.graph, self._mode, self._table = Graph(), mode, table
        # The fake value of each old node, and by its id the new node of each fake tensor.
        self._values: dict[Node, Any] = {}
        self._nodes: dict[int, Node] = {}
        # The new node of each old one that gives a number, and the first for each expression.
        self._numbers: dict[Node, Node] = {}
        self._sizes: dict[Any, Node] = {}
        # By id, the tensors that no other shares memory with, as far as the program can tell.
        self._private: set[int] = set()
        self._alive: list[Tensor] = []

    def take(self, old: Node) -> None:
        self._old = old
        args: Any
        args, kwargs = map_arg((old.args, old.kwargs), self._values.__getitem__)
        if old.op == "placeholder":
            self._values[old] = self._input(old)
        elif old.op == "output":
            results = (*(states := self._new_states()), *self._as_nodes(args[0]))
            values = map_arg(results, lambda node: node.meta["val"])
            self.graph.output(results).meta = {**old.meta, "val": values}
            for state in states:
                _drop_last_copy(state)
        elif old.target is operator.getitem:
            self._values[old] = args[0][args[1]]
        elif ops.schema(old) and shapes.results(old):
            with self:
                self._values[old] = old.target(*args, **kwargs)  # type: ignore[operator]
        else:
            self._values[old] = self._without_tensors(old)

    def _new_states(self) -> list[Node]:
        latest = {buffer: self._as_node(self._values[buffer]) for buffer in self._buffers}
        self.updated = [buffer for buffer, node in latest.items() if node.op != "placeholder"]
        return [latest[buffer] for buffer in self.updated]

    def _without_tensors(self, old: Node) -> Any:
        """Arithmetic on sizes, the reading of a number, or an assertion. It stays as it is."""
        kind, value = ops.kind(old), old.meta.get("val")
        if ops.schema(old) and not (kind in ops.SCALAR_READS or kind.startswith(_ON_SIZES)):
            raise _NeedsTorch
        args, kwargs = map_arg(
            (old.args, old.kwargs), lambda n: self._numbers.get(n, self._values[n])
        )
        target = compat.READ_SCALAR if kind in ops.SCALAR_READS else old.target
        new = self._numbers[old] = self._add(target, args, kwargs, value)
        if compat.NEW_SIZES in old.meta:
            new.meta[compat.NEW_SIZES] = old.meta[compat.NEW_SIZES]
        if isinstance(value, _NUMBERS):
            self._sizes.setdefault(value.node.expr, new)
        return value

    def _input(self, old: Node) -> Any:
        new, value = self.graph.node_copy(old), old.meta.get("val")
        # fx renames what shadows a builtin, such as `input`; the signature does not.
        new.name = old.name
        if isinstance(value, _NUMBERS):
            self._sizes[value.node.expr] = new
        if not isinstance(value, Tensor):
            return value
        # Two inputs may have the same fake value, and are still two.
        own = fake_values.like(self._mode, internals.meta_tensor_of(value))
        self._note(own, new, is_private=old in self._buffers)
        return own

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.only_reads_metadata(op):
            return op(*args, **kwargs)
        is_listed = op in self._table
        if decomposition := self._table[op] if is_listed else internals.forced_decomposition(op):
            with self:
                parts = decomposition(*args, **kwargs)
            if is_listed:
                # It may give its operand back, where the operator itself gives a copy.
                given, made = (set(map(id, compat.pytree.tree_leaves(x))) for x in (args, parts))
                self._private -= given & made
            if parts is not NotImplemented:
                return parts
        schema = compat.schema_of(op)
        assert schema is not None
        if schema.is_mutable:
            return self._out_of_place(op, args, kwargs)
        if fake_values.reads_data(op, args):
            raise _NeedsTorch
        value = fake_values.result(self._mode, op, args, kwargs)
        if fake_values.new_sizes(self._mode) or (value is None and "assert" not in schema.name):
            raise _NeedsTorch
        # The schemas of `_unsafe_view` and its like hide that they give views.
        is_view = any(result.alias_info for result in schema.returns) or "unsafe" in schema.name
        if is_view:
            self._private.discard(id(args[0]))
        node = self._add(op, args, kwargs, value)
        if isinstance(value, (list, tuple)):
            for at, part in enumerate(value):
                if part is not None:
                    self._note(part, self._add(operator.getitem, (node, at), {}, part), not is_view)
        elif isinstance(value, Tensor):
            self._note(value, node, not is_view)
        return value

    def _out_of_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """`relu_` as `relu`, where nothing else can see the write."""
        functional = internals.functional_variant(op)
        is_special = _NOT_ONLY_A_STORE.intersection(op.tags)
        if functional is None or is_special or id(args[0]) not in self._private:
            raise _NeedsTorch
        with self:
            value = functional(*args, **kwargs)
        is_own = id(value) in self._private
        if not is_own or fake_values.description(value) != fake_values.description(args[0]):
            raise _NeedsTorch
        self._nodes[id(args[0])] = self._nodes[id(value)]
        return args[0]

    def _note(self, tensor: Tensor, node: Node, is_private: bool = False) -> None:
        self._alive.append(tensor)
        self._nodes[id(tensor)] = node
        if is_private:
            self._private.add(id(tensor))

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = self.graph.call_function(target, self._as_nodes(args), self._as_nodes(kwargs))
        old = self._old
        node.meta = {key: kept for key, kept in old.meta.items() if key in compat.TRACED_META}
        node.meta["val"] = value
        if not old.meta.get(compat.SOURCE_NODES):
            node.meta[compat.SOURCE_NODES] = [NodeSource(old)]
        return node

    def _as_nodes(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._as_node)

    def _as_node(self, argument: Any) -> Any:
        if isinstance(argument, _NUMBERS):
            return self._size(argument.node.expr)
        if isinstance(argument, Tensor) and id(argument) not in self._nodes:
            raise _NeedsTorch
        return self._nodes[id(argument)] if isinstance(argument, Tensor) else argument

    def _size(self, expression: Any) -> Any:
        """Read from the first tensor that has it, which is an input wherever one does."""
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            self._sizes[expression] = self._first_with(expression)
        return self._sizes[expression]

    def _first_with(self, expression: Any) -> Node:
        for tensor in self._alive:
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and size.node.expr == expression:
                    return self._add(torch.ops.aten.sym_size.int, (tensor, dim), {}, size)
        return self._computed(expression)

    def _computed(self, expression: Any) -> Node:
        """Such as the size that `reshape` works out for -1."""
        if not (expression.is_Add or expression.is_Mul):
            raise _NeedsTorch
        combine = operator.add if expression.is_Add else operator.mul
        # The constant comes first among the terms, and goes last.
        result, *others = map(self._size, reversed(expression.args))
        for other in others:
            values = map_arg((result, other), lambda node: node.meta["val"])
            result = self._add(combine, (result, other), {}, combine(*values))
        return result
