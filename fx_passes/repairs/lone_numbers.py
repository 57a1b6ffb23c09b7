"""Arithmetic with a number, which `to_edge` makes a 0-d tensor. That can change the result."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_ARITHMETIC = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder
    fmod""".split()
_SCALINGS = "mul multiply div divide true_divide floor_divide".split()
_NOT_OUTRANKED = (torch.float32, torch.float64, torch.int64)


def _computes_from_a_tensor(node: Node) -> bool:
    return (
        bool(node.args)
        and all(map(shapes.is_tensor, (node, node.args[0])))
        and not ops.written(node)
    )


def _is_at_risk(node: Node) -> bool:
    if not _computes_from_a_tensor(node):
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
    """The number would widen a 0-d operand, such as a float16 one. A 1-D operand's dtype wins."""
    for node in filter(_is_at_risk, rewriter.calls()):
        build = rewriter.before(node)
        row = build.again(node, build.view(ops.first(node), [1]))
        rewriter.replace(node, build.view(row, []), "rewritten", "`to_edge` would widen its dtype")


@rule(Dialect.ATEN, exact=True)
def keep_numbers_double(rewriter: Rewriter) -> None:
    """Beside a float64 tensor too, `to_edge` would round the number to float32."""
    for node in rewriter.calls(*_ARITHMETIC):
        if not shapes.is_tensor(node) or shapes.value(node).dtype != torch.float64:
            continue
        takes_tensors = ops.schema(node).overload_name in ("Tensor", "Tensor_mode")  # type: ignore[union-attr]
        if ops.kind(node) == "rsub" and not takes_tensors:
            # It decomposes into a subtraction from that number.
            node.target, node.kwargs = aten.rsub.Tensor, {"alpha": ops.arguments(node)["alpha"]}
            node.args, takes_tensors = node.args[:2], True
        if takes_tensors and not shapes.is_tensor(number := node.args[1]):
            node.update_arg(1, rewriter.before(node).cast(number, torch.float64))


@rule(Dialect.ATEN, exact=True)
def widen_extreme_scalings(rewriter: Rewriter) -> None:
    """PyTorch scales float16 in float32. In Edge, `x / 1e5` would divide by infinity."""
    for node in filter(_computes_from_a_tensor, rewriter.calls(*_SCALINGS)):
        in_float16 = {shapes.value(n).dtype for n in (node, ops.first(node))} == {torch.float16}
        if in_float16 and _may_not_fit_float16(rewriter, ops.arguments(node)["other"]):
            build, reason = rewriter.before(node), "`to_edge` would round its number to float16"
            scaled = build.again(node, build.cast(ops.first(node), torch.float32))
            rewriter.replace(node, build.cast(scaled, torch.float16), "rewritten", reason)


def _may_not_fit_float16(rewriter: Rewriter, factor: Node | float) -> bool:
    if shapes.is_tensor(factor):
        assert isinstance(factor, Node)
        if shapes.value(factor).dim() or shapes.value(factor).dtype == torch.float16:
            return False
    if (known := rewriter.known.peek(factor)) is None:
        return shapes.is_tensor(factor)
    size, limits = abs(float(known)), torch.finfo(torch.float16)
    return 0 < size < limits.tiny or limits.max < size < math.inf
