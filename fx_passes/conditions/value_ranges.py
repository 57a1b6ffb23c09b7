"""The least and the largest value that a tensor can hold, as far as its operators tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.reachability import reachable


class Range(NamedTuple):
    least: float
    most: float


ANY = Range(-math.inf, math.inf)
# Each element of the result is one of the first operand's, or lies between two of them.
_PICKING = """alias amax amin clone contiguous detach expand flatten flip gather index index_select
    item _local_scalar_dense lift_fresh_copy masked_select mean median narrow permute repeat reshape
    select slice squeeze t transpose unsqueeze view""".split()
# These soon wrap round. That wider ones do so is left to the file's check.
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_CASTS = ("to", "_to_copy", "type_as")
_FIXED = {
    **dict.fromkeys(("sigmoid", "softmax", "_softmax", "hardsigmoid", "rand"), Range(0, 1)),
    **dict.fromkeys(("tanh", "sin", "cos", "sign"), Range(-1, 1)),
}
# These never turn the order of two values round. Each takes one end of each operand.
_RISING: dict[str, Callable[..., float]] = {
    "add": lambda a, b: a + b,
    "maximum": max,
    "minimum": min,
    "clamp_min": max,
    "clamp_max": min,
    "relu": lambda x: max(x, 0),
    "exp": lambda x: math.exp(x) if x < 700 else math.inf,
    **{
        name: lambda x, whole=whole: whole(x) if math.isfinite(x) else x
        for name, whole in (("ceil", math.ceil), ("floor", math.floor), ("round", round))
    },
}


def finder(is_updated: Callable[[Node], bool]) -> Callable[[Any], Range]:
    """A function from a node or a number to its range. Nothing is known of what is updated."""

    @functools.cache
    def range_of(given: Any) -> Range:
        if not isinstance(given, Node):
            return Range(given, given) if isinstance(given, (int, float)) else ANY
        value: Any = given.meta.get("val")
        if getattr(value, "dtype", None) == torch.bool:
            return Range(0, 1)
        if isinstance(value, torch.SymInt) and ops.kind(given) not in ops.SCALAR_READS:
            symbolic: Any = value.node
            known = symbolic.shape_env.bound_sympy(symbolic.expr)
            return Range(float(known.lower), float(known.upper))
        found = ANY if is_updated(given) else _through(given, range_of)
        found = ANY if any(map(math.isnan, found)) else found
        if getattr(value, "dtype", None) in _NARROW_INTEGERS:
            limits = torch.iinfo(value.dtype)
            if not limits.min <= found.least <= found.most <= limits.max:
                return Range(limits.min, limits.max)
        return found

    def from_the_inputs_on(given: Any) -> Range:
        """In the graph's order, since a network is deeper than Python's stack."""
        for node in sorted(reachable(ops.nodes_in(given), lambda node: node.all_input_nodes)):
            range_of(node)
        return range_of(given)

    return from_the_inputs_on


def count_of(node: Node) -> float:
    """The most elements that it can have."""
    shape = shapes.value(node).shape
    return math.prod(shapes.upper_bound(s) if shapes.has_a_limit(s) else math.inf for s in shape)


def _through(node: Node, range_of: Callable[[Any], Range]) -> Range:
    kind = ops.kind(node)
    if kind == "getitem" and ops.kind(ops.first(node)) in ("max", "min", "sort", "topk"):
        source = ops.first(ops.first(node))
        return Range(0, count_of(source) - 1) if node.args[1] else range_of(source)
    if kind in _FIXED:
        return _FIXED[kind]
    if not ops.schema(node) or not node.args or not shapes.is_tensor(node.args[0]):
        return ANY
    if node.kwargs.get("alpha", 1) != 1 or "decimals" in node.kwargs:
        return ANY
    source = ops.first(node)
    operands = [range_of(one) for one in node.args if not isinstance(one, (list, tuple))]
    x, *others = operands
    if kind in _PICKING or (kind in ("max", "min") and not others):
        return x
    if kind in _CASTS:
        # A cast to integers cuts a fraction off.
        return x if shapes.value(node).is_floating_point() else _whole(x)
    if kind in _RISING:
        return Range(*map(_RISING[kind], *operands))
    match kind:
        case "argmax" | "argmin" | "nonzero":
            return Range(0, count_of(source) - 1)
        case "count_nonzero":
            return Range(0, count_of(source))
        case "sum" | "cumsum":
            return _product(x, _terms(node))
        case "clamp":
            args = ops.arguments(node)
            if args["min"] is not None:
                x = Range(*map(max, x, range_of(args["min"])))
            return x if args["max"] is None else Range(*map(min, x, range_of(args["max"])))
        case "abs":
            return Range(0, max(-x.least, x.most))
        case "sub":
            return Range(x.least - others[0].most, x.most - others[0].least)
        case "mul":
            return _product(x, others[0])
        case "div" | "floor_divide" if others[0].least > 0:
            quotient = _product(x, Range(1 / others[0].most, 1 / others[0].least))
            return _whole(quotient) if kind != "div" or node.kwargs else quotient
        case "remainder" if others[0].least > 0:
            return Range(0, others[0].most - (not shapes.value(node).is_floating_point()))
        case "where" if len(others) == 2:
            return Range(min(one.least for one in others), max(one.most for one in others))
    return ANY


def _terms(total: Node) -> Range:
    """How many elements are added up."""
    source, dims = ops.first(total), ops.arguments(total).get("dim")
    shape = shapes.value(source).shape
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    sizes = [shape[dim] for dim in dims] if shape else []
    most = math.prod(shapes.upper_bound(s) if shapes.has_a_limit(s) else math.inf for s in sizes)
    is_fixed = ops.kind(total) == "sum" and all(isinstance(size, int) for size in sizes)
    return Range(most if is_fixed else 0, most)


def _product(one: Range, other: Range) -> Range:
    ends = [a * b if a and b else 0 for a in one for b in other]
    return Range(min(ends), max(ends))


def _whole(x: Range) -> Range:
    return Range(_RISING["floor"](x.least), _RISING["ceil"](x.most))
