"""Conditions without which a call must fail: the model's own assertions, and ours.

In a graph, each is one of PyTorch's assertions. ExecuTorch removes those just before it emits, so
`keep` hides them from that. `memory/legalize/checks.py` then writes them as instructions, and the
planner changes no state before one has passed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.reachability import reachable
from unclone.fx_passes.core.size_bounds import TRACED_LEAST

_NOTE = "unclone_precondition"
_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_ON_TENSORS = {
    **{name: getattr(aten, name).Tensor for name in "lt le gt ge eq ne add sub mul".split()},
    "mod": aten.remainder.Tensor,
    "neg": aten.neg.default,
    "floordiv": aten.floor_divide.default,
    "sym_max": aten.maximum.default,
    "sym_min": aten.minimum.default,
    "and_": aten.logical_and.default,
    "or_": aten.logical_or.default,
    "sym_not": aten.logical_not.default,
}


class Precondition(NamedTuple):
    # What a call must meet, as a clause.
    message: str
    # Whether it is checked before all other work. If not, it is checked where the model has it.
    comes_first: bool = False


def require(build: Builder, holds: Node, precondition: Precondition) -> None:
    """Fail the call unless `holds`, a tensor of one element, is true."""
    mark(build(compat.ASSERT_TENSOR, holds, precondition.message), precondition)


def mark(node: Node, precondition: Precondition) -> None:
    origin.add_note(node, _NOTE, list(precondition))


def of(node: Node) -> Precondition | None:
    noted = origin.notes(node).get(_NOTE)
    return Precondition(*noted) if noted else None


def give_messages(root: GraphModule) -> None:
    """Tracing drops an assertion that has none."""
    for node in programs.all_nodes(root):
        if ops.kind(node) == "_assert_async" and len(node.args) == 1:
            node.target, node.args = compat.ASSERT_TENSOR, (*node.args, "without a message")


def check_the_tensor_instead(number: Node, before: Callable[[Node], Builder]) -> None:
    """Remove a number that is read from a tensor only for checks, which may not be traceable."""
    later = list(reachable(number.users, lambda node: node.users))
    if not all(ops.kind(node) in (*_ON_TENSORS, *_CHECKS) for node in later):
        return
    assertions = [node for node in later if ops.kind(node) == "_assert_scalar"]
    with_sizes = [test for test in map(ops.first, assertions) if _sizes_in(test)]
    for assertion in assertions:
        if _needs_a_check(ops.first(assertion), with_sizes):
            build = before(assertion)
            holds = _on_tensors(build, ops.first(assertion), {number, *later})
            require(build, holds, _described(assertion, "its `torch._check` holds"))
    for node in sorted([number, *later], reverse=True):
        number.graph.erase_node(node)


def _on_tensors(build: Builder, number: Any, derived: set[Node]) -> Node:
    """Python's arithmetic has 64 bits, whatever the tensor had."""
    if number in derived and ops.kind(number) not in ops.SCALAR_READS:
        operands = (_on_tensors(build, operand, derived) for operand in number.args)
        return build(_ON_TENSORS[ops.kind(number)], *operands)
    value = shapes.scalar(number)
    is_flag, is_real = (
        isinstance(value, kinds) for kinds in ((bool, torch.SymBool), (float, torch.SymFloat))
    )
    dtype = torch.bool if is_flag else torch.float64 if is_real else torch.int64
    return build.cast(build.view(ops.first(number), []) if number in derived else number, dtype)


def _described(assertion: Node, message: str) -> Precondition:
    source = origin.of(assertion).source
    return Precondition(f"{message} ({source})" if source else message)


def keep(root: GraphModule) -> None:
    """Give each assertion a copy of its flag onto itself, which no pass takes for unused."""
    for module in programs.graph_modules(root):
        asserted = (n.args[0] for n in module.graph.nodes if ops.kind(n) == "_assert_scalar")
        tests = [test for test in asserted if isinstance(test, Node)]
        with_sizes = [test for test in tests if _sizes_in(test)]
        needed = {test for test in tests if _needs_a_check(test, with_sizes)}
        for node in list(module.graph.nodes):
            build, kind = Builder(node), ops.kind(node)
            if kind == "_assert_async":
                flag, message = ops.first(node), f"its assertion {node.args[1]!r} holds"
            elif kind == "_assert_scalar" and node.args[0] in needed:
                flag = build(aten.scalar_tensor.default, ops.first(node), dtype=torch.bool)
                message = "its `torch._check` holds"
            else:
                continue
            mark(build(aten.copy_.default, flag, flag), of(node) or _described(node, message))
        module.recompile()


def _needs_a_check(test: Node, with_sizes: list[Node]) -> bool:
    """Export also asserts the range that it has worked out for each number that depends on data."""
    if any(_follows_from(other, test) for other in with_sizes):
        return False
    numbers = reachable([test], lambda n: [] if shapes.is_tensor(n) else n.all_input_nodes)
    if any(ops.kind(number) in ops.SCALAR_READS for number in numbers):
        return True
    match ops.kind(test), test.args:
        case "le", (Node() as size, int()):
            # The runtime holds a tensor to its planned bytes.
            return ops.kind(size) != "sym_size" or not _is_the_only_dynamic(size)
        case "ge", (Node() as size, int(least)) if ops.kind(size) == "sym_size":
            # torchvision claims that `nms` keeps at least two boxes.
            return least > 0 and not (
                least == 2 and ops.kind(ops.first(size)) == "torchvision::nms"
            )
    return True


def _is_the_only_dynamic(size: Node) -> bool:
    return shapes.view_sizes(shapes.value(ops.first(size)).shape) is not None


def _follows_from(other: Node, bound: Node) -> bool:
    """Whether `bound` is what `other` says of one number if all dynamic sizes are 2.

    From `start + n <= 64`, export concludes `start <= 62`. But with one token, 63 is right.
    """
    if ops.kind(bound) not in ("le", "ge"):
        return False
    number, limit = map(shapes.scalar, bound.args)
    if type(limit) is not int or not isinstance(number, torch.SymInt):
        return False
    beyond = {number.node.expr: limit + (1 if ops.kind(bound) == "le" else -1)}
    at_two = dict.fromkeys(_sizes_in(other), TRACED_LEAST)
    return shapes.scalar(other).node.expr.xreplace(at_two | beyond) == sympy.false


def _sizes_in(test: Node) -> list[sympy.Symbol]:
    """The inputs' dynamic sizes on which it depends."""
    if (symbolic := getattr(shapes.scalar(test), "node", None)) is None:
        return []
    return [s for s in symbolic.expr.free_symbols if not symbolic.shape_env.is_unbacked_symint(s)]
