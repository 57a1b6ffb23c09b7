"""Each operator that has a form for XNNPACK, between the layers and moves that models put there.

A step takes a tensor and `w`, which makes a weight of the given shape.
"""

import torch
import torch.nn.functional as F

from sweeper.cases import Case
from sweeper.families.pairs import STEPS, chain


def _rotated(x, w):
    low, high = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * x[:, :1].cos() + torch.cat([-high, low], -1) * x[:, :1].sin()


def _siblings(x, w):
    row = x[0, 0, :2]
    return (F.linear(row, w(16, row.shape[-1])) + F.linear(row, w(16, row.shape[-1])))[None, None]


def _layer_norm_of_channels(x, w):
    channels = x.shape[1]
    return F.layer_norm(x.movedim(1, -1), [channels], w(channels), w(channels), 0.1).movedim(-1, 1)


FORMS = {
    "nearest": lambda x, w: F.interpolate(x, scale_factor=2),
    "reflection": lambda x, w: F.pad(x, (2, 1, 1, 2), "reflect"),
    "replication": lambda x, w: F.pad(x, (2, 0, 0, 3), "replicate"),
    "roll": lambda x, w: x.roll((1, -1), (2, 3)),
    "flip": lambda x, w: x.flip(1),
    "strided_slice": lambda x, w: x[..., ::2] * 1.5,
    "repeat": lambda x, w: x.repeat(1, 2, 1, 1),
    "pixel_shuffle": lambda x, w: F.pixel_shuffle(x, 2),
    "unfold": lambda x, w: F.unfold(x, 2, stride=2)[..., None],
    "fold": lambda x, w: F.fold(x.flatten(2), (x.shape[2] + 1, x.shape[3] + 1), 2),
    "group_norm": lambda x, w: F.group_norm(x, 2, w(x.shape[1]), w(x.shape[1]), 0.1),
    "instance_norm": lambda x, w: F.instance_norm(x, eps=0.1),
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[-1:], w(x.shape[-1]), eps=0.1),
    "layer_norm_of_channels": _layer_norm_of_channels,
    "rms_norm": lambda x, w: x * (x.float().pow(2).mean(-1, True) + 0.1).rsqrt().to(x.dtype),
    "gelu": lambda x, w: F.gelu(x),
    "scalars": lambda x, w: 1 - x * 0.3,
    "large_depthwise": lambda x, w: F.conv2d(x, w(x.shape[1], 1, 7, 7), None, 1, 3, 1, x.shape[1]),
    "patches": lambda x, w: F.conv2d(x, w(4, x.shape[1], 2, 2), w(4), 2),
    "one_channel": lambda x, w: F.conv2d(x[:, :1], w(8, 1, 3, 5), w(8), padding=2),
    "joined": lambda x, w: F.conv2d(torch.cat([x, x.relu()], 1), w(4, 2 * x.shape[1], 1, 1)),
    "gated": lambda x, w: F.glu(F.conv2d(x, w(8, x.shape[1], 1, 1)), 1),
    "rotary": _rotated,
    "sibling_linears": _siblings,
}
_NEIGHBOURS = STEPS | {
    "nothing": lambda x, w: x,
    "conv": lambda x, w: F.conv2d(x, w(4, x.shape[1], 1, 1), w(4)),
}
_AROUND = [
    ("conv", "conv"),
    ("linear", "linear"),
    ("depthwise", "add"),
    ("conv", "nothing"),
    ("nothing", "conv"),
    ("conv", "pad"),
    ("mul", "cat"),
]


def cases(dtype, *, channels_last=False, returns_both=False):
    x = torch.randn(1, 4, 5, 5, generator=torch.Generator().manual_seed(1)).to(dtype)
    for form, step in FORMS.items():
        for before, after in _AROUND:
            # The depthwise layer takes a row and a column away.
            given = x if before == "depthwise" else x[..., 1:, 1:].contiguous()
            given = given.contiguous(memory_format=torch.channels_last) if channels_last else given
            if made := chain([_NEIGHBOURS[before], step, _NEIGHBOURS[after]], given, returns_both):
                yield Case(form, f"between {before} and {after}", *made)
