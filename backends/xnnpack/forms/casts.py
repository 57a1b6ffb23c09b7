"""Casts inside a delegate, and the float16 operators that XNNPACK takes only in float32.

A form that adds up or scales computes in float32, between two casts, as PyTorch's kernels do.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.backends.xnnpack import converts
from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_LONGEST_FLOAT16_SOFTMAX = 2048


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def widen_float16_operators(rewriter: Rewriter) -> None:
    """In float16, XNNPACK's `gelu` and `log` are coarse, the sum of a pool may overflow, and a
    long softmax loses its smallest terms.
    """
    for node in rewriter.calls("gelu", "log", "avg_pool2d", "mean", "_softmax"):
        source = ops.first(node)
        if node.kwargs.get("dtype") or _is_a_short_softmax(node):
            continue
        if shapes.value(node).dtype == torch.float16 and common.can_compute(rewriter, source, node):
            wide = common.widened(rewriter, source, node)
            common.replace_narrowed(rewriter, node, rewriter.before(node).again(node, wide))


def _is_a_short_softmax(node: Node) -> bool:
    if ops.kind(node) != "_softmax":
        return False
    row = (shapes.value(node).shape or [1])[ops.arguments(node)["dim"]]
    return shapes.upper_bound(row) <= _LONGEST_FLOAT16_SOFTMAX


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def casts_to_converts(rewriter: Rewriter) -> None:
    if not common.delegates_casts(rewriter):
        return
    for node in rewriter.calls("_to_copy"):
        source = ops.first(node)
        old, new = shapes.value(source), shapes.value(node)
        if {old.dtype, new.dtype} != set(common.FLOATS) or not shapes.same_layout(old, new):
            continue
        converted = converts.convert(rewriter.before(node), source, new.dtype)
        rewriter.replace(node, converted, "rewritten", common.STAYS_INSIDE)


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def round_rows_by_converting(rewriter: Rewriter) -> None:
    """Rows that are rounded to int8 and then stored, as those of a cache are."""
    if not common.delegates_casts(rewriter):
        return
    for node in rewriter.calls("_to_copy"):
        rounded, result = ops.first(node), shapes.value(node)
        if result.dtype != torch.int8 or result.dim() != 2 or ops.kind(rounded) != "round":
            continue
        rows, are_stored = ops.first(rounded), {*map(ops.kind, node.users)} == {"index_put"}
        if are_stored and _fits_int8(rows) and common.is_fit(rewriter, rows, rounded):
            converted = converts.convert(rewriter.before(node), rows, torch.int8)
            rewriter.replace(node, converted, "rewritten", common.STAYS_INSIDE)


def _fits_int8(rows: Node) -> bool:
    """A cast wraps larger numbers around, and a convert does not."""
    if ops.kind(rows) != "clamp" or shapes.value(rows).dtype != torch.float32:
        return False
    bounds = (ops.arguments(rows)[end] for end in ("min", "max"))
    return all(isinstance(bound, (int, float)) and -128 <= bound <= 127 for bound in bounds)
