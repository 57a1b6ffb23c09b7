"""Sums in float16 or bfloat16, which PyTorch adds up in float32 and some kernels do not.

In bfloat16, 256 + 1 is 256 again, so such a kernel's sum of 500 ones is 256.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_NARROW = (torch.float16, torch.bfloat16)
_REASON = "the kernel would add up in half precision"
_BEFORE_1_6 = frozenset("cumsum var avg_pool2d convolution addmm".split())


def is_narrow_portable_sum(node: Node) -> bool:
    is_affected = not compat.KERNELS_SUM_HALVES_IN_FLOAT32 and ops.kind(node) in _BEFORE_1_6
    return is_affected and _is_narrow(node)


@rule(Dialect.EDGE, exact=True)
def widen_portable_sums(rewriter: Rewriter) -> None:
    """Run it after partitioning, so that a delegate still gets these in half precision."""
    for node in filter(is_narrow_portable_sum, rewriter.calls()):
        widen(rewriter, node, torch.float32, _REASON)


@rule(Dialect.ATEN, exact=True)
def widen_scattered_sums(rewriter: Rewriter) -> None:
    """In Edge, `index_add` has become `index_put`, which PyTorch itself adds up narrowly."""
    for node in filter(_is_narrow, rewriter.calls("scatter_add", "index_add")):
        # PyTorch adds into a vector narrowly too.
        if ops.kind(node) == "scatter_add" or shapes.value(node).dim() > 1:
            widen(rewriter, node, torch.float32, _REASON)


def _is_narrow(node: Node) -> bool:
    return shapes.results(node)[0].dtype in _NARROW


def widen(rewriter: Rewriter, node: Node, dtype: torch.dtype, reason: str) -> None:
    """Compute `node` in a wider dtype, between casts."""
    build = rewriter.before(node)
    arguments = [_widened(rewriter, node, argument, dtype) for argument in node.args]
    keywords = {key: _widened(rewriter, node, value, dtype) for key, value in node.kwargs.items()}
    wide = build(node.target, *arguments, **keywords)
    # This has the reason why no delegate took it.
    wide.meta[compat.CUSTOM] = dict(node.meta[compat.CUSTOM])
    results = {node: wide}
    if not shapes.is_tensor(node):
        results = {user: build(operator.getitem, wide, user.args[1]) for user in node.users}
    for old, new in results.items():
        rewriter.repair(old, rewriter.as_tensor(new, shapes.value(old).dtype, old), reason)


def _widened(rewriter: Rewriter, node: Node, argument: Any, dtype: torch.dtype) -> Any:
    narrower = (*_NARROW, torch.float32)
    if shapes.is_tensor(argument) and shapes.value(argument).dtype in narrower:
        return rewriter.as_tensor(argument, dtype, node)
    return dtype if argument in narrower else argument
