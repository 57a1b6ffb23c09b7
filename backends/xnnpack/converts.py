"""Puts our convert operator into a graph, and takes it out again where no delegate took it.

Without a change of dtype it is a *fence*. That becomes no XNNPACK node at all, and only hides its
operand from the backend's passes, which mishandle some neighbours.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.backends.xnnpack import own_operators
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

KIND = own_operators.CONVERT


def convert(build: Builder, source: Node, dtype: torch.dtype) -> Node:
    return build(own_operators.convert(), source, dtype)


def fence(build: Builder, source: Node) -> Node:
    return convert(build, source, shapes.value(source).dtype)


def is_fence(node: Node) -> bool:
    return ops.kind(node) == KIND and shapes.value(ops.first(node)).dtype == node.args[1]


@rule(Dialect.EDGE, exact=True)
def undo_portable_converts(rewriter: Rewriter) -> None:
    for node in [node for node in rewriter.graph.nodes if ops.kind(node) == KIND]:
        source, dtype = ops.first(node), shapes.value(node).dtype
        if dtype == torch.int8:
            source = rewriter.before(node)(aten.round.default, source)
        rewriter.swap(node, rewriter.before(node).cast(source, dtype))
