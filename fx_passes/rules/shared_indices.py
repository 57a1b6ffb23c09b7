"""Computes once the positions that each layer of a decoder computes anew."""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def share_indices(rewriter: Rewriter) -> None:
    seen: dict[str, Node] = {}
    for node in rewriter.calls("arange", "add", "sub", "mul"):
        if not shapes.is_tensor(node) or ops.written(node):
            continue
        tensor = shapes.value(node)
        if tensor.dtype != torch.int64 or tensor.dim() != 1:
            continue
        earlier = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        is_stable = all(rewriter.stays_valid(n, earlier) for n in node.all_input_nodes)
        if earlier is not node and is_stable and not rewriter.why_not_alias(node, earlier):
            rewriter.forward(node, earlier, "the same positions are already computed")
