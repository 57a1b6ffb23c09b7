"""Arguments that PyTorch takes, and on which the runtime's kernels fail or go wrong."""

from __future__ import annotations

import torch

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_WIDER_THAN_FLOAT32 = (torch.int32, torch.int64, torch.float64)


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
        rewriter.repair(node, x, "a negative padding is a slice")


@rule(Dialect.EDGE, exact=True)
def cast_for_kernels(rewriter: Rewriter) -> None:
    for node in rewriter.calls("add", *ops.SCALAR_READS):
        if not shapes.is_tensor(node.args[0]):
            continue
        given = wanted = shapes.value(ops.first(node)).dtype
        if ops.kind(node) in ops.SCALAR_READS:
            wanted = torch.float32 if given in (torch.float16, torch.bfloat16) else given
        elif not shapes.is_tensor(node.args[1]):
            # The optimized kernel does not promote a tensor to the kind of the number it adds.
            wanted = shapes.value(node).dtype
        if wanted != given:
            node.update_arg(0, rewriter.before(node).cast(node.args[0], wanted))


@rule(Dialect.EDGE, exact=True)
def accumulate_numbers_as_vectors(rewriter: Rewriter) -> None:
    for node in rewriter.calls("cumsum"):
        if not shapes.value(node).dim():
            build = rewriter.before(node)
            row = build(node.target, build.view(ops.first(node), [1]), 0, **node.kwargs)
            rewriter.repair(node, build.view(row, []), "the kernel needs a dimension")


@rule(Dialect.EDGE, exact=True)
def sum_on_the_general_path(rewriter: Rewriter) -> None:
    """Over one dimension, the optimized kernel adds in float32, and aborts on a 0-d tensor."""
    for node in rewriter.calls("sum"):
        if "dim" not in ops.arguments(node):
            continue
        x, dims, keepdim, dtype = ops.arguments(node).values()
        tensor = shapes.value(x)
        if len(dims or ()) != 1 or tensor.dtype != shapes.value(node).dtype:
            continue
        if not tensor.dim():
            node.update_arg(1, [])
        elif tensor.dtype in _WIDER_THAN_FLOAT32:
            build, dim = rewriter.before(node), dims[0] % tensor.dim()
            x = build(aten.unsqueeze.default, x, dim)
            total = build(node.target, x, [dim, dim + 1], dtype=dtype)
            total = build(aten.unsqueeze.default, total, dim) if keepdim else total
            rewriter.repair(node, total, "over one dimension, the kernel would add in float32")
