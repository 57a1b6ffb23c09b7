"""Computes once the positions, views and masks that each layer of a model computes anew."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import ops, shapes, values
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


def _is_cheap_to_keep(node: Node) -> bool:
    if not shapes.is_tensor(node) or ops.written(node):
        return False
    tensor = shapes.value(node)
    # Only a view of dynamic shape costs an instruction, so only that is worth sharing.
    if ops.kind(node) == "view":
        return not shapes.is_static(tensor)
    return tensor.dtype == torch.int64 and tensor.dim() == 1


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def share_repeats(rewriter: Rewriter) -> None:
    seen: dict[str, Node] = {}
    for node in filter(_is_cheap_to_keep, rewriter.calls("arange", "add", "sub", "mul", "view")):
        earlier = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        is_stable = all(rewriter.stays_valid(n, earlier) for n in node.all_input_nodes)
        if earlier is not node and is_stable and not rewriter.aliases.is_returned(node):
            if not rewriter.why_not_alias(node, earlier):
                rewriter.forward(node, earlier, "the same value is already computed")


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def share_masks(rewriter: Rewriter) -> None:
    layers = list(rewriter.calls("scaled_dot_product_attention"))
    masks = {node: ops.arguments(node)["attn_mask"] for node in layers}
    if len(set(filter(None, masks.values()))) < 2:
        return
    firsts: dict[Node, Node] = {}
    seen: dict[str, Node] = {}
    for node in rewriter.graph.nodes:
        firsts[node] = seen.setdefault(_recipe(rewriter, node, firsts), node)
    for layer, mask in masks.items():
        if mask and firsts[mask] is not mask and mask not in layer.args[:3]:
            rewriter.rewire(layer, mask, firsts[mask])
    for mask in filter(None, masks.values()):
        rewriter.erase_unused(mask)


def _recipe(rewriter: Rewriter, node: Node, firsts: dict[Node, Node]) -> str:
    """A key that two nodes share only if they are certain to have the same value."""
    involved = [node, *node.all_input_nodes]
    if not shapes.is_tensor(node) or any(map(rewriter.aliases.is_mutated, involved)):
        return node.name
    if node.op == "placeholder" and node in rewriter.known and not shapes.value(node).dim():
        return f"={values.digest(rewriter.known.compute(node))}"
    if not ops.schema(node) or not values.is_repeatable(node):
        return node.name
    return repr((node.target, map_arg((node.args, node.kwargs), firsts.__getitem__)))
