"""`fold` as a sum of a few shifted transposes. Decomposed, it scatters element by element."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_MOST_TERMS = 16


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def folds_to_sums(rewriter: Rewriter) -> None:
    for node in rewriter.calls("col2im"):
        args, result = ops.arguments(node), shapes.value(node)
        if not (common.can_compute(rewriter, node) and shapes.is_static(result) and result.numel()):
            continue
        kernel, stride, padding = (args[name] for name in ("kernel_size", "stride", "padding"))
        if set(args["dilation"]) != {1} or {len(kernel), len(stride), len(padding)} != {2}:
            continue
        if any(taps > _MOST_TERMS * step for taps, step in zip(kernel, stride, strict=True)):
            continue
        build = rewriter.before(node)
        new = build.trace(_fold, ops.first(node), result.shape, kernel, stride, padding)
        rewriter.replace(node, build.laid_out_like(new, node), "rewritten", common.STAYS_INSIDE)


def _fold(
    columns: Tensor, shape: list[int], kernel: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    planes, sizes = math.prod(shape[:-2]), shape[-2:]
    windows = [(sizes[d] + 2 * padding[d] - kernel[d]) // stride[d] + 1 for d in (0, 1)]
    x = columns.to(torch.float32).reshape(planes, *kernel, *windows).permute(0, 1, 3, 2, 4)
    x = x.reshape(planes * kernel[0] * windows[0], kernel[1], windows[1], 1)
    x = _overlap_add(x, stride[1], padding[1], sizes[1])
    x = x.reshape(planes, kernel[0], windows[0], sizes[1])
    return _overlap_add(x, stride[0], padding[0], sizes[0]).reshape(shape).to(columns.dtype)


def _overlap_add(x: Tensor, stride: int, padding: int, size: int) -> Tensor:
    """From [outer, taps, windows, inner] to [outer, size, inner], `stride` taps at a time."""
    outer, taps, windows, inner = x.shape
    terms = []
    for first in range(0, taps, stride):
        some = _range(x, first, first + stride).permute(0, 2, 1, 3)
        row = some.reshape(outer, windows * stride, inner)
        if padding - first < windows * stride and padding - first + size > 0:
            terms.append(_range(row, padding - first, padding - first + size))
    return functools.reduce(torch.add, terms) if terms else x.new_full([outer, size, inner], 0.0)


def _range(x: Tensor, start: int, stop: int) -> Tensor:
    """Along dimension 1, with zeros outside it."""
    _, size, *inner = x.shape
    if start > 0 or stop < size:
        x = x[:, max(start, 0) : min(stop, size)]
    pads = [max(-start, 0), max(stop - size, 0)]
    return torch.constant_pad_nd(x, [0, 0] * len(inner) + pads) if any(pads) else x
