"""Sums in float16 or bfloat16, which PyTorch adds up in float32 and some kernels do not.

In bfloat16, 256 + 1 is 256 again, so such a kernel's sum of 500 ones is 256.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_NARROW = (torch.float16, torch.bfloat16)
_REASON = "the kernel would add up in half precision"
_BEFORE_1_6 = frozenset("cumsum var avg_pool2d convolution addmm".split())


def is_narrow_portable_sum(node: Node) -> bool:
    is_affected = not compat.KERNELS_ADD_UP_IN_FLOAT32 and ops.kind(node) in _BEFORE_1_6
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
    build, narrower = rewriter.before(node), (*_NARROW, torch.float32)

    def widened(argument: Any) -> Any:
        if shapes.is_tensor(argument) and shapes.value(argument).dtype in narrower:
            return build.cast(argument, dtype)
        return dtype if argument in narrower else argument

    args, kwargs = map_aggregate((node.args, node.kwargs), widened)
    compute_anew(rewriter, node, build(node.target, *args, **kwargs), reason)


def compute_anew(
    rewriter: Rewriter,
    node: Node,
    call: Node,
    reason: str,
    mend: Callable[[Node], Node] = lambda n: n,
) -> None:
    """Put each result of `call`, once mended, in the place and dtype of the same one of `node`."""
    origin.take_over_notes(call, node)
    build = rewriter.before(node)
    results = {node: call}
    if not shapes.is_tensor(node):
        results = {old: mend(build(operator.getitem, call, old.args[1])) for old in node.users}
    for old, new in results.items():
        rewriter.repair(old, rewriter.before(old).cast(new, shapes.value(old).dtype), reason)
