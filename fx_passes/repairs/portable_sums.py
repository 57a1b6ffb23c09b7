"""Portable kernels that add up one term after another, in float32.

PyTorch adds in pairs, or in a double, so its error hardly grows with the count. These rules run
after partitioning, so that they touch nothing that a delegate takes.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, origin, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.repairs.narrow_sums import compute_anew, widen

# Up to this many terms, a sum stays within the tolerance of 1e-4 even if all round the same way.
_MOST_TERMS = 2048
# A running sum is mostly a phase or a position, of which the fraction counts.
_MOST_RUNNING_TERMS = 16
_NORMS = ("native_layer_norm", "native_group_norm")
_SUMS = ("sum", "mean", "var", "cumsum", "_softmax")


def _terms(node: Node) -> int:
    """The most that meet in one sum."""
    sizes = list(map(shapes.upper_bound, shapes.value(ops.first(node)).shape))
    if type(dim := ops.arguments(node).get("dim")) is int and sizes:
        return sizes[dim]
    result = shapes.value(node)
    return math.prod(sizes) // max(math.prod(map(shapes.upper_bound, result.shape)), 1)


def is_long_sum(node: Node) -> bool:
    if ops.kind(node) not in _SUMS or not shapes.is_tensor(node.args[0]):
        return False
    # Rounding a softmax to half precision loses more than its sum does, so widening gains nothing.
    halves = () if ops.kind(node) == "_softmax" else (torch.float16, torch.bfloat16)
    if shapes.results(node)[0].dtype not in (torch.float32, *halves):
        return False
    return _terms(node) > (_MOST_RUNNING_TERMS if ops.kind(node) == "cumsum" else _MOST_TERMS)


def is_norm(node: Node) -> bool:
    return ops.kind(node) in _NORMS


@rule(Dialect.EDGE, exact=True)
def widen_long_sums(rewriter: Rewriter) -> None:
    for node in filter(is_long_sum, rewriter.calls()):
        reason = "the kernel would lose accuracy in so long a sum"
        if ops.kind(node) in ("var", "_softmax") or "dtype" in node.kwargs:
            widen(rewriter, node, torch.float64, reason)
        else:
            # The kernel widens each term as it reads it.
            wide = rewriter.before(node)(node.target, *node.args, dtype=torch.float64)
            compute_anew(rewriter, node, wide, reason)


@rule(Dialect.EDGE, exact=True)
def centre_before_norms(rewriter: Rewriter) -> None:
    """The kernels take the variance as `mean(x * x) - mean(x) ** 2`, which a large mean ruins.

    A norm gives the same for `x - c`, with any `c` for each row or group. Its first element will
    do: taking that away leaves exact zeros of equal values, and a mean no larger than the spread.
    """
    for node in filter(is_norm, rewriter.calls()):
        x, build = ops.first(node), rewriter.before(node)
        if shapes.equal(shapes.value(x).numel(), 0):
            continue
        dtype = torch.promote_types(shapes.value(x).dtype, torch.float32)
        x = build.cast(x, dtype)
        rows = _by_rows(build, build.contiguous(x), ops.arguments(node))
        firsts = build(aten.slice.Tensor, rows, shapes.value(rows).dim() - 1, 0, 1)
        rows = build(aten.sub.Tensor, rows, firsts)
        if dtype == torch.float64:
            _spell_out(rewriter, node, rows, firsts)
            continue
        centred = build.view(rows, build.sizes(x))
        others = [build.cast(one, dtype) if shapes.is_tensor(one) else one for one in node.args[1:]]
        reason = "the kernel would lose the variance beside a large mean"
        mend = functools.partial(_with_the_mean_back, build, firsts)
        compute_anew(rewriter, node, build(node.target, centred, *others), reason, mend)


def _spell_out(rewriter: Rewriter, norm: Node, rows: Node, firsts: Node) -> None:
    """The kernels add up even float64 in float32."""
    build, args, x = rewriter.before(norm), ops.arguments(norm), ops.first(norm)
    mean = build(aten.mean.dim, rows, [-1], True)
    origin.take_over_notes(mean, norm)
    rows = build(aten.sub.Tensor, rows, mean)
    variance = build(aten.mean.dim, build(aten.mul.Tensor, rows, rows), [-1], True)
    scale = build(aten.rsqrt.default, build(aten.add.Scalar, variance, args["eps"]))
    normed = build.view(build(aten.mul.Tensor, rows, scale), build.sizes(x))
    for apply, given in ((aten.mul.Tensor, args["weight"]), (aten.add.Tensor, args["bias"])):
        if given and "group" in args:
            given = build.view(given, [args["C"], *[1] * (shapes.value(x).dim() - 2)])
        normed = build(apply, normed, given) if given else normed
    results = normed, build(aten.add.Tensor, mean, firsts), scale
    for old in list(norm.users):
        at: Any = old.args[1]
        ones = [1] * (shapes.value(old).dim() - shapes.value(rows).dim() + 1)
        new = build.view(results[at], [*build.sizes(rows)[:-1], *ones]) if at else normed
        rewriter.repair(old, new, "the kernel would add up float64 in float32")


def _by_rows(build: Builder, x: Node, args: dict[str, Any]) -> Node:
    """With the elements that share a mean along the last dimension."""
    sizes = build.sizes(x)
    if "group" not in args:
        count = len(args["normalized_shape"])
        return build.view(x, [*sizes[:-count], build.product(sizes[-count:])])
    groups, row = args["group"], build.product(sizes[1:])
    if groups != 1:
        row = row // groups if isinstance(row, int) else build(operator.floordiv, row, groups)
    return build.view(x, [sizes[0], groups, row])


def _with_the_mean_back(build: Builder, firsts: Node, result: Node) -> Node:
    if result.args[1] != 1:
        return result
    return build(aten.add.Tensor, result, build.view(firsts, build.sizes(result)))
