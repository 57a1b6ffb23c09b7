"""Arguments that PyTorch takes, and on which the runtime's kernels fail or abort."""

from __future__ import annotations

import torch

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=True)
def widen_indices(rewriter: Rewriter) -> None:
    for node in rewriter.calls("gather", "scatter", "scatter_add"):
        index = ops.arguments(node)["index"]
        if (wide := rewriter.before(node).cast(index, torch.int64)) is not index:
            node.update_arg(2, wide)


@rule(Dialect.ATEN, exact=True)
def unfold_numbers_as_vectors(rewriter: Rewriter) -> None:
    for node in rewriter.calls("unfold"):
        if not shapes.value(ops.first(node)).dim():
            build, (number, _, size, _) = rewriter.before(node), ops.arguments(node).values()
            window = build(aten.slice.Tensor, build.view(number, [1]), 0, 0, size)
            rewriter.replace(node, window, "rewritten", "the kernel needs a dimension")
