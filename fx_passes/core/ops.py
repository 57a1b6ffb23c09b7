"""What a graph node calls, and what it reads, writes and aliases, by its schema and `facts`.

An operator with no schema that is not known here is assumed to alias and write all it is given.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, facts
from unclone.fx_passes.core.facts import Copy, InPlace

RESHAPES = facts.copying(Copy.RESHAPE)
PERMUTES = facts.copying(Copy.PERMUTE)
STRIDED_VIEWS = facts.kinds(lambda known: known.is_strided_view)
SCATTERS = facts.kinds(lambda known: known.is_scatter)
CONTROL_FLOW = facts.kinds(lambda known: known.has_bodies)
BROADCASTING = facts.kinds(lambda known: known.broadcasts)
ELEMENTWISE = facts.kinds(lambda known: known.elementwise)
SCALAR_READS = ("item", "_local_scalar_dense")

_SCALAR_MODULES = ("_operator", "builtins", "math", "torch")
_MUTATION_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")


def schema(node: Node) -> torch.FunctionSchema | None:
    return compat.schema_of(node.target) if node.op == "call_function" else None


@cache
def _kind_of(target: Any) -> str:
    declared = compat.schema_of(target)
    if declared is None:
        return str(getattr(target, "__name__", target))
    return facts.kind_of(declared.name, declared.overload_name)


def kind(node: Node) -> str:
    """The operator's name without dialect or overload. Foreign operators keep their namespace."""
    return _kind_of(node.target) if node.op == "call_function" else node.op


def facts_of(node: Node) -> facts.Facts:
    return facts.of(kind(node))


def is_copy(node: Node) -> bool:
    return facts.is_copy(kind(node))


def name(node: Node) -> str:
    """The name that reports show."""
    declared = schema(node)
    return declared.name.replace("::", ".") if declared else kind(node)


def arguments(node: Node) -> dict[str, Any]:
    """Every argument by its schema name, with defaults filled in."""
    declared = schema(node)
    assert declared is not None, f"{node} has no schema"
    return {
        formal.name: node.args[position]
        if position < len(node.args) and not formal.kwarg_only
        else node.kwargs.get(formal.name, formal.default_value)
        for position, formal in enumerate(declared.arguments)
    }


def nodes_in(value: Any) -> list[Node]:
    if isinstance(value, Node):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [node for item in value for node in nodes_in(item)]
    return []


def first(node: Node) -> Node:
    """The tensor that an operator works on."""
    operand = node.args[0]
    assert isinstance(operand, Node), f"{node} does not start with a tensor"
    return operand


def permutation(node: Node) -> list[int]:
    """The order of dimensions that one of `PERMUTES` gives."""
    rank = node.meta["val"].dim()
    if kind(node) == "permute":
        return [dim % rank for dim in arguments(node)["dims"]]
    order = list(range(rank))
    if rank > 1:
        a, b = (0, 1) if kind(node) == "t" else list(arguments(node).values())[1:]
        order[a], order[b] = order[b], order[a]
    return order


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in compat.tags_of(node.target):
        return False
    given = arguments(node)
    return given.get("dropout_p") != 0 and given.get("train") is not False


def is_foreign(node: Node) -> bool:
    """A custom operator, whose kernel we have not read."""
    return "::" in kind(node)


def _is_opaque(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or schema(node) is not None:
        return False
    known = (*CONTROL_FLOW, *_MUTATION_WRAPPERS, "executorch_call_delegate", "getitem")
    if kind(node) in known:
        return False
    is_scalar = isinstance(node.meta.get("val"), (*torch.types.py_sym_types, int, float))
    return not (is_scalar and getattr(node.target, "__module__", "") in _SCALAR_MODULES)


def written(node: Node) -> list[Node]:
    """The arguments that the runtime changes in place. `out=` arguments count."""
    if _is_opaque(node):
        return node.all_input_nodes
    if kind(node) in _MUTATION_WRAPPERS:
        # Functional in the graph, but ExecuTorch unwraps it without adding a copy.
        formals = compat.schema_of(node.args[0]).arguments  # type: ignore[union-attr]
        names = [f.name for f in formals if f.alias_info and f.alias_info.is_write]
        return nodes_in([node.kwargs.get(key) for key in (*names, "_all_bases")])
    declared = schema(node)
    if declared is None:
        return []
    if kind(node) in ("batch_norm", "instance_norm", "native_batch_norm"):
        given = arguments(node)
        updates = given.get("training") or given.get("use_input_stats")
        return nodes_in([given["running_mean"], given["running_var"]]) if updates else []
    if not declared.is_mutable:
        return []
    given = arguments(node)
    formals = declared.arguments
    return nodes_in([given[f.name] for f in formals if f.alias_info and f.alias_info.is_write])


def aliased(node: Node) -> list[Node]:
    """The arguments whose storage the result may share."""
    if _is_opaque(node):
        return node.all_input_nodes
    if node.target is operator.getitem:
        container = first(node)
        if kind(container) in _MUTATION_WRAPPERS:
            return written(container)
        return [container] if aliased(container) else []
    declared = schema(node)
    if declared is None:
        return []
    # ExecuTorch turns an Edge `view_copy` back into a view. Other `*_copy` kernels do copy.
    if kind(node) == "view":
        return [first(node)] if is_edge(node) or "copy" not in declared.name else []
    if facts_of(node).hides_alias:
        return node.all_input_nodes
    if not any(result.alias_info for result in declared.returns):
        return []
    given = arguments(node)
    return nodes_in([given[formal.name] for formal in declared.arguments if formal.alias_info])


def is_edge(node: Node) -> bool:
    return schema(node) is not None and not isinstance(node.target, compat.OpOverload)


def overwritable(node: Node) -> list[Node]:
    """The arguments on which the portable kernel's first result may lie, if their shapes match."""
    operands = nodes_in([node.args, {k: v for k, v in node.kwargs.items() if k != "out"}])
    if facts_of(node).in_place is InPlace.ANY:
        return operands
    if facts_of(node).in_place is InPlace.FIRST and operands.count(first(node)) == 1:
        return [first(node)]
    return []


def delegate_of(module: torch.fx.GraphModule, node: Node) -> Any:
    """The lowered module that `node` calls, or None if it is no call of a delegate."""
    is_call = kind(node) == "executorch_call_delegate"
    return getattr(module, str(first(node).target)) if is_call else None
