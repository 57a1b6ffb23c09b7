"""Conditions without which a call must fail: the model's own assertions, and ours.

In a graph, each is one of PyTorch's assertions. ExecuTorch removes those just before it emits, so
`keep` hides them from that. `memory/legalize/checks.py` then writes them as instructions, and the
planner changes no state before one has passed.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.reachability import reachable

_NOTE = "unclone_precondition"


class Precondition(NamedTuple):
    # What a call must meet, as a clause.
    message: str
    # Whether it is checked before all other work. If not, it is checked where the model has it.
    comes_first: bool = False


def require(build: Builder, holds: Node, precondition: Precondition) -> None:
    """Fail the call unless `holds`, a tensor of one element, is true."""
    mark(build(compat.ASSERT_TENSOR, holds, precondition.message), precondition)


def mark(node: Node, precondition: Precondition) -> None:
    node.meta[compat.CUSTOM] = {**node.meta.get(compat.CUSTOM, {}), _NOTE: list(precondition)}


def of(node: Node) -> Precondition | None:
    noted = node.meta.get(compat.CUSTOM, {}).get(_NOTE)
    return Precondition(*noted) if noted else None


def in_module(module: GraphModule) -> list[str]:
    return list(dict.fromkeys(p.message for p in map(of, programs.all_nodes(module)) if p))


def give_messages(root: GraphModule) -> None:
    """Tracing drops an assertion that has none."""
    for node in programs.all_nodes(root):
        if ops.kind(node) == "_assert_async" and len(node.args) == 1:
            node.target, node.args = compat.ASSERT_TENSOR, (*node.args, "its assertion holds")


def keep(root: GraphModule, has_box_operators: bool) -> None:
    """Turn each assertion into a copy of its flag onto itself, which no pass takes for unused."""
    for module in programs.graph_modules(root):
        for node in list(module.graph.nodes):
            build, kind = Builder(node), ops.kind(node)
            if kind == "_assert_async":
                flag, message = ops.first(node), str(node.args[1])
            elif kind == "_assert_scalar" and _needs_a_check(node.args[0], has_box_operators):
                test = _with_the_runtimes_logic(ops.first(node))
                flag = build(aten.scalar_tensor.default, test, dtype=torch.bool)
                message = "its `torch._check` holds"
            else:
                continue
            source = origin.of(node).source
            own = Precondition(f"{message} ({source})" if source else message)
            mark(build(aten.copy_.default, flag, flag), of(node) or own)
            module.graph.erase_node(node)
        module.recompile()


def _needs_a_check(test: Any, has_box_operators: bool) -> bool:
    """Export also asserts the range of each size that depends on data, such as `nonzero`'s."""
    if not isinstance(test, Node):
        return False
    numbers = reachable([test], lambda n: [] if shapes.is_tensor(n) else n.all_input_nodes)
    if any(ops.kind(number) in ops.SCALAR_READS for number in numbers):
        return True
    match ops.kind(test), test.args:
        case "le", (Node() as size, int()):
            # The runtime holds a tensor to its planned bytes.
            return ops.kind(size) != "sym_size"
        case "ge", (Node() as size, int(least)) if ops.kind(size) == "sym_size":
            # torchvision claims that `nms` keeps at least two boxes.
            return least > 0 and not (least == 2 and has_box_operators)
    return True


def _with_the_runtimes_logic(test: Node) -> Node:
    """The runtime has no `!=`, `and` or `or` for numbers."""
    build, kind = Builder(test), ops.kind(test)
    if kind == "ne":
        return build(torch.sym_not, build(operator.eq, *test.args))
    if kind not in ("and_", "or_", "sym_not"):
        return test
    one, *others = map(_with_the_runtimes_logic, ops.nodes_in(test.args))
    if kind == "sym_not":
        return build(torch.sym_not, one)
    return build(torch.sym_ite, one, *([*others, one] if kind == "and_" else [one, *others]))
