"""Linears with float32 inputs and 8-bit rows. No stock config asks for XNNPACK's kernel.

Any other weight that XNNPACK cannot pack is widened in every call, by `stand_ins/quantized.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.xnnpack.partition.config import gemm_configs
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.xnnpack.guards.bad_neighbours import FUSED_ACTIVATIONS
from unclone.backends.xnnpack.guards.quantized_weights import is_eight_bit, why_unpackable
from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


class WeightOnlyLinearConfig(gemm_configs.LinearConfig):
    """Stock takes such a layer for a static one, and then misses the quantization at its ends."""

    def _at_the_ends(self, node: Node, precision: ConfigPrecisionType) -> ConfigPrecisionType:
        is_unrestricted = {*self.enabled_precision_types} == {*self.supported_precision_types()}
        return ConfigPrecisionType.FP32 if is_unrestricted and _is_weight_only(node) else precision

    def _get_act_deps(self, node: Node, ep: ExportedProgram, precision: Any) -> Any:
        return super()._get_act_deps(node, ep, self._at_the_ends(node, precision))

    def _get_output_deps(self, node: Node, ep: ExportedProgram, precision: Any) -> Any:
        return super()._get_output_deps(node, ep, self._at_the_ends(node, precision))


def _is_weight_only(linear: Node) -> bool:
    x, weight, bias = ops.arguments(linear).values()
    # With a bias, the backend asserts that the input is quantized too.
    if bias or shapes.value(linear).dtype != torch.float32:
        return False
    # The backend would give the operator integers at that end.
    activations = [user for user in linear.users if ops.kind(user) in FUSED_ACTIVATIONS]
    readers = [user for node in (linear, *activations) for user in node.users]
    if quantization.is_dequantize(x) or any(map(quantization.is_quantize, readers)):
        return False
    if ops.kind(weight) != quantization.DEQUANTIZE_AFFINE or not is_eight_bit(weight):
        return False
    return list(ops.arguments(weight)["block_size"]) == [1, shapes.value(weight).shape[-1]]


@rule(Dialect.ATEN, exact=False, in_bodies=False)
def multiply_widened_weights_from_the_left(rewriter: Rewriter) -> None:
    """That transposes the input and not the weight. It also keeps the other layers whole, since
    ExecuTorch decomposes every `linear` as soon as XNNPACK turns one down.
    """
    for linear in rewriter.calls("linear"):
        x, weight, bias = ops.arguments(linear).values()
        if ops.kind(weight) != quantization.DEQUANTIZE_AFFINE or shapes.value(weight).dim() != 2:
            continue
        is_packed = quantization.is_dequantize(x) or _is_weight_only(linear)
        if is_packed and not why_unpackable(weight):
            continue
        build = rewriter.before(linear)
        (*leading, inputs), outputs = build.sizes(x), build.size(weight, 0)
        columns = build.permute(build(aten.reshape.default, x, [-1, inputs]), [1, 0])
        product = build(aten.mm.default, weight, columns)
        rows = build.in_order(build.permute(product, [1, 0]), [0, 1])
        result = build.view(rows, [*leading, outputs])
        result = build(aten.add.Tensor, result, bias) if bias else result
        rewriter.replace(linear, result, "rewritten", "XNNPACK cannot pack its weight")
