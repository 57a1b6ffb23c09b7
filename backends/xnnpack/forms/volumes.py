"""A convolution in three dimensions, which XNNPACK lacks, as a sum of convolutions of planes."""

from __future__ import annotations

import functools
from dataclasses import replace

from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.layers import Convolution, convolutions_of, with_its_norm
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_SWAP_CHANNELS_AND_DEPTH = [0, 2, 1, 3, 4]


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_planes(rewriter: Rewriter) -> None:
    """Each tap along the depth is one convolution, whose batch is the planes that it reads."""
    for node, whole in convolutions_of(rewriter, ranks=(3,)):
        result, conv = with_its_norm(rewriter, node, whole)
        form = functools.partial(_by_planes, rewriter, result, conv)
        common.replace(rewriter, ops.first(node), result, form)


def _by_planes(
    rewriter: Rewriter, result: Node, conv: Convolution, build: Builder, volume: Node
) -> Node:
    batch, channels, _, *plane = build.sizes(volume)
    planes = build.permute(volume, _SWAP_CHANNELS_AND_DEPTH)
    if conv.padding[0]:
        planes = build(aten.constant_pad_nd.default, planes, [0] * 6 + [conv.padding[0]] * 2, 0.0)
    flat = replace(conv, **{n: getattr(conv, n)[1:] for n in ("stride", "padding", "dilation")})
    terms = []
    for tap in range(conv.kernel[0]):
        start, behind = (taps * conv.dilation[0] for taps in (tap, conv.kernel[0] - 1 - tap))
        read = planes
        if start or behind or conv.stride[0] > 1:
            read = build(aten.slice.Tensor, planes, 1, start, -behind or None, conv.stride[0])
        part = replace(flat, weight=conv.weight[:, :, tap], bias=None if tap else conv.bias)
        images = build(aten.reshape.default, read, [-1, channels, *plane])
        terms.append(part.apply(rewriter, result, images))
    total = functools.reduce(functools.partial(build, aten.add.Tensor), terms)
    depth = shapes.value(result).shape[2]
    sizes = [
        batch,
        depth if isinstance(depth, int) else build.size(read, 1),
        *build.sizes(total)[1:],
    ]
    return build.permute(build.view(total, sizes), _SWAP_CHANNELS_AND_DEPTH)
