"""The one table of operator facts: what each reads, writes and aliases.

Facts are keyed by `kind`, which is the same for an operator's ATen, Edge and out-variant forms.
An operator with no schema that is not listed here is assumed to alias and write all it is given.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import torch
from torch.fx import Node

_SYNONYMS = {
    "_clone_dim_order": "clone",
    "lift_fresh_copy": "clone",
    "_to_dim_order_copy": "_to_copy",
    "_unsafe_view": "view",
    "reshape": "view",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    **{
        f"{name}_copy": name
        for name in [
            "alias",
            "as_strided",
            "detach",
            "diagonal",
            "expand",
            "narrow",
            "permute",
            "select",
            "slice",
            "split",
            "split_with_sizes",
            "squeeze",
            "t",
            "transpose",
            "unbind",
            "unfold",
            "unsqueeze",
            "view",
        ]
    },
}


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The same elements in the same order under another shape.
RESHAPES = _kinds("view squeeze unsqueeze alias detach")
SCATTERS = _kinds(
    "index_put slice_scatter select_scatter scatter scatter_add masked_scatter "
    "index_copy index_add index_fill diagonal_scatter"
)
CONTROL_FLOW = _kinds("cond map_impl scan while_loop")
# Operators that move or select data and compute nothing.
COPIES = (
    RESHAPES
    | SCATTERS
    | _kinds(
        "clone _to_copy copy copy_ expand repeat permute transpose t slice narrow select split "
        "split_with_sizes unbind cat stack constant_pad_nd roll flip diagonal unfold as_strided "
        "where masked_fill full full_like fill index index_select gather index_put_"
    )
)
# Each result element depends on the same position of the broadcast operands alone.
BROADCASTING = _kinds(
    "add sub mul div pow atan2 maximum minimum fmod remainder floor_divide where eq ne lt le gt ge "
    "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
)
ELEMENTWISE = BROADCASTING | _kinds(
    "abs acos acosh asin asinh atan atanh bitwise_not bitwise_left_shift bitwise_right_shift ceil "
    "clamp cos cosh elu erf exp expm1 floor gelu hardtanh isinf isnan leaky_relu log log10 log1p "
    "log2 logical_not logit masked_fill neg reciprocal relu round rsqrt rsub sigmoid sign sin sinh "
    "sqrt tan tanh trunc"
)
# Kernels whose first result may lie on their first argument, and on no other.
# Not `_log_softmax`: the optimized kernel declares its pointers `restrict`.
_OVERWRITES_FIRST = (
    _kinds(
        "_softmax cumsum native_layer_norm native_group_norm "
        "_native_batch_norm_legit_no_training copy fill full_like"
    )
    | SCATTERS
)
# Aliases that their schemas do not declare.
_UNDECLARED_ALIASES = _kinds(
    "view dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum meshgrid "
    "broadcast_tensors atleast_1d atleast_2d atleast_3d sum_to_size cartesian_prod "
    "unsafe_split unsafe_chunk unsafe_split_with_sizes"
)
_SCALAR_MODULES = ("_operator", "builtins", "math", "torch")
_MUTATION_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")


def schema(node: Node) -> torch.FunctionSchema | None:
    return getattr(node.target, "_schema", None) if node.op == "call_function" else None


@cache
def _kind_of(target: Any) -> str:
    declared = getattr(target, "_schema", None)
    if declared is None:
        return str(getattr(target, "__name__", target))
    namespace, name = declared.name.split("::")
    if namespace not in ("aten", "dim_order_ops"):
        return str(declared.name)
    if name.startswith("view") and declared.overload_name.startswith("dtype"):
        return "view_dtype"
    return _SYNONYMS.get(name, name)


def kind(node: Node) -> str:
    """The operator's name without dialect or overload. Foreign operators keep their namespace."""
    return _kind_of(node.target) if node.op == "call_function" else node.op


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


def is_random(node: Node) -> bool:
    tags = getattr(getattr(node.target, "_op", node.target), "tags", ())
    return torch.Tag.nondeterministic_seeded in tags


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
        formals = node.args[0]._schema.arguments  # type: ignore[union-attr]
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
    if kind(node) in _UNDECLARED_ALIASES:
        return node.all_input_nodes
    if not any(result.alias_info for result in declared.returns):
        return []
    given = arguments(node)
    return nodes_in([given[formal.name] for formal in declared.arguments if formal.alias_info])


def is_edge(node: Node) -> bool:
    return schema(node) is not None and not isinstance(node.target, torch._ops.OpOverload)


def overwritable(node: Node) -> list[Node]:
    """The arguments on which the portable kernel's first result may lie, if their shapes match."""
    operands = nodes_in([node.args, {k: v for k, v in node.kwargs.items() if k != "out"}])
    if kind(node) in ELEMENTWISE:
        return operands
    if kind(node) in _OVERWRITES_FIRST and operands.count(first(node)) == 1:
        return [first(node)]
    return []
