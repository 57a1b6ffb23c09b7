"""Writes `mv` as `mm`. It would decompose into a product as large as the matrix, and a sum."""

from __future__ import annotations

import torch

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=False)
def multiply_vectors_as_matrices(rewriter: Rewriter) -> None:
    for node in rewriter.calls("mv", "matmul"):
        matrix, vector = ops.nodes_in(node.args)
        if shapes.value(matrix).dim() < 2 or shapes.value(vector).dim() != 1 or ops.written(node):
            continue
        if shapes.value(node).dtype not in (torch.float32, torch.float64):
            continue
        build = rewriter.before(node)
        product = build.trace(
            lambda m, v: m.matmul(v[:, None]).squeeze(m.dim() - 1), matrix, vector
        )
        result = build.laid_out_like(product, node)
        rewriter.replace(node, result, "rewritten", "a matrix product needs no temporary")
