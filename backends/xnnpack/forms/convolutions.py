"""Convolutions in forms that do less work, copy less, or reach a faster kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.xnnpack.forms import common, gathers
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# XNNPACK has depthwise kernels for these numbers of taps, and rounds up to the next.
_DEPTHWISE_TAPS = (3, 4, 9, 25)
# Adding a partial result costs as much as this many taps.
_TAPS_PER_SUM = 8
_PRODUCTS_PER_COPY = 16
# Windows that overlap are copied only if that is next to nothing beside the product.
_MOST_OVERLAP = 1.5
_FEWEST_OUTPUTS_FOR_OVERLAP = 256
_BATCH_NORM = "_native_batch_norm_legit_no_training"


@dataclass(frozen=True)
class _Convolution:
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

    def apply(self, rewriter: Rewriter, model: Node, image: Node) -> Node:
        weight = common.constant(rewriter, self.weight, model)
        bias = None if self.bias is None else common.constant(rewriter, self.bias, model)
        geometry = (
            self.stride,
            self.padding,
            self.dilation,
            self.transposed,
            [0] * len(self.kernel),
        )
        return rewriter.before(model)(
            aten.convolution.default, image, weight, bias, *geometry, self.groups
        )


def _convolutions(rewriter: Rewriter) -> Iterator[tuple[Node, _Convolution]]:
    for node in rewriter.calls("convolution"):
        args, rank = ops.arguments(node), shapes.value(node).dim() - 2
        if (
            args["transposed"]
            or rank > 2
            or not common.is_plain_float(rewriter, args["input"], node)
        ):
            continue
        if all(operand in rewriter.known for operand in ops.nodes_in(node.args[1:])):
            weight, bias = (args[n] and rewriter.known.compute(args[n]) for n in ("weight", "bias"))
            geometry = {n: (args[n] * rank)[:rank] for n in ("stride", "padding", "dilation")}
            yield node, _Convolution(weight, bias, groups=args["groups"], **geometry)


def _with_its_norm(rewriter: Rewriter, node: Node, conv: _Convolution) -> tuple[Node, _Convolution]:
    """The backend folds a batch norm into a convolution, but not into a sum of several."""
    norm, *others = node.users
    if others or ops.kind(norm) != _BATCH_NORM or len(norm.users) != 1:
        return node, conv
    (result,) = norm.users
    if result.args[1] != 0 or not all(n in rewriter.known for n in ops.nodes_in(norm.args[1:])):
        return node, conv
    args = ops.arguments(norm)
    given = {
        name: rewriter.known.compute(n) for name, n in args.items() if n in norm.all_input_nodes[1:]
    }
    scale = given.get("weight", 1) / (given["running_var"].double() + args["eps"]).sqrt()
    bias = ((0 if conv.bias is None else conv.bias) - given["running_mean"].double()) * scale
    weight = conv.weight * scale.view(-1, *[1] * (conv.weight.dim() - 1))
    return result, replace(conv, weight=weight, bias=bias + given.get("bias", 0))


def _replace_by_sum(rewriter: Rewriter, result: Node, terms: list[Node], reason: str) -> None:
    build = rewriter.before(result)
    total = functools.reduce(functools.partial(build, aten.add.Tensor), terms)
    total = common.in_order(build, total, shapes.dim_order(shapes.value(result)))
    rewriter.replace(result, total, "rewritten", reason)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def split_large_depthwise(rewriter: Rewriter) -> None:
    """Into kernels of every n-th tap. Their padding folds into them, so nothing is copied."""
    for node, whole in _convolutions(rewriter):
        outputs, inputs, *kernel = whole.weight.shape
        if (
            inputs != 1
            or not 1 < outputs == whole.groups
            or math.prod(kernel) <= max(_DEPTHWISE_TAPS)
        ):
            continue
        steps = min(
            itertools.product(*(range(1, taps + 1) for taps in kernel)),
            key=functools.partial(_depthwise_cost, kernel),
        )
        crops = any(
            (n - 1) * d > p for n, d, p in zip(steps, whole.dilation, whole.padding, strict=True)
        )
        if crops and not shapes.is_static(shapes.value(ops.first(node))):
            continue
        result, conv = _with_its_norm(rewriter, node, whole)
        terms = [
            _every_nth_tap(rewriter, result, ops.first(node), conv, firsts, steps)
            for firsts in itertools.product(*map(range, steps))
        ]
        _replace_by_sum(rewriter, result, terms, "XNNPACK's depthwise kernels end at 25 taps")


def _depthwise_cost(kernel: Sequence[int], steps: Sequence[int]) -> float:
    counts = [[len(range(at, k, n)) for at in range(n)] for k, n in zip(kernel, steps, strict=True)]
    return sum(
        _TAPS_PER_SUM + next((most for most in _DEPTHWISE_TAPS if most >= taps), math.inf)
        for taps in map(math.prod, itertools.product(*counts))
    )


def _every_nth_tap(
    rewriter: Rewriter,
    model: Node,
    image: Node,
    conv: _Convolution,
    firsts: Sequence[int],
    steps: Sequence[int],
) -> Node:
    build = rewriter.before(model)
    pads: list[int] = []
    both_sides = []
    for dim, (first, step) in enumerate(zip(firsts, steps, strict=True)):
        left_out = first, (conv.kernel[dim] - 1 - first) % step
        before, after = (conv.padding[dim] - taps * conv.dilation[dim] for taps in left_out)
        if min(before, after) < 0:
            end = shapes.value(image).shape[2 + dim] + min(after, 0)
            image = build(aten.slice.Tensor, image, 2 + dim, max(-before, 0), end)
        both_sides.append(max(min(before, after), 0))
        pads[:0] = [max(side - both_sides[-1], 0) for side in (before, after)]
    if any(pads):
        image = build(aten.constant_pad_nd.default, image, pads, 0.0)
    part = replace(
        conv,
        weight=conv.weight[tuple(map(slice, [0, 0, *firsts], conv.weight.shape, [1, 1, *steps]))],
        bias=None if any(firsts) else conv.bias,
        padding=both_sides,
        dilation=[old * step for old, step in zip(conv.dilation, steps, strict=True)],
    )
    return part.apply(rewriter, model, image)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_parts(rewriter: Rewriter) -> None:
    """Convolve each part of a concatenation on its own, and an upsampled one before upsampling."""
    for node, whole in _convolutions(rewriter):
        image = ops.first(node)
        is_join = (
            ops.kind(image) == "cat"
            and ops.arguments(image)["dim"] % shapes.value(image).dim() == 1
        )
        parts = ops.nodes_in(image.args[0]) if is_join else [image]
        if whole.groups != 1 or len(image.users) != 1 or len(parts) != len(set(parts)):
            continue
        if not all(
            common.is_plain_float(rewriter, p, node)
            and shapes.value(p).dim() == shapes.value(node).dim()
            for p in parts
        ):
            continue
        widths = [shapes.value(part).shape[1] for part in parts]
        scales = [_upsampling(part, whole) for part in parts]
        saved = float(common.elements(image) * is_join)
        for width, scale in zip(widths, scales, strict=True):
            taps = math.prod(whole.kernel) - _taps_before_upsampling(whole, scale) if scale else 0
            saved += common.elements(node) * width * taps / _PRODUCTS_PER_COPY
        sums = (len(parts) - 1) * (2 * common.elements(node) + 2 * common.OPERATOR)
        if not (is_join or any(scales)) or not common.pays(saved, sums):
            continue
        result, conv = _with_its_norm(rewriter, node, whole)
        terms: list[Node] = []
        for part, scale, weight in zip(parts, scales, conv.weight.split(widths, 1), strict=True):
            own = replace(conv, weight=weight, bias=None if terms else conv.bias)
            own, part = (_before_upsampling(own, scale), ops.first(part)) if scale else (own, part)
            terms.append(own.apply(rewriter, result, part))
        _replace_by_sum(rewriter, result, terms, "its weights take over the joining or upsampling")


def _upsampling(part: Node, conv: _Convolution) -> list[int] | None:
    """The whole factors of a nearest upsampling that a transposed convolution can take over."""
    if ops.kind(part) != "upsample_nearest2d" or len(part.users) != 1:
        return None
    if {*conv.stride, *conv.dilation} != {1} or max(conv.kernel) == 1:
        return None
    if any(pad >= taps for pad, taps in zip(conv.padding, conv.kernel, strict=True)):
        return None
    old, new = (shapes.value(n).shape[2:] for n in (ops.first(part), part))
    scale = [shapes.upper_bound(b) // shapes.upper_bound(a) for a, b in zip(old, new, strict=True)]
    if not shapes.same_sizes([size * n for size, n in zip(old, scale, strict=True)], new):
        return None
    # With other factors, rounding decides which pixel is the nearest.
    if not set(scale) <= {1, 2, 4, 8} or ops.arguments(part).get("scale_factors") not in (
        None,
        scale,
    ):
        return None
    # The kernel grows, which the tensor that is spared has to outweigh.
    weights = len(conv.weight) * shapes.value(part).shape[1]
    taps = _taps_before_upsampling(conv, scale) * math.prod(scale) - math.prod(conv.kernel)
    return scale if common.pays(common.elements(part), 2 * weights * taps) else None


def _taps_before_upsampling(conv: _Convolution, scale: Sequence[int]) -> float:
    return math.prod((taps + n - 1) / n for taps, n in zip(conv.kernel, scale, strict=True))


def _before_upsampling(conv: _Convolution, scale: list[int]) -> _Convolution:
    flipped = conv.weight.double().flip(2, 3).transpose(0, 1)
    shifted = (
        torch.nn.functional.pad(flipped, [x, scale[1] - 1 - x, y, scale[0] - 1 - y])
        for y, x in itertools.product(*map(range, scale))
    )
    padding = [taps - 1 - pad for taps, pad in zip(conv.kernel, conv.padding, strict=True)]
    weight = functools.reduce(torch.add, shifted)
    return replace(conv, weight=weight, stride=scale, padding=padding, transposed=True)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_as_product(rewriter: Rewriter) -> None:
    """Windows that hardly overlap become the channels of a 1x1 convolution, a plain product."""
    for node, conv in _convolutions(rewriter):
        image, kernel = ops.first(node), conv.kernel
        overlap = math.prod(kernel) / math.prod(conv.stride)
        is_wide = len(conv.weight) >= _FEWEST_OUTPUTS_FOR_OVERLAP and overlap <= _MOST_OVERLAP
        if conv.groups != 1 or set(conv.dilation) != {1} or max(kernel) == 1:
            continue
        if not shapes.is_static(shapes.value(image)) or not (kernel == conv.stride or is_wide):
            continue
        pads = [pad for pad in reversed(conv.padding) for _ in "ab"]
        sizes = list(shapes.value(image).shape)
        sizes[2:] = [size + 2 * pad for size, pad in zip(sizes[2:], conv.padding, strict=True)]
        # An input is still channels first, so a window's pixels lie closer than its channels.
        channel = (
            1
            if image.op == "placeholder" and shapes.is_contiguous(shapes.value(image))
            else len(kernel) + 1
        )
        windows = _windows(sizes, conv, channel)
        products = common.elements(node) * conv.weight[0].numel()
        if windows and common.pays(products / _PRODUCTS_PER_COPY, windows.cost):
            ones, zeros = [1] * len(kernel), [0] * len(kernel)
            weight = conv.weight.movedim(1, channel).reshape(len(conv.weight), -1, *ones)
            product = _Convolution(weight, conv.bias, ones, zeros, ones, 1)
            form = functools.partial(_multiply_windows, rewriter, node, pads, windows, product)
            common.replace(rewriter, image, node, form, "a product is faster than this convolution")


def _windows(sizes: list[int], conv: _Convolution, channel: int) -> gathers.Gather | None:
    """Gives [batch, channels and taps, windows], with the channels at `channel`."""
    if math.prod(sizes) > gathers.MOST_ELEMENTS:
        return None
    numbers, rank = gathers.numbered(sizes), len(conv.kernel)
    for dim, (taps, step) in enumerate(zip(conv.kernel, conv.stride, strict=True), start=2):
        numbers = numbers.unfold(dim, taps, step)
    taps_first = numbers.movedim(list(range(-rank, 0)), list(range(2, 2 + rank)))
    return gathers.plan_gather(taps_first.movedim(1, channel), sizes, may_multiply=False)


def _multiply_windows(
    rewriter: Rewriter,
    node: Node,
    pads: list[int],
    windows: gathers.Gather,
    product: _Convolution,
    build: Builder,
    image: Node,
) -> Node:
    if any(pads):
        image = build(aten.constant_pad_nd.default, image, pads, 0.0)
    batch, _, *positions = shapes.value(node).shape
    columns = build.view(windows.apply(build, image), [batch, product.weight.shape[1], *positions])
    return product.apply(rewriter, node, columns)
