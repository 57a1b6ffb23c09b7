"""torchao's three operators, where neither a delegate nor an embedding's kernel has taken them.

Only partitioning shows which those are, so this is a rule for the Edge program.
"""

from __future__ import annotations

import importlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, quantization, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REASON = "the runtime has no kernel for it, so it is written with other operators"
_WIDENED = f"{_REASON}, which turn this weight into floats in every call"


def is_unfused(node: Node) -> bool:
    if ops.kind(node) == quantization.DEQUANTIZE_AFFINE:
        return any(ops.kind(user) != "embedding" for user in node.users)
    return ops.kind(node) in (quantization.QUANTIZE_AFFINE, quantization.CHOOSE_AFFINE)


@rule(Dialect.EDGE, exact=True)
def spell_out_quantization(rewriter: Rewriter) -> None:
    for node in filter(is_unfused, rewriter.calls()):
        build, args = rewriter.before(node), ops.arguments(node)
        if ops.kind(node) == quantization.CHOOSE_AFFINE:
            rewriter.note(node, "rewritten", _REASON)
            chosen = build.trace(_scales_and_zero_points, **args)
            for result in list(node.users):
                rewriter.swap(result, _like(rewriter, chosen[result.args[1]], result))
        elif ops.kind(node) == quantization.QUANTIZE_AFFINE:
            rewriter.repair(node, _like(rewriter, build.trace(_quantized, **args), node), _REASON)
        else:
            weight = _widened_weight(rewriter, node)
            new = _like(rewriter, weight or build.trace(_dequantized, **args), node)
            rewriter.note(node, "rewritten", _WIDENED if weight else _REASON, new)
            # A table that is also a layer's weight keeps its kernel for the lookup.
            for user in [user for user in node.users if ops.kind(user) != "embedding"]:
                rewriter.rewire(user, node, new)


def _like(rewriter: Rewriter, new: Node, model: Node) -> Node:
    build, value = rewriter.before(model), shapes.value(model)
    sizes = [size if isinstance(size, int) else -1 for size in value.shape]
    if sizes.count(-1) > 1:
        dynamic = iter(size for size in build.sizes(new) if isinstance(size, Node))
        sizes = [next(dynamic) if size == -1 else size for size in sizes]  # type: ignore[misc]
    if not shapes.same_sizes(shapes.value(new).shape, value.shape):
        new = build(aten.reshape.default, new, sizes)
    new = build.cast(new, value.dtype)
    return new if shapes.same_layout(shapes.value(new), value) else rewriter.clone(new, model)


def _in_blocks(x: Tensor, block_size: list[Any]) -> tuple[Tensor, list[int], list[Any]]:
    """`x` with a dimension for the blocks and one within them, wherever it has both.

    Then the dimensions within the blocks, and the shape of a tensor with one value for each block.
    """
    sizes, inner = list[Any](), list[int]()
    for size, block in zip(x.size(), block_size, strict=True):
        if block != 1 and not shapes.equal(shapes.scalar(size), shapes.scalar(block)):
            sizes.append(size // block)
        inner += [len(sizes)] * (block != 1)
        sizes.append(size if block == 1 else block)
    outer = [1 if dim in inner else size for dim, size in enumerate(sizes)]
    return x.contiguous().reshape(sizes), inner, outer


def _bounds(args: dict[str, Any], dtype: torch.dtype) -> tuple[int, int]:
    low, high = args["quant_min"], args["quant_max"]
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if None in (low, high) else (low, high)


def _scales_and_zero_points(mapping_type: str, eps: float | None, **args: Any) -> list[Tensor]:
    x, inner, _ = _in_blocks(args["input"], args["block_size"])
    low, high = _bounds(args, args["target_dtype"])
    least, largest = (x.amin(inner, True), x.amax(inner, True)) if inner else (x, x)
    least, largest = least.clamp(max=0), largest.clamp(min=0)
    if mapping_type == "ASYMMETRIC":
        scales = (largest - least) / (high - low)
    elif mapping_type == "SYMMETRIC":
        scales = torch.maximum(least / ((low - high) / 2), largest / ((high - low) / 2))
    else:
        scales = torch.maximum(least / low, largest / high)
    scales = scales.clamp(min=torch.finfo(x.dtype).smallest_normal if eps is None else eps)
    if mapping_type == "ASYMMETRIC":
        return [scales, (low - (least / scales).round()).clamp(low, high)]
    return [scales, torch.full_like(scales, int((high + low + 1) / 2))]


def _quantized(scale: Tensor, zero_point: Tensor | None, **args: Any) -> Tensor:
    x, _, outer = _in_blocks(args["input"], args["block_size"])
    steps = (x * scale.reshape(outer).reciprocal()).round()
    if zero_point is not None:
        steps = steps + zero_point.to(steps.dtype).reshape(outer)
    return steps.clamp(*_bounds(args, args["output_dtype"]))


def _dequantized(scale: Tensor, zero_point: Tensor | None, **args: Any) -> Tensor:
    integers, _, outer = _in_blocks(args["input"], args["block_size"])
    steps = integers.to(args["output_dtype"])
    if zero_point is not None:
        steps = steps - zero_point.to(steps.dtype).reshape(outer)
    return steps * scale.reshape(outer)


def _widened_weight(rewriter: Rewriter, node: Node) -> Node | None:
    """With each block as a channel of PT2E's operator. ExecuTorch folds any other to floats."""
    args, integers = ops.arguments(node), shapes.value(ops.first(node))
    if any(operand.op != "placeholder" for operand in node.all_input_nodes):
        return None
    block = args["block_size"]
    first = next((dim for dim, size in enumerate(block) if size != 1), 0)
    are_runs = shapes.same_sizes(integers.shape[first + 1 :], block[first + 1 :])
    is_packed = shapes.is_static(integers) and shapes.is_contiguous(integers)
    if not (are_runs and is_packed and integers.dtype == torch.int8):
        return None
    importlib.import_module(compat.QUANTIZED_OPERATORS)
    build, count = rewriter.before(node), integers.numel() // math.prod(block)
    zeros = args["zero_point"]
    if zeros and zeros in rewriter.known and not rewriter.known.compute(zeros).any():
        zeros = None
    return build(
        torch.ops.quantized_decomposed.dequantize_per_channel.default,
        build.view(args["input"], [count, math.prod(block)]),
        build.view(build.cast(args["scale"], torch.float32), [count]),
        zeros and build.view(build.cast(zeros, torch.int64), [count]),
        *(0, *quantization.range_of(8), torch.int8),
    )
