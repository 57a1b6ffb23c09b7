"""Joining, upsampling and slicing, taken over by the weights of the layer beside them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.xnnpack.forms import common, layers
from unclone.backends.xnnpack.forms.layers import Convolution
from unclone.fx_passes.core import ops, shapes, walker
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_INTO_WEIGHTS = "a layer's weights take it over"
# XNNPACK computes this many outputs at a time.
_TILE = 16
_ALL = slice(None)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_parts(rewriter: Rewriter) -> None:
    """Convolve each part of a concatenation on its own, and an upsampled one before upsampling."""
    for node, whole in layers.convolutions_of(rewriter):
        image = ops.first(node)
        is_join = _is_join(image, 1)
        parts = ops.nodes_in(image.args[0]) if is_join else [image]
        if whole.groups != 1 or len(image.users) != 1 or len(parts) != len(set(parts)):
            continue
        if not _are_plain(rewriter, parts, node):
            continue
        widths = [shapes.value(part).shape[1] for part in parts]
        scales = [_upsampling(part, whole) for part in parts]
        saved = float(common.elements(image) * is_join)
        for width, scale in zip(widths, scales, strict=True):
            taps = math.prod(whole.kernel) - _taps_before_upsampling(whole, scale) if scale else 0
            saved += common.elements(node) * width * taps / common.costs(rewriter).products_per_copy
        spent = _cost_of_sums(rewriter, parts, node)
        if not (is_join or any(scales)) or not common.pays(saved, spent):
            continue
        result, conv = layers.with_its_norm(rewriter, node, whole)
        terms: list[Node] = []
        for part, scale, weight in zip(parts, scales, conv.weight.split(widths, 1), strict=True):
            own = replace(conv, weight=weight, bias=None if terms else conv.bias)
            own, part = (_before_upsampling(own, scale), ops.first(part)) if scale else (own, part)
            terms.append(rewriter.before(result).trace(own, part))
        layers.replace_by_sum(rewriter, result, terms, _INTO_WEIGHTS)


def _is_join(node: Node, dim: int) -> bool:
    return ops.kind(node) == "cat" and ops.arguments(node)["dim"] % shapes.value(node).dim() == dim


def _upsampling(part: Node, conv: Convolution) -> list[int] | None:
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
    given = ops.arguments(part).get("scale_factors")
    if not set(scale) <= {1, 2, 4, 8} or given not in (None, scale):
        return None
    # The kernel grows, which the tensor that is spared has to outweigh.
    weights = len(conv.weight) * shapes.value(part).shape[1]
    taps = _taps_before_upsampling(conv, scale) * math.prod(scale) - math.prod(conv.kernel)
    return scale if common.pays(common.elements(part), 2 * weights * taps) else None


def _taps_before_upsampling(conv: Convolution, scale: Sequence[int]) -> float:
    return math.prod((taps + n - 1) / n for taps, n in zip(conv.kernel, scale, strict=True))


def _before_upsampling(conv: Convolution, scale: list[int]) -> Convolution:
    flipped = conv.weight.double().flip(2, 3).transpose(0, 1)
    shifted = (
        torch.nn.functional.pad(flipped, [x, scale[1] - 1 - x, y, scale[0] - 1 - y])
        for y, x in itertools.product(*map(range, scale))
    )
    padding = [taps - 1 - pad for taps, pad in zip(conv.kernel, conv.padding, strict=True)]
    weight = functools.reduce(torch.add, shifted)
    return replace(conv, weight=weight, stride=scale, padding=padding, transposed=True)


def _linears(rewriter: Rewriter) -> Iterator[tuple[Node, Tensor, Tensor | None]]:
    """Those whose weight nothing else reads, with the weight and the bias."""
    for node in rewriter.calls("linear"):
        rows, weight, bias = ops.arguments(node).values()
        is_stored = all(operand in rewriter.known for operand in ops.nodes_in([weight, bias]))
        if is_stored and len(weight.users) == 1 and common.is_fit(rewriter, rows, node):
            yield node, rewriter.known.compute(weight), bias and rewriter.known.compute(bias)


def _linear(
    rewriter: Rewriter,
    model: Node,
    rows: Node,
    weight: Tensor,
    bias: Tensor | None,
    some: slice = _ALL,
) -> Node:
    """A layer for some of the outputs."""
    # The backend fails on a bias that is given as None.
    dtype = shapes.value(rows).dtype
    stored = [one[some].to(dtype) for one in (weight, bias) if one is not None]
    return rewriter.before(model)(aten.linear.default, rows, *stored)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def multiply_parts(rewriter: Rewriter) -> None:
    for node, weight, bias in _linears(rewriter):
        rows, rank = ops.first(node), shapes.value(node).dim()
        if not _is_join(rows, rank - 1) or len(rows.users) != 1:
            continue
        parts = ops.nodes_in(rows.args[0])
        are_packed = all(shapes.is_contiguous(shapes.value(part)) for part in parts)
        if not are_packed or not _are_plain(rewriter, parts, node):
            continue
        if common.pays(common.elements(rows), _cost_of_sums(rewriter, parts, node)):
            weights = weight.split([shapes.value(part).shape[-1] for part in parts], 1)
            biases = [bias, *[None] * (len(parts) - 1)]
            terms = list(map(functools.partial(_linear, rewriter, node), parts, weights, biases))
            layers.replace_by_sum(rewriter, node, terms, _INTO_WEIGHTS)


def _are_plain(rewriter: Rewriter, parts: list[Node], layer: Node) -> bool:
    wanted = shapes.value(layer).dim(), shapes.value(layer).dtype
    return all(
        common.is_fit(rewriter, part, layer)
        and (shapes.value(part).dim(), shapes.value(part).dtype) == wanted
        for part in parts
    )


def _cost_of_sums(rewriter: Rewriter, parts: list[Node], layer: Node) -> int:
    return (len(parts) - 1) * 2 * (common.elements(layer) + common.costs(rewriter).operator)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def slice_weights(rewriter: Rewriter) -> None:
    """A layer whose outputs are only read in slices becomes one layer for each slice."""
    for node, conv in layers.convolutions_of(rewriter):
        if conv.groups == 1 and len(ops.arguments(node)["weight"].users) == 1:
            result = layers.norm_after(rewriter, node) or node
            part = functools.partial(_some_channels, rewriter, node, conv)
            _split(rewriter, node, result, 1, conv.weight, part)
    for node, weight, bias in _linears(rewriter):
        part = functools.partial(_linear, rewriter, node, ops.first(node), weight, bias)
        _split(rewriter, node, node, shapes.value(node).dim() - 1, weight, part)


def _some_channels(rewriter: Rewriter, node: Node, conv: Convolution, some: slice) -> Node:
    _, conv = layers.with_its_norm(rewriter, node, conv)
    bias = None if conv.bias is None else conv.bias[some]
    own = replace(conv, weight=conv.weight[some], bias=bias)
    return rewriter.before(node).trace(own, ops.first(node))


def _split(
    rewriter: Rewriter,
    layer: Node,
    result: Node,
    dim: int,
    weight: Tensor,
    compute: Callable[[slice], Node],
) -> None:
    last = result
    while last.users and all(ops.kind(user) in ops.ELEMENTWISE for user in last.users):
        last = max(last.users)
    # The activation between the layer and its slices may read nothing else but single numbers.
    activation, operands = walker.grow(rewriter, last, functools.partial(_is_activation, result))
    others = [n for n in operands if not (shapes.is_tensor(n) and common.elements(n) == 1)]
    if others != [result] or not shapes.is_contiguous(shapes.value(last)):
        return
    slices = {user: common.range_along(user, dim) for user in last.users}
    ranges = [some for some in slices.values() if some]
    taken = sorted(itertools.chain(*ranges))
    if len(ranges) < len(slices) or len(set(taken)) < len(taken):
        return
    rows = common.elements(layer) / len(weight)
    tiles = sum(math.ceil(len(some) / _TILE) for some in ranges) - math.ceil(len(weight) / _TILE)
    costs = common.costs(rewriter)
    per_slice = (1 + len(activation)) * costs.operator + common.elements(ops.first(layer)) / 4
    spent = rows * tiles * _TILE * weight[0].numel() / costs.products_per_copy
    spent += (len(ranges) - 1) * per_slice
    if not common.pays(rows * len(taken), spent):
        return
    for part, some in zip(slices, ranges, strict=True):
        new, build = {result: compute(slice(some.start, some.stop))}, rewriter.before(part)
        for node in activation:
            new[node] = walker.rebuild(build, node, new)
        rewriter.replace(part, new[last], "rewritten", _INTO_WEIGHTS)


def _is_activation(result: Node, node: Node) -> bool:
    is_elementwise = ops.kind(node) in ops.ELEMENTWISE and shapes.is_tensor(node)
    return is_elementwise and shapes.same_sizes(*(shapes.value(n).shape for n in (node, result)))
