"""Runs ExecuTorch's graph passes in place, so that each costs little more than what it changes.

An `ExportPass` builds the whole graph again, and computes each fake value again. Here the pass
still sees every node, through the same methods. So no pass is skipped.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, NodeMetadata, ProxyValue
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import map_aggregate, map_arg
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.traceback import NodeSource

from unclone.fx_passes.core import compat, ops, programs, shapes
from unclone.fx_passes.tracing import fake_values, internals

_BASES = (ExportPass, compat.TorchExportPass)
# A pass that overrides any other method of its base may rely on how that traces.
_SUPPORTED = {"__init__", "__call__", "call", "call_operator", "requires", "ensures"}
_WITH_BODIES = ("cond", "scan")


def in_place(given: Any) -> Any:
    """The same pass, or class of passes, without the tracing. Anything else is given back."""
    if isinstance(given, type):
        return _subclass(given)
    # A pass manager wraps the passes that it is given.
    inner = inspect.unwrap(given) if inspect.isfunction(given) else given
    if not isinstance(inner, _BASES):
        return given
    duplicate = copy.copy(inner)
    own: type = type(inner)
    duplicate.__class__ = _subclass(own)
    return duplicate


@functools.cache
def _subclass(given: type) -> type:
    base = next((base for base in _BASES if issubclass(given, base)), None)
    if base is None:
        return given
    own = given.__mro__[: given.__mro__.index(base)]
    overridden = (name for one in own for name, x in vars(one).items() if inspect.isfunction(x))
    if any(hasattr(base, name) and name not in _SUPPORTED for name in overridden):
        return given
    between = type(base.__name__, (_Untraced, base), {})
    return type(given.__name__, (given, between), {}) if own else between


class _Untraced:
    """Stands between a pass and its base class, whose `call` and `call_operator` it replaces."""

    _walk: _Walk | None = None

    def call(self, graph_module: GraphModule) -> PassResult:
        if not fake_values.is_plain(graph_module, _WITH_BODIES):
            return super().call(graph_module)  # type: ignore[misc]
        with fake_values.computing(graph_module) as mode:
            self.walk_over(graph_module, mode)
        # Callers take the result for another module than the one that they gave.
        return PassResult(internals.module_without_code(graph_module, graph_module.graph), True)

    def walk_over(self, module: GraphModule, mode: Any) -> None:
        outer, self._walk = self._walk, _Walk(module, mode)
        try:
            self._walk.over_all_nodes(self)
        finally:
            self._walk = outer

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        if self._walk is None:
            return super().call_operator(op, args, kwargs, meta)  # type: ignore[misc]
        return self._walk.emit(op, args, kwargs, meta)


class _Walk:
    def __init__(self, module: GraphModule, mode: Any) -> None:
        self._module, self._graph, self._mode = module, module.graph, mode

    def over_all_nodes(self, rules: _Untraced) -> None:
        only_recomputes = type(rules).call_operator is _Untraced.call_operator
        for node in list(self._graph.nodes):
            if node.op == "output":
                node.meta["val"] = map_arg(node.args[0], self._value)
            elif node.op != "call_function":
                internals.rename_if_builtin(node)
            elif ops.kind(node) in _WITH_BODIES:
                self._over_bodies(node, rules)
            elif only_recomputes or not ops.schema(node):
                self._recompute(node)
            else:
                self._node, self._is_taken = node, False
                args, kwargs = map_arg((node.args, node.kwargs), self._as_operand)
                new = rules.call_operator(node.target, args, dict(kwargs), NodeMetadata(node.meta))
                self._replace(node, self._as_node(new))
        for attribute in self._graph.find_nodes(op="get_attr"):
            if not attribute.users:
                self._graph.erase_node(attribute)

    def _over_bodies(self, call: Node, rules: _Untraced) -> None:
        """As in a trace, a body is worked out from the call's operands, and keeps its inputs."""
        is_scan, bodies = ops.kind(call) == "scan", fake_values.bodies_of(call, self._module)
        given: Any = map_arg((call.args[1] if is_scan else (), call.args[-1]), self._value)
        carries, operands = given
        before = [self._results_of(body) for body in bodies]
        for body in bodies:
            own = {formal: formal.meta["val"] for formal in body.graph.find_nodes(op="placeholder")}
            slices = list(own.values())[len(carries) : len(own) - len(operands)]
            for formal, value in zip(own, [*carries, *slices, *operands], strict=True):
                formal.meta["val"] = value
            rules.walk_over(body, self._mode)
            for formal, value in own.items():
                formal.meta["val"] = value
            body.recompile()
        if before != [self._results_of(body) for body in bodies] or "val" not in call.meta:
            self._recompute(call)

    def _results_of(self, body: GraphModule) -> Any:
        results = map_arg(body.graph.output_node().args, lambda node: node.meta.get("val"))
        return fake_values.description(results)

    def emit(self, op: Any, args: Any, kwargs: Any, meta: Any) -> ProxyValue:
        """The node for one call that the pass asks for. Mostly, that is the node as it stands."""
        node = self._node
        args, kwargs = map_aggregate((tuple(args), kwargs), self._as_node)
        is_same = op is node.target and _are_same((args, kwargs), (node.args, node.kwargs))
        if self._is_taken or not is_same:
            with self._graph.inserting_before(node):
                node = self._graph.call_function(op, args, kwargs)
        else:
            self._is_taken = True
        node.meta = meta.data.copy()
        self._recompute(node)
        return ProxyValue(node.meta["val"], node)

    def _recompute(self, node: Node) -> None:
        before = node.meta.get("val")
        value = self._result(node, self._value, before)
        if fake_values.new_sizes(self._mode) and before is not None:
            # A size that depends on data keeps its symbol, and so all that is known of it.
            fake_values.new_sizes(self._mode).clear()
            value = compat.pytree.tree_map(
                _with_sizes_of,
                value,
                type(value)(before) if isinstance(value, (list, tuple)) else before,
            )
        elif fake_values.new_sizes(self._mode):
            node.meta[compat.NEW_SIZES] = compute_unbacked_bindings(self._mode.shape_env, value)
        node.meta["val"] = value
        if not node.meta.get(compat.SOURCE_NODES):
            node.meta[compat.SOURCE_NODES] = [NodeSource(node)]
        # A trace leaves this for tensors that cannot be faked, and later passes look it up.
        node.meta[compat.TENSOR_META] = map_aggregate(value, lambda _: None)

    def _replace(self, old: Node, new: Node) -> None:
        if new is not old:
            old.replace_all_uses_with(new, lambda user: user > old)
            if not self._is_taken:
                self._graph.erase_node(old)

    def _result(self, node: Node, value_of: Any, before: Any = None) -> Any:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        if ops.kind(node) != fake_values.DELEGATE_CALL:
            return fake_values.result(self._mode, node.target, args, kwargs, before)
        delegate, *operands = args
        return self._through(delegate.original_module, operands)

    def _through(self, program: Any, operands: list[Any]) -> Any:
        """What a delegate gives is what the program that it stands for gives."""
        given, values = iter(operands), {}
        inputs = set(program.graph_signature.user_inputs)
        for node in program.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given) if node.name in inputs else node.meta["val"]
            elif node.op == "call_function":
                values[node] = self._result(node, values.__getitem__)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(program.graph_module)
        return map_arg(tuple(programs.user_outputs(program)), values.__getitem__)

    def _value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        value = node.meta.get("val")
        constant = getattr(value, "constant", None) if node.op == "placeholder" else None
        return value if constant is None else constant

    def _as_operand(self, node: Node) -> Any:
        return self._value(node) if node.op == "get_attr" else ProxyValue(self._value(node), node)

    def _as_node(self, operand: Any) -> Any:
        """A real tensor becomes an attribute of the module, once for each use."""
        if isinstance(operand, ProxyValue):
            return operand.node
        if not isinstance(operand, torch.Tensor):
            return operand
        for known in self._node.all_input_nodes:
            if known.op == "get_attr" and len(known.users) == 1 and self._value(known) is operand:
                return known
        name = f"_tensor_constant_{len(vars(self._module))}"
        vars(self._module)[name] = operand
        with self._graph.inserting_before(self._node):
            attribute = self._graph.create_node("get_attr", name)
        attribute.meta = {k: v for k, v in self._node.meta.items() if k in compat.TRACED_META}
        attribute.meta["val"] = self._mode.from_tensor(operand, static_shapes=True)
        return attribute


def _with_sizes_of(new: Any, old: Any) -> Any:
    if not isinstance(new, torch.Tensor):
        return old
    return torch.empty_permuted(old.shape, shapes.dim_order(new), dtype=new.dtype)


def _are_same(one: Any, other: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0, and asks nothing of a dynamic size."""
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return _are_same(list(one.items()), list(other.items()))
    is_listed = isinstance(one, (list, tuple)) and isinstance(other, (list, tuple))
    return is_listed and len(one) == len(other) and all(map(_are_same, one, other))
