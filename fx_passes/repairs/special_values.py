"""Kernels that treat a NaN, or the ends of a random draw, otherwise than PyTorch does."""

from __future__ import annotations

import torch

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.EDGE, exact=True)
def place_nans(rewriter: Rewriter) -> None:
    """In PyTorch, a NaN has the sign 0, and lies in the last bucket."""
    for node in rewriter.calls("sign", "bucketize"):
        x, build = node.args[0], rewriter.before(node)
        if not shapes.is_tensor(x) or not shapes.value(ops.first(node)).is_floating_point():
            continue
        value = 0 if ops.kind(node) == "sign" else build.size(ops.nodes_in(node.args)[1], 0)
        for_nans = build.full([], value, shapes.value(node).dtype)
        is_nan = build(aten.isnan.default, x)
        mended = build(aten.where.self, is_nan, for_nans, build.again(node, x))
        rewriter.repair(node, mended, "the kernel treats a NaN otherwise")


@rule(Dialect.EDGE, exact=True)
def keep_draws_below_one(rewriter: Rewriter) -> None:
    """The kernel draws a double and rounds it, so one float16 in 4,096 would be 1."""
    for node in rewriter.calls("rand"):
        users, below_one = list(node.users), 1 - torch.finfo(shapes.value(node).dtype).eps / 2
        clamped = rewriter.after(node)(aten.clamp.default, node, None, below_one)
        for user in users:
            rewriter.rewire(user, node, clamped)


@rule(Dialect.EDGE, exact=True)
def scale_what_dropout_keeps(rewriter: Rewriter) -> None:
    """The kernel does not divide by the share that it keeps."""
    for node in rewriter.calls("native_dropout"):
        x, share, is_training = ops.arguments(node).values()
        if is_training is False or share in (0, 1):
            continue
        for result in [user for user in node.users if user.args[1] == 0]:
            build = rewriter.before(result)
            kept = build(result.target, node, 1)
            scaled = build.trace(
                lambda x, kept, p: x * (kept.to(x.dtype) / (1 - p)), x, kept, share
            )
            rewriter.repair(result, scaled, "the kernel does not scale what it keeps")
