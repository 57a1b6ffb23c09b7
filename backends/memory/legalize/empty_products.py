"""Makes a matrix product over an empty dimension zero. Its kernels would write nothing at all."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import ops, shapes


def zero_empty_products(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target in (aten.mm.out, aten.addmm.out, aten.bmm.out):
            left = ops.nodes_in(node.args)[-2]
            depth = shapes.value(left).shape[-1]
            if shapes.equal(depth, 0) and shapes.is_static(shapes.value(node)):
                _skip(node)
            elif node.target is not aten.addmm.out and not (isinstance(depth, int) and depth):
                _select_zeros(node, left)


def _skip(node: Node) -> None:
    args, shape = ops.arguments(node), list(shapes.value(node).shape)
    if args.get("beta", 0) == 0:
        node.target, node.args = aten.full.out, (shape, 0)
    else:
        add, bias = Inserter(node), args["self"]
        scaled = add.call_like(aten.mul.Scalar_out, [bias, args["beta"]], shapes.value(bias))
        node.target, node.args = aten.expand_copy.out, (scaled, shape)
    node.kwargs = {"out": args["out"]}


def _select_zeros(node: Node, left: Node) -> None:
    add, users, fake = Inserter(node.next, node), list(node.users), shapes.value(node)
    any_terms = add.call(aten.full.out, [[], add.size(left, -1)], [], torch.bool)
    zero = add.call(aten.full.out, [[], 0], [], fake.dtype)
    mended = add.call_like(aten.where.self_out, [any_terms, node, zero], fake)
    for user in users:
        user.replace_input_with(node, mended)
