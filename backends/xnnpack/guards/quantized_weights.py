"""Which quantized weights XNNPACK can pack, and equal forms for some that it cannot.

Its backend never reads a weight's zero points, and writes the scales of rows as they are stored,
though XNNPACK reads them as float32. It has groups only for 4 bits, in multiples of 32.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.core import compat, ops, origin, programs, quantization, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.values import is_plain

_GROUP_UNIT = 32
_FOUR_BITS, _EIGHT_BITS = quantization.range_of(4), quantization.range_of(8)


def _unpackable(program: ExportedProgram) -> dict[Node, str]:
    """The dequantized weights that XNNPACK would get wrong or fail on, each with the reason."""
    stored = {node: tensor for node, _, tensor in programs.stored(program) if is_plain(tensor)}
    weights = [
        n for n in program.graph.nodes if quantization.is_dequantize(n) and n.args[0] in stored
    ]
    return {weight: why for weight in weights if (why := _fault_of(weight, stored))}


def mark_unpackable(program: ExportedProgram) -> None:
    """Note the reason on each one's node, since a partitioner sees only fakes of the weights."""
    for weight, reason in _unpackable(program).items():
        origin.note_guard(weight, reason)


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def mark_weights(rewriter: Rewriter) -> None:
    mark_unpackable(rewriter.program)


def why_unpackable(weight: Node) -> str | None:
    """What `mark_unpackable` has found."""
    return origin.guard_of(weight) if quantization.is_dequantize(weight) else None


def _fault_of(weight: Node, stored: Mapping[Node, Tensor]) -> str | None:
    args = ops.arguments(weight)
    scale = stored.get(args["scale"] if "scale" in args else args["scales"])
    zero_point = args["zero_point"] if "zero_point" in args else args["zero_points"]
    zeros = stored.get(zero_point, 0) if isinstance(zero_point, Node) else zero_point or 0
    with compat.unset_fake_temporarily():
        if torch.as_tensor(zeros).any():
            return "XNNPACK ignores the zero points of a weight"
        if scale is not None and not (scale > 0).all():
            return "XNNPACK takes only positive scales"
    if ops.kind(weight) == quantization.DEQUANTIZE_AFFINE and _has_groups(weight):
        fits = quantization.bounds(weight) == _FOUR_BITS and not _group(weight) % _GROUP_UNIT
        return None if fits else "XNNPACK has groups only for 4 bits, in multiples of 32"
    is_narrow = scale is not None and scale.dim() > 0 and scale.dtype != torch.float32
    return "XNNPACK reads the scales of rows as float32" if is_narrow else None


def _group(weight: Node) -> int:
    return int(ops.arguments(weight)["block_size"][-1])


def is_eight_bit(weight: Node) -> bool:
    """As the backend reads one of torchao's dequantizes, for which bounds must be given."""
    args = ops.arguments(weight)
    return (args["quant_min"], args["quant_max"]) == _EIGHT_BITS


def _has_groups(weight: Node) -> bool:
    """The backend takes a 4-bit row for one group."""
    is_four_bit = quantization.bounds(weight) == _FOUR_BITS
    return is_four_bit or _group(weight) < shapes.value(weight).shape[-1]


@rule(Dialect.ATEN, exact=False, in_bodies=False)
def widen_quantized_linears(rewriter: Rewriter) -> None:
    """XNNPACK has bfloat16 kernels for few processors, and weight-only ones for float32 alone."""
    for linear in rewriter.calls("linear"):
        (x, weight, bias), dtype = ops.arguments(linear).values(), shapes.value(linear).dtype
        if not _can_repack(rewriter, linear, weight) or (bias and bias not in rewriter.known):
            continue
        source = quantization.dynamically_quantized_source(linear)
        if dtype != torch.bfloat16 and (source or dtype != torch.float16):
            continue
        build, args = rewriter.before(linear), ops.arguments(weight)
        scales, *biases = (
            rewriter.constant(rewriter.known.compute(stored).float(), linear)
            for stored in ops.nodes_in([args["scale"], bias])
        )
        x = build.cast(source or x, torch.float32)
        x = _quantized_again(rewriter, linear, x) if source else x
        wide = _with(build, weight, scale=scales, output_dtype=torch.float32)
        product = build.cast(build(linear.target, x, wide, *biases), dtype)
        rewriter.replace(linear, product, "rewritten", "XNNPACK computes it in float32")


def _with(build: Builder, node: Node, **changes: Any) -> Node:
    """A copy of one of torchao's calls with other values for the arguments that it has."""
    args = ops.arguments(node)
    return build(node.target, *(changes.get(name, value) for name, value in args.items()))


@rule(Dialect.ATEN, exact=True, in_bodies=False)
def make_weights_packable(rewriter: Rewriter) -> None:
    """For torchao's linears, which are slow outside a delegate."""
    reasons = _unpackable(rewriter.program)
    for linear in rewriter.calls("linear"):
        weight = ops.arguments(linear)["weight"]
        if not _can_repack(rewriter, linear, weight):
            continue
        reason = reasons.get(weight)
        is_plain = is_eight_bit(weight) and not ops.arguments(linear)["bias"]
        if not quantization.is_dequantize(ops.first(linear)) and not is_plain:
            reason = "with a float input, XNNPACK's backend takes 8-bit rows and no bias"
        if reason:
            rewriter.replace(linear, _repacked(rewriter, linear), "rewritten", reason)
    mark_unpackable(rewriter.program)


def _can_repack(rewriter: Rewriter, linear: Node, weight: Node) -> bool:
    """With a float input, XNNPACK has a kernel only for one scale in each row."""
    if ops.kind(weight) != quantization.DEQUANTIZE_AFFINE:
        return False
    by_rows = list(ops.arguments(weight)["block_size"][:-1]) == [1]
    if not by_rows or not all(operand in rewriter.known for operand in weight.all_input_nodes):
        return False
    if not quantization.is_dequantize(x := ops.first(linear)):
        return _group(weight) == shapes.value(weight).shape[-1] and quantization.fits(weight, 8)
    is_affine = ops.kind(x) == quantization.DEQUANTIZE_AFFINE
    return is_affine and bool(quantization.dynamically_quantized_source(linear))


def _repacked(rewriter: Rewriter, linear: Node) -> Node:
    """`x @ (scale * (q - zero)).T` is `x @ (scale * q).T`, less a term for each group's zero.

    That term is the group's sum of `x`, times `scale * zero`.
    """
    x, weight, bias = ops.arguments(linear).values()
    build, args, dtype = rewriter.before(linear), ops.arguments(weight), shapes.value(linear).dtype
    rows, group = shapes.value(weight).shape[0], _group(weight)
    scales = rewriter.known.compute(args["scale"]).float().reshape(rows, -1)
    constant = functools.partial(rewriter.constant, model=linear)

    def symmetric(integers: Node, scales: Tensor, bounds: tuple[int, int]) -> Node:
        block = [1, shapes.value(integers).shape[1] // scales.shape[1]]
        zeros = constant(torch.zeros_like(scales, dtype=torch.int8))
        return build(
            weight.target, integers, block, constant(scales), zeros, torch.int8, *bounds, dtype
        )

    fits_four_bits = quantization.fits(weight, 4) and not group % _GROUP_UNIT
    is_dynamic = quantization.is_dequantize(x)
    bounds = _FOUR_BITS if fits_four_bits and is_dynamic else _EIGHT_BITS
    fused = ops.nodes_in(bias) if is_dynamic else []
    product = build(linear.target, x, symmetric(args["input"], scales, bounds), *fused)
    if bias and not fused:
        product = build(aten.add.Tensor, product, bias)
    if (
        args["zero_point"] is None
        or not (zeros := rewriter.known.compute(args["zero_point"])).any()
    ):
        return product
    # Means, since a sum could overflow in float16.
    groups = scales.shape[1]
    members = constant(torch.eye(groups, dtype=torch.int8).repeat_interleave(group, 1))
    averaging = symmetric(members, torch.full((groups, 1), 1 / group), _EIGHT_BITS)
    means = build(linear.target, _quantized_again(rewriter, linear) if is_dynamic else x, averaging)
    offsets = constant((scales * zeros.reshape(rows, -1) * group).to(dtype))
    return build(aten.sub.Tensor, product, build(linear.target, means, offsets))


def _quantized_again(rewriter: Rewriter, linear: Node, source: Node | None = None) -> Node:
    """A copy of the nodes that quantize its input, since each linear takes them into itself.

    They may get another `source`, whose dtype the result then has.
    """
    build, dequantize = rewriter.before(linear), ops.first(linear)
    quantize = ops.first(dequantize)
    source = source or ops.first(quantize)
    chosen = _with(build, ops.first(ops.arguments(quantize)["scale"]), input=source)
    scaling = {
        n: build(operator.getitem, chosen, at) for at, n in enumerate(("scale", "zero_point"))
    }
    integers = _with(build, quantize, input=source, **scaling)
    dtype = shapes.value(source).dtype
    return _with(build, dequantize, input=integers, output_dtype=dtype, **scaling)
