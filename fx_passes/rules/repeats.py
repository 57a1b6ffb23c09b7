"""Computes once the positions and the views that each layer of a decoder computes anew."""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


def _is_cheap_to_keep(node: Node) -> bool:
    if not shapes.is_tensor(node) or ops.written(node):
        return False
    tensor = shapes.value(node)
    # A view of dynamic shape is an instruction.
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
