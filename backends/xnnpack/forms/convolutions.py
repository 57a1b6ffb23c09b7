"""Convolutions in forms that reach a faster kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from unclone.backends.xnnpack.costs import DEPTHWISE_TAPS, Costs
from unclone.backends.xnnpack.forms import common, gathers, layers
from unclone.backends.xnnpack.forms.layers import Convolution
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_AS_PRODUCT = "a product is faster than this convolution"


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def split_large_depthwise(rewriter: Rewriter) -> None:
    """Write a large kernel as a sum of small dilated ones, each with every n-th tap.

    A 7x7 kernel becomes four of at most 4x4, with dilation 2. XNNPACK merges their padding into
    them, so nothing is copied. An int8 layer is computed in float, since a partial sum must not be
    rounded to 8 bits.
    """
    for node, whole in layers.convolutions_of(rewriter, quantized_too=True):
        outputs, inputs, *kernel = whole.weight.shape
        is_depthwise = inputs == 1 and 1 < outputs == whole.groups
        if not is_depthwise or math.prod(kernel) <= max(DEPTHWISE_TAPS):
            continue
        steps = min(
            itertools.product(*(range(1, taps + 1) for taps in kernel)),
            key=functools.partial(_depthwise_cost, common.costs(rewriter), kernel),
        )
        if math.prod(steps) > common.MOST_TERMS:
            rewriter.note(node, "declined", "split for XNNPACK, this kernel has too many parts")
            continue
        crops = any(
            (n - 1) * d > p for n, d, p in zip(steps, whole.dilation, whole.padding, strict=True)
        )
        if crops and not shapes.is_static(shapes.value(ops.first(node))):
            reason = "XNNPACK is slow beyond 25 taps, and splitting this kernel needs static sizes"
            rewriter.note(node, "declined", reason)
            continue
        result, conv = layers.with_its_norm(rewriter, node, whole)
        terms = [
            rewriter.before(result).trace(_every_nth_tap, ops.first(node), conv, firsts, steps)
            for firsts in itertools.product(*map(range, steps))
        ]
        layers.replace_by_sum(rewriter, result, terms, "XNNPACK's depthwise kernels end at 25 taps")


def _depthwise_cost(costs: Costs, kernel: Sequence[int], steps: Sequence[int]) -> float:
    counts = [[len(range(at, k, n)) for at in range(n)] for k, n in zip(kernel, steps, strict=True)]
    return sum(
        costs.taps_per_sum + next((most for most in DEPTHWISE_TAPS if most >= taps), math.inf)
        for taps in map(math.prod, itertools.product(*counts))
    )


def _every_nth_tap(
    image: Tensor, conv: Convolution, firsts: Sequence[int], steps: Sequence[int]
) -> Tensor:
    pads: list[int] = []
    both_sides = []
    for dim, (first, step) in enumerate(zip(firsts, steps, strict=True)):
        left_out = first, (conv.kernel[dim] - 1 - first) % step
        before, after = (conv.padding[dim] - taps * conv.dilation[dim] for taps in left_out)
        if min(before, after) < 0:
            start, end = max(-before, 0), image.shape[2 + dim] + min(after, 0)
            image = image.narrow(2 + dim, start, end - start)
        both_sides.append(max(min(before, after), 0))
        pads[:0] = [max(side - both_sides[-1], 0) for side in (before, after)]
    part = replace(
        conv,
        weight=conv.weight[tuple(map(slice, [0, 0, *firsts], conv.weight.shape, [1, 1, *steps]))],
        bias=None if any(firsts) else conv.bias,
        padding=both_sides,
        dilation=[old * step for old, step in zip(conv.dilation, steps, strict=True)],
    )
    return part(common.padded(image, pads))


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_as_product(rewriter: Rewriter) -> None:
    """Windows that do not overlap become the channels of a 1x1 convolution, a plain product.

    That spares the kernel's start on each tap, which matters where there are few channels.
    """
    for node, conv in layers.convolutions_of(rewriter):
        image, kernel = ops.first(node), conv.kernel
        if conv.groups != 1 or set(conv.dilation) != {1} or max(kernel) == 1:
            continue
        if not shapes.is_static(shapes.value(image)) or kernel != conv.stride:
            continue
        pads = [pad for pad in reversed(conv.padding) for _ in "ab"]
        sizes = list(shapes.value(image).shape)
        sizes[2:] = [size + 2 * pad for size, pad in zip(sizes[2:], conv.padding, strict=True)]
        # A model's input is not yet NHWC, so keep its channels outermost: that copies longer runs.
        channels_first = image.op == "placeholder" and shapes.is_contiguous(shapes.value(image))
        channel = 1 if channels_first else len(kernel) + 1
        costs = common.costs(rewriter)
        windows = _windows(costs, sizes, conv, channel)
        slower = conv.weight.shape[1] * (costs.convolution_slowdown - 1) / costs.products_per_copy
        saved = common.elements(node) * math.prod(kernel) * (costs.tap_of_an_output + slower)
        if windows and common.pays(saved, windows.cost):
            ones, zeros = [1] * len(kernel), [0] * len(kernel)
            weight = conv.weight.movedim(1, channel).reshape(len(conv.weight), -1, *ones)
            product = Convolution(weight, conv.bias, ones, zeros, ones, 1)
            columns = [sizes[0], weight.shape[1], *shapes.value(node).shape[2:]]
            form = functools.partial(_multiply_windows, pads, windows, columns, product)
            common.replace(rewriter, image, node, form, reason=_AS_PRODUCT)


def _windows(
    costs: Costs, sizes: list[int], conv: Convolution, channel: int
) -> gathers.Gather | None:
    """Plan the copy into [batch, channels and taps, windows], with the channels at `channel`."""
    if math.prod(sizes) > gathers.MOST_ELEMENTS:
        return None
    numbers, rank = gathers.numbered(sizes), len(conv.kernel)
    for dim, (taps, step) in enumerate(zip(conv.kernel, conv.stride, strict=True), start=2):
        numbers = numbers.unfold(dim, taps, step)
    taps_first = numbers.movedim(list(range(-rank, 0)), list(range(2, 2 + rank)))
    return gathers.plan_gather(costs, taps_first.movedim(1, channel), sizes, may_multiply=False)


def _multiply_windows(
    pads: list[int], windows: gathers.Gather, shape: list[int], product: Convolution, image: Tensor
) -> Tensor:
    return product(windows.apply(common.padded(image, pads)).reshape(shape))
