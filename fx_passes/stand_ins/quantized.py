"""torchao's three operators, where neither a delegate nor an embedding's kernel has taken them.

Only partitioning shows which those are, so this is a rule for the Edge program.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, quantization, shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten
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
        if ops.kind(node) == quantization.CHOOSE_AFFINE:
            rewriter.note(node, "rewritten", _REASON)
            chosen = _chosen(rewriter, node)
            for result in list(node.users):
                new = chosen[result.args[1]]  # type: ignore[index]
                rewriter.swap(result, _like(rewriter, new, result))
        elif ops.kind(node) == quantization.QUANTIZE_AFFINE:
            rewriter.repair(node, _like(rewriter, _quantized(rewriter, node), node), _REASON)
        else:
            weight = _widened_weight(rewriter, node)
            new = _like(rewriter, weight or _dequantized(rewriter, node), node)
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
    shaped = new if shapes.same_sizes(shapes.value(new).shape, value.shape) else None
    shaped = shaped or build(aten.reshape.default, new, sizes)
    result = rewriter.as_tensor(shaped, value.dtype, model)
    is_laid_out = shapes.same_layout(shapes.value(result), value)
    return result if is_laid_out else rewriter.clone(result, model)


class _Groups:
    """The operand with a dimension for the blocks and one within them, wherever it has both."""

    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self.build = build = rewriter.before(node)
        source, sizes = ops.first(node), list[Extent]()
        self.inner: list[int] = []
        for size, block in zip(build.sizes(source), ops.arguments(node)["block_size"], strict=True):
            if block != 1 and not shapes.equal(shapes.scalar(size), shapes.scalar(block)):
                sizes.append(size // block)
            self.inner += [len(sizes)] * (block != 1)
            sizes.append(size if block == 1 else block)
        self._outer = [1 if dim in self.inner else size for dim, size in enumerate(sizes)]
        order = list(range(shapes.value(source).dim()))
        if not shapes.is_contiguous(shapes.value(source)):
            source = rewriter.clone(source, node, order)
        self.values = build.view(source, sizes)

    def spread(self, for_each_block: Node) -> Node:
        return self.build.view(for_each_block, self._outer)


def _bounds(node: Node, dtype: torch.dtype) -> tuple[int, int]:
    low, high = (ops.arguments(node)[name] for name in ("quant_min", "quant_max"))
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if None in (low, high) else (low, high)


def _chosen(rewriter: Rewriter, node: Node) -> Sequence[Node]:
    """The scales and the zero points."""
    args, blocks = ops.arguments(node), _Groups(rewriter, node)
    build, dtype = blocks.build, shapes.value(blocks.values).dtype
    low, high = _bounds(node, args["target_dtype"])
    least, largest = (
        build(op, blocks.values, blocks.inner, True) if blocks.inner else blocks.values
        for op in (aten.amin.default, aten.amax.default)
    )
    least = build(aten.clamp.default, least, None, 0)
    largest = build(aten.clamp.default, largest, 0)
    if args["mapping_type"] == "ASYMMETRIC":
        scales = build(aten.div.Scalar, build(aten.sub.Tensor, largest, least), high - low)
    else:
        ends = (low, high) if args["mapping_type"] != "SYMMETRIC" else ()
        below, above = ends or ((low - high) / 2, (high - low) / 2)
        sides = build(aten.div.Scalar, least, below), build(aten.div.Scalar, largest, above)
        scales = build(aten.maximum.default, *sides)
    eps = torch.finfo(dtype).smallest_normal if args["eps"] is None else args["eps"]
    scales = build(aten.clamp.default, scales, eps)
    if args["mapping_type"] != "ASYMMETRIC":
        return scales, build(aten.full_like.default, scales, int((high + low + 1) / 2))
    steps = build(aten.round.default, build(aten.div.Tensor, least, scales))
    return scales, build(aten.clamp.default, build(aten.rsub.Scalar, steps, low), low, high)


def _quantized(rewriter: Rewriter, node: Node) -> Node:
    args, blocks = ops.arguments(node), _Groups(rewriter, node)
    build = blocks.build
    factors = build(aten.reciprocal.default, blocks.spread(args["scale"]))
    steps = build(aten.round.default, build(aten.mul.Tensor, blocks.values, factors))
    if args["zero_point"]:
        zeros = rewriter.as_tensor(args["zero_point"], shapes.value(steps).dtype, node)
        steps = build(aten.add.Tensor, steps, blocks.spread(zeros))
    return build(aten.clamp.default, steps, *_bounds(node, args["output_dtype"]))


def _dequantized(rewriter: Rewriter, node: Node) -> Node:
    args, blocks = ops.arguments(node), _Groups(rewriter, node)
    build, dtype = blocks.build, shapes.value(node).dtype
    steps = rewriter.as_tensor(blocks.values, dtype, node)
    if args["zero_point"]:
        zeros = rewriter.as_tensor(args["zero_point"], dtype, node)
        steps = build(aten.sub.Tensor, steps, blocks.spread(zeros))
    return build(aten.mul.Tensor, steps, blocks.spread(args["scale"]))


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
    build: Builder = rewriter.before(node)
    count, zeros = integers.numel() // math.prod(block), args["zero_point"]

    def for_each_run(given: Node, dtype: torch.dtype) -> Node:
        return build.view(rewriter.as_tensor(given, dtype, node), [count])

    if zeros and zeros in rewriter.known and not rewriter.known.compute(zeros).any():
        zeros = None
    return build(
        torch.ops.quantized_decomposed.dequantize_per_channel.default,
        build.view(args["input"], [count, math.prod(block)]),
        for_each_run(args["scale"], torch.float32),
        zeros and for_each_run(zeros, torch.int64),
        *(0, *quantization.range_of(8), torch.int8),
    )
