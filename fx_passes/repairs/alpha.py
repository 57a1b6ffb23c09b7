"""Writes `add(a, b, alpha=k)` as `a + b * k` where the operands broadcast.

The optimized `add` kernel wrongly applies `alpha` to its first operand if that has one element.
"""

from __future__ import annotations

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ANY, exact=True)
def scale_apart(rewriter: Rewriter) -> None:
    for node in rewriter.calls("add"):
        if not shapes.is_tensor(node) or ops.written(node) or ops.schema(node) is None:
            continue
        args = ops.arguments(node)
        if args.get("alpha", 1) == 1:
            continue
        first, second, alpha = args["self"], args["other"], args["alpha"]
        if not shapes.is_tensor(first) or not shapes.is_tensor(second):
            continue
        small, large = shapes.value(first), shapes.value(second)
        if small.dtype == large.dtype and not shapes.same_sizes(small.shape, large.shape):
            total = rewriter.before(node).trace(lambda a, b, k: a + b * k, first, second, alpha)
            rewriter.replace(node, total, "rewritten", "the runtime misapplies its `alpha`")
