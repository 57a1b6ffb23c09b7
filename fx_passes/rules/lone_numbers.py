"""Keeps the dtype of arithmetic between a number and a 0-d tensor, such as a float16 one.

`to_edge` makes the number a 0-d float32 or int64 tensor, which would widen the result. A 1-D
tensor's dtype wins over a 0-d one's, so the operand is viewed as 1-D.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_ARITHMETIC = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder
    fmod""".split()
_NOT_OUTRANKED = (torch.float32, torch.float64, torch.int64)


def _is_at_risk(node: Node) -> bool:
    if (
        not node.args
        or not shapes.is_tensor(node.args[0])
        or not shapes.is_tensor(node)
        or ops.written(node)
    ):
        return False
    result = shapes.value(node)
    if result.dim() or result.dtype in _NOT_OUTRANKED:
        return False
    if ops.kind(node) in _ARITHMETIC:
        return not shapes.is_tensor(ops.arguments(node)["other"])
    # Another elementwise operator may decompose into arithmetic with its number.
    tags = compat.tags_of(node.target)
    decomposes = torch.Tag.pointwise in tags and torch.Tag.core not in tags
    has_number = any(type(argument) in (int, float) for argument in node.args)
    return decomposes and has_number and shapes.value(ops.first(node)).dtype == result.dtype


@rule(Dialect.ATEN, exact=True)
def keep_narrow_dtypes(rewriter: Rewriter) -> None:
    for node in filter(_is_at_risk, rewriter.calls()):
        build = rewriter.before(node)
        row = build(node.target, build.view(ops.first(node), [1]), *node.args[1:], **node.kwargs)
        rewriter.replace(node, build.view(row, []), "rewritten", "`to_edge` would widen its dtype")
