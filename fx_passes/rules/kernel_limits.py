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


@rule(Dialect.EDGE, exact=True)
def crop_by_slicing(rewriter: Rewriter) -> None:
    """Neither XNNPACK nor the kernel of ExecuTorch 1.5.1 pads by a negative amount."""
    for node in rewriter.calls("constant_pad_nd"):
        x, pads, value = ops.arguments(node).values()
        if ops.nodes_in(pads) or min(pads, default=0) >= 0:
            continue
        build = rewriter.before(node)
        if max(pads) > 0:
            x = build(aten.constant_pad_nd.default, x, [max(pad, 0) for pad in pads], value)
        for at, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), start=1):
            if min(before, after) < 0:
                dim = shapes.value(x).dim() - at
                x = build(aten.slice.Tensor, x, dim, max(-before, 0), after if after < 0 else None)
        if not shapes.same_layout(shapes.value(x), shapes.value(node)):
            x = rewriter.clone(x, node)
        rewriter.replace(node, x, "rewritten", "a negative padding is a slice")
