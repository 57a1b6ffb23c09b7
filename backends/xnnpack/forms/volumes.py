"""A convolution in three dimensions, which XNNPACK lacks, as a sum of convolutions of planes."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.layers import Convolution, convolutions_of, with_its_norm
from unclone.fx_passes.core import ops, origin
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_SWAP_CHANNELS_AND_DEPTH = [0, 2, 1, 3, 4]


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def convolve_planes(rewriter: Rewriter) -> None:
    """Each tap along the depth is one convolution, whose batch is the planes that it reads."""
    for node, whole in convolutions_of(rewriter, ranks=(3,)):
        if whole.kernel[0] > common.MOST_TERMS:
            origin.note_objection(node, f"its kernel is deeper than {common.MOST_TERMS} taps")
            continue
        result, conv = with_its_norm(rewriter, node, whole)
        common.replace(rewriter, ops.first(node), result, _by_planes, conv)


def _by_planes(volume: Tensor, conv: Convolution) -> Tensor:
    batch, channels, _, *plane = volume.size()
    planes = volume.permute(_SWAP_CHANNELS_AND_DEPTH)
    planes = common.padded(planes, [0] * 6 + [conv.padding[0]] * 2)
    flat = replace(conv, **{n: getattr(conv, n)[1:] for n in ("stride", "padding", "dilation")})
    terms = []
    for tap in range(conv.kernel[0]):
        start, behind = (taps * conv.dilation[0] for taps in (tap, conv.kernel[0] - 1 - tap))
        read = planes[:, start : -behind or None : conv.stride[0]]
        part = replace(flat, weight=conv.weight[:, :, tap], bias=None if tap else conv.bias)
        terms.append(part(read.reshape(-1, channels, *plane)))
    total = functools.reduce(torch.add, terms)
    return total.reshape(batch, read.size(1), *total.size()[1:]).permute(_SWAP_CHANNELS_AND_DEPTH)
