"""Gives cheap operators the equal forms that XNNPACK takes, so that they split no delegate."""

from __future__ import annotations

from collections.abc import Callable

import numpy
import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.common import STAYS_INSIDE
from unclone.backends.xnnpack.partitioning import linears
from unclone.fx_passes.core import alias, ops, quantization, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.repairs.traceable import split_into_slices

# Each takes the operand, and the operator's number as a tensor.
_WITH_TENSOR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "rsub": lambda x, number: number - x,
    "reciprocal": lambda x, one: one / x,
}


def _can_compute(rewriter: Rewriter, node: Node) -> bool:
    return common.can_compute(rewriter, node, ops.first(node))


def _number(node: Node) -> float | None:
    """The number that `node` computes with, if XNNPACK takes it only as a tensor."""
    args, kind = ops.arguments(node), ops.kind(node)
    number = 1.0 if kind == "reciprocal" else args.get("other", args.get("exponent"))
    if not isinstance(number, (int, float)) or args.get("alpha", 1) != 1 or "rounding_mode" in args:
        return None
    is_own_square = number == 2 and isinstance(number, int)
    return None if kind == "pow" and (number not in (2, 3) or is_own_square) else number


def _arithmetic(kind: str, x: Tensor, number: float) -> Tensor:
    if kind == "pow":
        return x * x if number == 2 else x * x * x
    return _WITH_TENSOR[kind](x, x.new_full([], number))


@rule(Dialect.EDGE, exact=True)
def scalars_to_tensors(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*_WITH_TENSOR, "pow"):
        if not ops.is_edge(node) or not shapes.is_tensor(node.args[0]):
            continue
        if (number := _number(node)) is None or not _can_compute(rewriter, node):
            continue
        operand = ops.first(node)
        # PyTorch does not round a number to float16.
        if not _fits_float16(number):
            operand = common.widened(rewriter, operand, node)
        new = rewriter.before(node).trace(_arithmetic, ops.kind(node), operand, number)
        common.replace_narrowed(rewriter, node, new)


def _fits_float16(number: float) -> bool:
    """Whether it is a normal float16. XNNPACK takes a subnormal one for zero."""
    limits = numpy.finfo(numpy.float16)
    return bool(limits.tiny <= abs(number) <= limits.max and float(numpy.float16(number)) == number)


@rule(Dialect.EDGE, exact=True)
def parts_to_slices(rewriter: Rewriter) -> None:
    for node in rewriter.calls("select", "split_with_sizes"):
        source, args = ops.first(node), ops.arguments(node)
        tensor = shapes.value(source)
        usable = shapes.is_static(tensor) and shapes.is_contiguous(tensor) and tensor.numel()
        if not usable or tensor.dtype not in common.FLOATS:
            continue
        if ops.nodes_in(node.args[1:]) or not rewriter.stays_valid(source, node):
            continue
        dim = args["dim"] % tensor.dim()
        if ops.kind(node) == "select":
            build, start = rewriter.before(node), args["index"] % tensor.shape[dim]
            part = build(aten.slice.Tensor, source, dim, start, start + 1)
            part = build.view(part, shapes.value(node).shape)
            rewriter.replace(node, part, "rewritten", STAYS_INSIDE)
        else:
            split_into_slices(rewriter, node, STAYS_INSIDE)


def _is_square(node: Node) -> bool:
    kind = ops.kind(node)
    return kind == "square" or (kind, *node.args[1:2]) in (("pow", 2), ("mul", *node.args[:1]))


@rule(Dialect.ATEN, exact=False, in_bodies=False)
def mean_squares_to_linears(rewriter: Rewriter) -> None:
    """Average an RMS norm's rows with one product. As a pooling, that takes five operators."""
    for node in rewriter.calls("mean"):
        square, args = ops.first(node), ops.arguments(node)
        tensor = shapes.value(square)
        if not _is_square(square) or {tensor.dtype, shapes.value(node).dtype} != {torch.float32}:
            continue
        if tensor.dim() < 2 or args.get("dim") not in ([-1], [tensor.dim() - 1]):
            continue
        width = tensor.shape[-1]
        is_plain_row = isinstance(width, int) and 0 < width <= common.WIDEST_SUM
        if is_plain_row and args["keepdim"] and shapes.is_contiguous(tensor):
            # Each norm gets a constant of its own, so that equal layers make equal partitions.
            averaging = torch.full([1, width], 1 / width)
            mean = rewriter.add_constant(f"c_mean_of_{width}", averaging, node)
            result, epsilon = _with_its_epsilon(rewriter, node)
            product = rewriter.before(result)(aten.linear.default, square, mean, *epsilon)
            rewriter.replace(result, product, "rewritten", STAYS_INSIDE)


def _with_its_epsilon(rewriter: Rewriter, mean: Node) -> tuple[Node, list[Node]]:
    """A number that is added to the mean becomes the product's bias."""
    reader, *others = mean.users
    is_sum = ops.kind(reader) == "add" and not others and not rewriter.leaves_alone(reader)
    if not is_sum or (number := _number(reader)) is None:
        return mean, []
    return reader, [rewriter.constant(torch.full([1], number, dtype=torch.float32), mean)]


@rule(Dialect.EDGE, exact=False)
def row_means_to_pooling(rewriter: Rewriter) -> None:
    """XNNPACK averages only whole images, so each row becomes one. RMS norms need this."""
    for node in rewriter.calls("mean"):
        source, args = ops.first(node), ops.arguments(node)
        tensor, sizes = shapes.value(source), shapes.view_sizes(shapes.value(node).shape)
        if not _can_compute(rewriter, node) or not shapes.is_contiguous(tensor) or sizes is None:
            continue
        if args.get("dim") not in ([-1], [tensor.dim() - 1]) or tensor.dim() == 0:
            continue
        if not isinstance(tensor.shape[-1], int) or shapes.equal(tensor.numel(), 0):
            continue
        wide = common.widened(rewriter, source, node)
        common.replace_narrowed(rewriter, node, rewriter.before(node).trace(_pooled, wide, sizes))


def _pooled(rows: Tensor, sizes: list[int]) -> Tensor:
    return rows.reshape(-1, 1, 1, rows.shape[-1]).mean([2, 3], keepdim=True).reshape(sizes)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def products_to_batches(rewriter: Rewriter) -> None:
    """XNNPACK multiplies two run-time matrices only as a batch, and repacks the right one."""
    for node in rewriter.calls("mm"):
        operands = ops.nodes_in(node.args)
        left, right = tensors = [shapes.value(operand) for operand in operands]
        # Weights and quantized operands belong to patterns that XNNPACK takes as they are.
        if linears.is_part_of_linear(node) or any(_is_weight_like(rewriter, n) for n in operands):
            continue
        if not _can_compute(rewriter, node) or not all(map(shapes.is_static, tensors)):
            continue
        if all(map(shapes.is_contiguous, tensors)) and 0 < right.numel() <= left.numel():
            build = rewriter.before(node)
            batches = (build.with_rank(common.widened(rewriter, n, node), 3) for n in operands)
            product = build(aten.bmm.default, *batches)
            common.replace_narrowed(rewriter, node, build.view(product, shapes.value(node).shape))


def _is_weight_like(rewriter: Rewriter, node: Node) -> bool:
    source = alias.before(node, ["view", "permute"])
    return source in rewriter.known or quantization.is_dequantize(source)
