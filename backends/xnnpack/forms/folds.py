"""`fold` as a sum of a few shifted transposes. Decomposed, it scatters element by element."""

from __future__ import annotations

import functools
import math

import torch
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_MOST_TERMS = 16


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def folds_to_sums(rewriter: Rewriter) -> None:
    for node in rewriter.calls("col2im"):
        args, result = ops.arguments(node), shapes.value(node)
        if (
            not common.can_compute(rewriter, node)
            or not shapes.is_static(result)
            or not result.numel()
        ):
            continue
        kernel, stride, padding = (args[name] for name in ("kernel_size", "stride", "padding"))
        if set(args["dilation"]) != {1} or {len(kernel), len(stride), len(padding)} != {2}:
            continue
        if any(taps > _MOST_TERMS * step for taps, step in zip(kernel, stride, strict=True)):
            continue
        sizes = result.shape[-2:]
        windows = [(sizes[d] + 2 * padding[d] - kernel[d]) // stride[d] + 1 for d in (0, 1)]
        build, planes = rewriter.before(node), math.prod(result.shape[:-2])
        x = build.view(build.cast(ops.first(node), torch.float32), [planes, *kernel, *windows])
        x = build.permute(x, [0, 1, 3, 2, 4])
        x = build.view(x, [planes * kernel[0] * windows[0], kernel[1], windows[1], 1])
        x = _overlap_add(build, x, stride[1], padding[1], sizes[1])
        x = build.view(x, [planes, kernel[0], windows[0], sizes[1]])
        x = _overlap_add(build, x, stride[0], padding[0], sizes[0])
        new = build.laid_out_like(build.cast(build.view(x, result.shape), result.dtype), node)
        rewriter.replace(node, new, "rewritten", common.STAYS_INSIDE)


def _overlap_add(build: Builder, x: Node, stride: int, padding: int, size: int) -> Node:
    """From [outer, taps, windows, inner] to [outer, size, inner], `stride` taps at a time."""
    outer, taps, windows, inner = shapes.value(x).shape
    terms = []
    for first in range(0, taps, stride):
        some = build.permute(_range(build, x, first, first + stride), [0, 2, 1, 3])
        row = build.view(some, [outer, windows * stride, inner])
        if padding - first < windows * stride and padding - first + size > 0:
            terms.append(_range(build, row, padding - first, padding - first + size))
    zeros = None if terms else build.full([outer, size, inner], 0.0, torch.float32)
    return zeros or functools.reduce(functools.partial(build, aten.add.Tensor), terms)


def _range(build: Builder, x: Node, start: int, stop: int) -> Node:
    """Along dimension 1, with zeros outside it."""
    _, size, *inner = shapes.value(x).shape
    if start > 0 or stop < size:
        x = build(aten.slice.Tensor, x, 1, max(start, 0), min(stop, size))
    pads = [max(-start, 0), max(stop - size, 0)]
    return build(aten.constant_pad_nd.default, x, [0, 0] * len(inner) + pads) if any(pads) else x
