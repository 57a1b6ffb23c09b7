"""Removes clones that change nothing.

A clone stays if it changes the layout, or if the alias analysis finds that sharing its source's
storage could be seen. Removing one from between a dequantize and a quantize that undo each other
removes those too.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_INVERSES = {
    quantization.DEQUANTIZE_PER_TENSOR: quantization.QUANTIZE_PER_TENSOR,
    quantization.DEQUANTIZE_PER_CHANNEL: quantization.QUANTIZE_PER_CHANNEL,
}
_PARAMETERS = ["scale", "scales", "zero_point", "zero_points", "axis", "dtype"]


@rule(Dialect.ANY, exact=True)
def remove_clones(rewriter: Rewriter) -> None:
    for node in rewriter.calls("clone"):
        remove_copy(rewriter, node, ops.first(node), "a clone that changes nothing")


def remove_copy(rewriter: Rewriter, node: Node, source: Node, reason: str) -> bool:
    users = list(node.users)
    if not rewriter.forward(node, source, reason):
        return False
    for user in users:
        if _cancels(source, user):
            rewriter.forward(user, ops.first(source), "it undoes the dequantize before it")
    return True


def keep_as_clone(rewriter: Rewriter, node: Node, source: Node, reason: str) -> None:
    """A needed copy is cheapest as a clone, and `to_edge` drops a same-dtype cast unasked."""
    refusal = rewriter.why_not_alias(node, source)
    same_layout = shapes.same_layout(shapes.value(node), shapes.value(source))
    if refusal and same_layout and not ops.aliased(node):
        clone = rewriter.clone(source, node)
        if rewriter.replace(node, clone, "rewritten", reason):
            rewriter.keep(clone, refusal)


def _cancels(dequantize: Node, quantize: Node) -> bool:
    if _INVERSES.get(ops.kind(dequantize)) != ops.kind(quantize):
        return False
    first, second = ops.arguments(dequantize), ops.arguments(quantize)
    if second["input"] is not dequantize or shapes.value(dequantize).dtype != torch.float32:
        return False
    if any(first.get(name) != second.get(name) for name in _PARAMETERS):
        return False
    # The quantize clamps, so it must admit every integer that can arrive.
    integers = torch.iinfo(first["dtype"])
    if integers.bits > 16:
        return False
    lowest, highest = integers.min, integers.max
    if ops.kind(ops.first(dequantize)) in _INVERSES.values():
        producer = ops.arguments(ops.first(dequantize))
        lowest, highest = producer["quant_min"], producer["quant_max"]
    return bool(second["quant_min"] <= lowest and highest <= second["quant_max"])
