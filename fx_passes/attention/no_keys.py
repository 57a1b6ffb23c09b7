"""Attention over no keys gives zeros, but kernels fail on an empty row or leave it unwritten.

So where a dynamic size allows that case, one more key is appended and masked out.
"""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.attention import masks
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "it may have no keys, so it gets one more; a `min` of 1 on their size saves that copy"


@rule(Dialect.ATEN, exact=True)
def pad_keys_that_may_be_none(rewriter: Rewriter) -> None:
    for node in rewriter.calls("scaled_dot_product_attention"):
        args = ops.arguments(node)
        query, key, value = args["query"], args["key"], args["value"]
        if not _may_lack_keys(rewriter.program, shapes.value(node), shapes.value(key).shape[-2]):
            continue
        build = rewriter.before(node)
        key, value = (build(aten.constant_pad_nd.default, n, [0, 0, 0, 1]) for n in (key, value))
        options = {name: args[name] for name in ("dropout_p", "scale", "enable_gqa")}
        result = build(node.target, query, key, value, _padded_mask(build, node), **options)
        rewriter.replace(node, build.laid_out_like(result, node), "rewritten", _REASON)


def _may_lack_keys(program: ExportedProgram, result: torch.Tensor, slots: shapes.Size) -> bool:
    """Whether the declared ranges allow no keys while the result still has elements."""
    if isinstance(slots, int):
        return False
    shape: list[shapes.Size] = list(result.shape)
    sizes = [size.node.expr for size in shape if isinstance(size, torch.SymInt)]
    expression = slots.node.expr
    least = {}
    for symbol in expression.free_symbols:
        declared = program.range_constraints.get(symbol)
        lower = declared.lower if declared and declared.lower.is_Integer else 0
        least[symbol] = max(lower, int(symbol in sizes))
    return bool(expression.xreplace(least) <= 0)


def _padded_mask(build: Builder, node: Node) -> Node:
    args = ops.arguments(node)
    rows, slots = build.size(args["query"], -2), build.size(args["key"], -2)
    if args["is_causal"]:
        mask = masks.lower_triangle(build, rows, slots)
    elif args["attn_mask"] is None:
        mask = build.full([1, slots], True, torch.bool)
    else:
        mask = build.expand(args["attn_mask"], [*build.sizes(args["attn_mask"])[:-1], slots])
    closed = False if shapes.value(mask).dtype == torch.bool else -torch.inf
    return build(aten.constant_pad_nd.default, mask, [0, 1], closed)
