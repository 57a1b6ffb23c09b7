"""Recognises the operators with which PT2E and torchao spell quantization.

A quantized program computes in float. Each integer tensor is made by a *quantize* and read through
a *dequantize*, and a backend fuses those with the operator between them. With dynamic quantization,
a third operator *chooses* the scales from the data at run time.
"""

from __future__ import annotations

from torch import nn
from torch.fx import Node

from unclone.fx_passes.core import ops, programs

_PT2E, _TORCHAO = NAMESPACES = ("quantized_decomposed", "torchao")
QUANTIZE_PER_TENSOR = f"{_PT2E}::quantize_per_tensor"
DEQUANTIZE_PER_TENSOR = f"{_PT2E}::dequantize_per_tensor"
PER_TENSOR = (QUANTIZE_PER_TENSOR, DEQUANTIZE_PER_TENSOR)
QUANTIZE_PER_CHANNEL = f"{_PT2E}::quantize_per_channel"
DEQUANTIZE_PER_CHANNEL = f"{_PT2E}::dequantize_per_channel"
CHOOSE_PER_TENSOR = f"{_PT2E}::choose_qparams"
QUANTIZE_AFFINE = f"{_TORCHAO}::quantize_affine"
DEQUANTIZE_AFFINE = f"{_TORCHAO}::dequantize_affine"
CHOOSE_AFFINE = f"{_TORCHAO}::choose_qparams_affine"


def _own_name(node: Node) -> str:
    """The operator's name within one of the two libraries. Empty for any other node."""
    namespace, _, name = ops.kind(node).partition("::")
    return name if namespace in NAMESPACES else ""


def takes_part(node: Node) -> bool:
    """Whether it is any of these operators, or a quantized kernel such as an embedding's."""
    return bool(_own_name(node))


def is_quantize(node: Node) -> bool:
    return _own_name(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    return _own_name(node).startswith("dequantize_")


def range_of(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def bounds(dequantize: Node) -> tuple[int, int]:
    """The least and the largest integer that one of torchao's dequantizes may be given."""
    args = ops.arguments(dequantize)
    if args["quant_min"] is None or args["quant_max"] is None:
        return range_of(8 * args["input_dtype"].itemsize)
    return args["quant_min"], args["quant_max"]


def fits(dequantize: Node, bits: int) -> bool:
    (low, high), (least, largest) = bounds(dequantize), range_of(bits)
    return least <= low and high <= largest


def is_used_by(module: nn.Module) -> bool:
    """In its graphs, or as the tensor subclasses in which torchao keeps a module's weights."""
    libraries = {type(weight).__module__.partition(".")[0] for weight in module.parameters()}
    return not libraries.union(programs.operator_namespaces(module)).isdisjoint(NAMESPACES)


def needs_fusion(module: nn.Module) -> bool:
    """Whether `module` uses torchao's operators, which run only when fused with their readers."""
    return _TORCHAO in programs.operator_namespaces(module)


def dynamically_quantized_source(node: Node) -> Node | None:
    """The float tensor that `node` gets through a quantization chosen at run time."""
    dequantize = ops.first(node)
    if not is_dequantize(dequantize) or not is_quantize(quantize := ops.first(dequantize)):
        return None
    is_dynamic = any(ops.kind(operand) == "getitem" for operand in quantize.all_input_nodes[1:])
    return ops.first(quantize) if is_dynamic else None
