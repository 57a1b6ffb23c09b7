"""Finds the operators that lead only to one value, and builds them again on other operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import ops, origin
from unclone.fx_passes.core.builder import Builder
from unclone.fx_passes.core.rewriter import Rewriter


def grow(
    rewriter: Rewriter, last: Node, admits: Callable[[Node], bool]
) -> tuple[list[Node], list[Node]]:
    """The admitted operators that lead only to `last`, in order, and the values that they read.

    `admits` sees an operator after all of its readers. None that is found writes in place or reads
    what is written later, so they can all be computed again where `last` is read.
    """
    members: dict[Node, None] = {}
    operands, pending = [], {last}
    while pending:
        pending.remove(node := max(pending))
        is_private = node is last or node.users.keys() <= members.keys()
        is_stable = all(rewriter.stays_valid(n, node) for n in (node, *node.all_input_nodes))
        if is_private and is_stable and not ops.written(node) and admits(node):
            members[node] = None
            pending.update(node.all_input_nodes)
        else:
            operands.append(node)
    return list(reversed(members)), operands


def rebuild(build: Builder, node: Node, new: Mapping[Node, Node], /, **changed: Any) -> Node:
    """`node`'s call once more, on the `new` versions of its operands and with changed arguments."""
    args, kwargs = node.args, node.kwargs
    if changed:
        given = ops.arguments(node) | changed
        count = max(len(args), *(list(given).index(name) + 1 for name in changed))
        args = tuple(given.values())[:count]
        kwargs = {name: given[name] for name in list(given)[count:] if name in kwargs}
    args, kwargs = map_arg((args, kwargs), lambda operand: new.get(operand, operand))
    again = build(node.target, *args, **kwargs)
    origin.inherit(again, node)
    return again
