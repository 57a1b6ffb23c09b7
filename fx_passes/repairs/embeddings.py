"""Spells a quantized embedding so that ExecuTorch finds its kernel, and the kernel is right."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ATEN, exact=True)
def drop_padding_indices(rewriter: Rewriter) -> None:
    """Drop `padding_idx`, which only affects gradients. The quantized kernel does not take it."""
    for node in rewriter.calls("embedding"):
        args = ops.arguments(node)
        if args["padding_idx"] != -1 and quantization.is_dequantize(args["weight"]):
            plain = rewriter.before(node)(node.target, args["weight"], args["indices"])
            reason = "it has a kernel only without a padding index"
            rewriter.replace(node, plain, "rewritten", reason)


@rule(Dialect.ATEN, exact=True)
def fit_tables_to_kernels(rewriter: Rewriter) -> None:
    """Declare a table as 2, 4 or 8 bits, with scales of the result's dtype, as the kernels need."""
    for node in rewriter.calls("embedding"):
        table = ops.first(node)
        if ops.kind(table) != quantization.DEQUANTIZE_AFFINE or not quantization.fits(table, 8):
            continue
        args, dtype = ops.arguments(table), shapes.value(node).dtype
        is_by_rows = args["block_size"][0] == 1
        if rewriter.is_body if is_by_rows else shapes.value(args["scale"]).numel() == 1:
            _look_up_integers(rewriter, node, table)
            continue
        bounds = quantization.range_of(_bits_in_the_file(table))
        are_alike = shapes.value(args["scale"]).dtype == dtype != torch.bfloat16
        if are_alike and bounds == (args["quant_min"], args["quant_max"]):
            continue
        build, working = rewriter.before(node), dtype if are_alike else torch.float32
        integers = args["input"], args["block_size"]
        scaling = build.cast(args["scale"], working), args["zero_point"], args["input_dtype"]
        fitted = build(table.target, *integers, *scaling, *bounds, working)
        rows = build(node.target, fitted, node.args[1])
        reason = "its kernel takes 2, 4 or 8 bits, and scales of the result's dtype, not bfloat16"
        rewriter.replace(node, build.cast(rows, dtype), "rewritten", reason)


def _look_up_integers(rewriter: Rewriter, node: Node, table: Node) -> None:
    args, dtype = ops.arguments(table), shapes.value(node).dtype
    stored = args["input"], args["scale"], args["zero_point"]
    rows = rewriter.before(node).trace(_scaled_rows, *stored, node.args[1], dtype)
    reason = "its kernel needs a scale for each row, and is not found in a loop or a branch"
    rewriter.replace(node, rows, "rewritten", reason)


def _scaled_rows(
    table: Tensor, scales: Tensor, zero_points: Tensor | None, indices: Tensor, dtype: torch.dtype
) -> Tensor:
    def of_rows(stored: Tensor) -> Tensor:
        if stored.shape.numel() == 1:
            return stored.reshape(1)
        return torch.embedding(stored.reshape(table.shape[0], -1), indices).unsqueeze(-1)

    groups = max(1, scales.shape.numel() // table.shape[0])
    rows = torch.embedding(table, indices).to(dtype).unflatten(-1, (groups, -1))
    rows = rows if zero_points is None else rows - of_rows(zero_points)
    return (rows * of_rows(scales)).flatten(-2).to(dtype)


def _bits_in_the_file(table: Node) -> int:
    """The fewest bits that hold the table's integers and make each row fill whole bytes."""
    width = shapes.value(table).shape[-1]
    return next(n for n in (2, 4, 8) if quantization.fits(table, n) and width * n % 8 == 0)
