"""Seeded networks with every kind of window, border and branch that tiling cuts."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def _pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def _convolution(rng, channels):
    kernel, dilation = _pair(rng, 1, 2, 3, 3, 4, 5), _pair(rng, 1, 1, 1, 2, 3)
    groups = rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
    padding = [rng.randrange(size + 1) for size in kernel]
    made = groups * rng.choice((1, 2)) if groups > 2 else rng.choice((2, 4, 6))
    stride, bias = _pair(rng, 1, 1, 1, 2, 3), rng.random() < 0.7
    return nn.Conv2d(channels, made, kernel, stride, padding, dilation, groups, bias)


def _one_row_kernel(rng, channels):
    """Padded or dilated, so that it is no plain matrix product."""
    kernel, stride = (1, rng.choice((1, 1, 3))), (1, rng.choice((1, 2, 4)))
    padding, dilation = rng.choice((((0, 1), 1), (0, (2, 1))))
    return nn.Conv2d(channels, rng.choice((4, 8)), kernel, stride, padding, dilation)


def _wide_depthwise(rng, channels):
    return nn.Conv2d(channels, channels, 3, 1, _pair(rng, 0, 1, 2), groups=channels)


def _same_size(rng, channels):
    size, dilation = rng.choice((1, 3, 3, 5)), rng.choice((1, 1, 2))
    groups = rng.choice((1, channels))
    return nn.Conv2d(channels, channels, size, 1, size // 2 * dilation, dilation, groups)


def _pool(rng, channels):
    kernel, stride, ceil_mode = _pair(rng, 2, 3, 3, 4), _pair(rng, 1, 2, 2, 3), rng.random() < 0.5
    padding = [rng.randint(0, size // 2) for size in kernel]
    if rng.random() < 0.5:
        return nn.MaxPool2d(kernel, stride, padding, _pair(rng, 1, 1, 2), ceil_mode=ceil_mode)
    return nn.AvgPool2d(kernel, stride, padding, ceil_mode, count_include_pad=rng.random() < 0.5)


def _pad(rng, channels):
    amounts = [rng.randrange(4) for _ in range(4)]
    mode = rng.choice(("constant", "reflect", "replicate"))
    return Apply(lambda x: F.pad(x, amounts, mode, 0.5 if mode == "constant" else None))


def _zero_pad(rng, channels):
    return nn.ZeroPad2d([rng.randrange(3) for _ in range(3)] + [1])


def _square(rng, channels):
    return Apply(lambda x: x + x * x)


def _enlarge(rng, channels):
    return rng.choice(
        [
            nn.Upsample(scale_factor=rng.choice((2, 2, 3, 1.5))),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(channels, 4, rng.choice((2, 2, 3)), 2),
        ]
    )


def _activation(rng, channels):
    return rng.choice([nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.Tanh(), nn.GELU(), nn.Softmax(1)])


def _batch_norm(rng, channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def _residual(rng, channels):
    layers = _same_size(rng, channels), _same_size(rng, channels)
    return Apply(lambda x, a, b: x + b(a(x).relu()), *layers)


def _branches(rng, channels):
    layers = _same_size(rng, channels), _same_size(rng, channels)
    return Apply(lambda x, a, b: torch.cat([a(x), b(x).relu()], 1), *layers)


def _split(rng, channels):
    def forward(x, layer):
        kept, changed = x.chunk(2, 1)
        mixed = torch.cat([kept, layer(changed)], 1)
        return mixed.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    return Apply(forward, _same_size(rng, max(channels // 2, 1)))


def _gate(rng, channels):
    dims = rng.choice(((2, 3), (1,), (3,)))
    return Apply(lambda x: x * x.mean(dims, keepdim=True).sigmoid())


def _pointwise_block(rng, channels):
    layers = nn.LayerNorm(channels), nn.Linear(channels, 8), nn.Linear(8, channels)

    def forward(x, norm, up, down):
        return x + down(F.gelu(up(norm(x.permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)

    return Apply(forward, *layers)


def _attention(rng, channels):
    def forward(x, project):
        q, k, v = project(x.permute(0, 2, 3, 1)).chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v).permute(0, 3, 1, 2)

    return Apply(forward, nn.Linear(channels, 12))


_WINDOWS = (_convolution, _convolution, _pool, _residual)
# What the Cortex-M backend has kernels for, in the channels-last order and in the contiguous one.
CONVOLUTIONAL = (*_WINDOWS, _one_row_kernel, _wide_depthwise, _zero_pad)
PADS_AND_SUMS = (_zero_pad, _zero_pad, _square)
ANY_LAYER = (
    *_WINDOWS,
    _activation,
    _branches,
    _pad,
    _enlarge,
    _batch_norm,
    _split,
    _gate,
    _pointwise_block,
    _attention,
)


def random_network(seed, kinds=ANY_LAYER):
    """The model, and the shape of its input."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice((1, 1, 1, 2)), rng.choice((2, 3, 4)), rng.randint(9, 31), rng.randint(5, 13)
    x, layers, wanted = torch.randn(shape), [], rng.randint(3, 6)
    while len(layers) < wanted:
        layer = rng.choice(kinds)(rng, x.shape[1]).eval().requires_grad_(False)
        try:
            y = layer(x)
        except (RuntimeError, ValueError):
            continue
        if y.isfinite().all() and y.shape[2] >= 3:
            x = y
            layers.append(layer)
    return nn.Sequential(*layers).eval(), shape
