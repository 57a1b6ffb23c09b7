"""A convolution with its weights at hand, from which a form makes others."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.rewriter import Rewriter

_BATCH_NORM = "_native_batch_norm_legit_no_training"


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    transposed: bool = False

    @property
    def kernel(self) -> list[int]:
        return list(self.weight.shape[2:])

    def __call__(self, image: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(image.dtype)
        geometry = self.stride, self.padding, self.dilation, self.transposed, [0] * len(self.kernel)
        return torch.convolution(image, self.weight.to(image.dtype), bias, *geometry, self.groups)


def convolutions_of(
    rewriter: Rewriter, quantized_too: bool = False, ranks: tuple[int, ...] = (1, 2)
) -> Iterator[tuple[Node, Convolution]]:
    """With `quantized_too`, also those on integer weights, as the floats that they stand for."""
    for node in rewriter.calls("convolution"):
        args, rank = ops.arguments(node), shapes.value(node).dim() - 2
        if args["transposed"] or rank not in ranks:
            continue
        is_dynamic = quantization.dynamically_quantized_source(node)
        if is_dynamic or not common.is_fit(rewriter, args["input"], node):
            continue
        stored = ops.nodes_in(node.args[1:])
        if all(n in rewriter.known or (quantized_too and _is_stored(rewriter, n)) for n in stored):
            weight, bias = (args[n] and rewriter.known.compute(args[n]) for n in ("weight", "bias"))
            geometry = {n: (args[n] * rank)[:rank] for n in ("stride", "padding", "dilation")}
            yield node, Convolution(weight, bias, groups=args["groups"], **geometry)


def _is_stored(rewriter: Rewriter, weight: Node) -> bool:
    are_known = all(operand in rewriter.known for operand in weight.all_input_nodes)
    return quantization.is_dequantize(weight) and are_known


def norm_after(rewriter: Rewriter, node: Node) -> Node | None:
    """The result of a batch norm with stored statistics, if that alone reads `node`."""
    norm, *others = node.users
    is_only_reader = not others and ops.kind(norm) == _BATCH_NORM
    if not is_only_reader or len(norm.users) != 1 or rewriter.leaves_alone(norm):
        return None
    (result,) = norm.users
    is_stored = all(operand in rewriter.known for operand in ops.nodes_in(norm.args[1:]))
    return result if is_stored and result.args[1] == 0 else None


def with_its_norm(rewriter: Rewriter, node: Node, conv: Convolution) -> tuple[Node, Convolution]:
    """Fold the batch norm after `node` into `conv`. The backend cannot, once `conv` is split up."""
    if (result := norm_after(rewriter, node)) is None:
        return node, conv
    weight, bias = folded_norm(rewriter, result, conv.weight, conv.bias)
    return result, replace(conv, weight=weight, bias=bias)


def folded_norm(
    rewriter: Rewriter, result: Node, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """In float64, for what `norm_after` gave. The weight has a row for each output channel."""
    norm = ops.first(result)
    args = ops.arguments(norm)
    given = {
        name: rewriter.known.compute(n) for name, n in args.items() if n in norm.all_input_nodes[1:]
    }
    scale = given.get("weight", 1) / (given["running_var"].double() + args["eps"]).sqrt()
    shift = ((0 if bias is None else bias) - given["running_mean"].double()) * scale
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), shift + given.get("bias", 0)


def replace_by_sum(rewriter: Rewriter, result: Node, terms: list[Node], reason: str) -> None:
    build = rewriter.before(result)
    total = build.trace(functools.reduce, torch.add, terms)
    total = common.in_order(build, total, shapes.dim_order(shapes.value(result)))
    rewriter.replace(result, total, "rewritten", reason)
