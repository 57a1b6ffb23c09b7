"""Fixes the scale of a dynamically quantized constant at export.

PT2E stores such a constant as integers, but leaves the choice of its scale to run time. For a
narrow range the kernel chooses another scale, and the integers would then mean other values.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, quantization
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "it was chosen at export, when the integers that it scales were stored"


@rule(Dialect.ATEN, exact=True, in_bodies=False)
def freeze_scales(rewriter: Rewriter) -> None:
    for node in rewriter.calls(quantization.DEQUANTIZE_PER_TENSOR):
        integers, scale, _, *rest = node.args
        if ops.first(node).op != "placeholder" or not isinstance(scale, Node):
            continue
        choice = ops.first(scale) if ops.kind(scale) == "getitem" else scale
        is_chosen = ops.kind(choice) == quantization.CHOOSE_PER_TENSOR
        if not is_chosen or ops.first(choice) not in rewriter.known:
            continue
        step, zero = rewriter.known.compute(choice)
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
        args = integers, float(step), int(zero), *rest
        frozen = rewriter.before(node)(dequantize, *args, **node.kwargs)
        rewriter.replace(node, frozen, "folded", _REASON)
