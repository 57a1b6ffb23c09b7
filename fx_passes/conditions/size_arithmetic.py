"""Writes arithmetic on sizes and other numbers with the few instructions that the runtime has.

It runs after the last decomposition, which would write the same arithmetic anew from the shapes.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, origin, programs
from unclone.fx_passes.core.builder import Builder, Host, aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.reachability import reachable

_THE_RUNTIMES = """add sub mul floordiv truediv mod neg eq lt le gt ge ceil trunc round sym_float
    sym_int sym_max sym_min sym_not sym_ite getitem""".split()
_ON_DOUBLES = "sqrt log2 sin cos tan sinh cosh tanh asin acos atan".split()


def spell_out(root: GraphModule) -> None:
    for module in programs.graph_modules(root):
        for node in filter(_is_beyond_the_runtime, list(module.graph.nodes)):
            if ops.kind(node) in ("and_", "or_"):
                _drop_assertions_on(node)
            new = _spelled(Builder(node, host=Host(edge=True)), node)
            if new not in node.args:
                # What is known of the number must not be lost, since shapes may follow from it.
                new.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(new)
            module.graph.erase_node(node)
        module.recompile()


def _drop_assertions_on(logic: Node) -> None:
    """Torch cannot trace one on a `sym_ite`. `preconditions.keep` has given each its check."""
    for node in list(reachable([logic], lambda one: () if ops.schema(one) else one.users)):
        if ops.kind(node) == "_assert_scalar":
            node.graph.erase_node(node)


def _is_beyond_the_runtime(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), (*torch.types.py_sym_types, int, float))
    is_arithmetic = node.op == "call_function" and is_number and not ops.schema(node)
    return is_arithmetic and ops.kind(node) not in _THE_RUNTIMES


def _spelled(build: Builder, node: Node) -> Any:
    kind, args = ops.kind(node), node.args
    is_flag = isinstance(node.meta["val"], (bool, torch.SymBool))
    is_whole = isinstance(node.meta["val"], (int, torch.SymInt))
    match kind, args:
        case "ne", _:
            return build(torch.sym_not, build(operator.eq, *args))
        case "and_", (one, other) if is_flag:
            return build(torch.sym_ite, one, other, one)
        case "or_", (one, other) if is_flag:
            return build(torch.sym_ite, one, one, other)
        case "floor", (number,):
            return build(operator.neg, build(math.ceil, build(operator.neg, number)))
        case "abs", (number,):
            return build(torch.sym_max, number, build(operator.neg, number))
        case "pos", (number,):
            return number
        case "lshift" | "rshift", (number, int(bits)):
            return build(operator.mul if kind == "lshift" else operator.floordiv, number, 1 << bits)
        case "pow", (base, int(exponent)) if is_whole and exponent > 0:
            return _multiplied_out(build, base, exponent)
        case "pow", _ if not is_whole:
            return _with_tensors(build, aten.pow.Tensor_Tensor, args)
    if (name := kind.removeprefix("_").removeprefix("sym_")) in _ON_DOUBLES:
        return _with_tensors(build, getattr(aten, name).default, args)
    raise UncloneError(
        f"Cannot lower {origin.describe(node)}: the runtime has no such arithmetic on a size or a "
        "Python number. Compute it with tensors, starting from torch.full((), number)."
    )


def _multiplied_out(build: Builder, base: Any, exponent: int) -> Any:
    if exponent == 1:
        return base
    half = _multiplied_out(build, base, exponent // 2)
    square = build(operator.mul, half, half)
    return build(operator.mul, square, base) if exponent % 2 else square


def _with_tensors(build: Builder, op: Any, numbers: Any) -> Node:
    operands = (build(aten.scalar_tensor.default, one, dtype=torch.float64) for one in numbers)
    return build.raw(compat.READ_SCALAR, [build(op, *operands)], {}, None)
