"""Networks that spend their time in dense convolutions, with seeded random weights.

Each comes with the shape of an input, and of a smaller one for the model of Arm.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from architectures import Residual
from torch import Tensor, nn
from torch.nn import functional


def _block(old: int, new: int, taps: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(old, new, taps, stride, taps // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(new), nn.ReLU())


def _torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


class _WideUNet(nn.Module):
    """Ronneberger et al., 2015, with padding and batch norms, and four levels from 64 channels."""

    def __init__(self) -> None:
        super().__init__()
        levels = list(itertools.pairwise((3, 64, 128, 256, 512)))
        rising = levels[:0:-1]
        self.down = nn.ModuleList(_block(old, new) + _block(new, new) for old, new in levels)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(old, new, 2, 2) for new, old in rising)
        self.up = nn.ModuleList(_block(old, new) + _block(new, new) for new, old in rising)
        self.head = nn.Conv2d(64, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(64 + 32 * n, 32, 3, padding=1) for n in range(4))
        self.last = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        seen = [x]
        for layer in self.layers:
            seen.append(functional.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
        return self.last(torch.cat(seen, 1)) * 0.2 + x


class _NestedBlock(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * 0.2 + x


def _esrgan() -> nn.Module:
    """Two of the 23 residual blocks of Real-ESRGAN, by Wang et al., 2021."""
    blocks = (_NestedBlock(*(_DenseBlock() for _ in range(3))) for _ in range(2))
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks)


class _Craft(nn.Module):
    """The text detector of Baek et al., 2019: VGG-16 with batch norms, and a decoder."""

    def __init__(self) -> None:
        super().__init__()
        features = _torchvision("vgg16_bn").get_submodule("features")
        layers, cuts = list(features.children()), itertools.pairwise((0, 13, 20, 30, 39))
        self.stages = nn.ModuleList(nn.Sequential(*layers[start:end]) for start, end in cuts)
        self.context = nn.Sequential(
            nn.MaxPool2d(3, 1, 1), nn.Conv2d(512, 1024, 3, 1, 6, 6), nn.Conv2d(1024, 1024, 1)
        )
        widths = (1536, 512), (768, 256), (384, 128), (192, 64)
        self.up = nn.ModuleList(_block(old, new, 1) + _block(new, new // 2) for old, new in widths)
        head = _block(32, 32), _block(32, 32), _block(32, 16), _block(16, 16, 1)
        self.head = nn.Sequential(*head, nn.Conv2d(16, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.stages:
            skips.append(x := stage(x))
        x = self.context(x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            if x.shape[2:] != skip.shape[2:]:
                x = functional.interpolate(x, skip.shape[2:], mode="bilinear")
            x = block(torch.cat([x, skip], 1))
        return self.head(x)


class _Mean(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first) / len(self)


def _hifigan() -> nn.Module:
    """The generator V1 of Kong et al., 2020."""

    def layer(old: int, new: int, taps: int, dilation: int = 1) -> list[nn.Module]:
        return [nn.LeakyReLU(0.1), nn.Conv1d(old, new, taps, 1, taps // 2 * dilation, dilation)]

    def branch(width: int, taps: int) -> nn.Module:
        pairs = (layer(width, width, taps, d) + layer(width, width, taps) for d in (1, 3, 5))
        return nn.Sequential(*(Residual(*pair) for pair in pairs))

    layers = layer(80, 512, 7)[1:]
    for width, stride in ((256, 8), (128, 8), (64, 2), (32, 2)):
        grow = nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
        layers += [nn.LeakyReLU(0.1), grow, _Mean(branch(width, taps) for taps in (3, 7, 11))]
    return nn.Sequential(*layers, *layer(32, 1, 7), nn.Tanh())


def _dncnn() -> nn.Module:
    """The denoiser of Zhang et al., 2017."""
    hidden = (_block(64, 64) for _ in range(15))
    return Residual(_block(1, 64), *hidden, nn.Conv2d(64, 1, 3, padding=1))


def _darknet() -> nn.Module:
    """The backbone of Redmon and Farhadi's YOLOv3, 2018, with two blocks in each stage."""
    layers = [_block(3, 32)]
    for width in (64, 128, 256, 512):
        blocks = (Residual(_block(width, width // 2, 1), _block(width // 2, width)) for _ in "ab")
        layers += [_block(width // 2, width, stride=2), nn.Sequential(*blocks)]
    return nn.Sequential(*layers)


def _melgan() -> nn.Module:
    """The generator of Kumar et al., 2019, without the convolutions on its shortcuts."""

    def layer(old: int, new: int, taps: int, dilation: int = 1) -> list[nn.Module]:
        padding = nn.ReflectionPad1d(taps // 2 * dilation)
        return [nn.LeakyReLU(0.2), padding, nn.Conv1d(old, new, taps, dilation=dilation)]

    layers = layer(80, 512, 7)[1:]
    for width, stride in ((256, 8), (128, 8), (64, 2), (32, 2)):
        layers += [
            nn.LeakyReLU(0.2),
            nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2),
        ]
        for dilation in (1, 3, 9):
            mix = nn.LeakyReLU(0.2), nn.Conv1d(width, width, 1)
            layers.append(Residual(*layer(width, width, 3, dilation), *mix))
    return nn.Sequential(*layers, *layer(32, 1, 7), nn.Tanh())


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small: tuple[int, ...]


NETWORKS = {
    "vgg11": Network(
        lambda: _torchvision("vgg11").get_submodule("features"), (1, 3, 224, 224), (1, 3, 160, 160)
    ),
    "unet64": Network(_WideUNet, (1, 3, 192, 192), (1, 3, 96, 96)),
    "esrgan": Network(_esrgan, (1, 3, 96, 96), (1, 3, 48, 48)),
    "craft": Network(_Craft, (1, 3, 256, 256), (1, 3, 128, 128)),
    "hifigan": Network(_hifigan, (1, 80, 64), (1, 80, 12)),
    # Nothing was tuned on these.
    "dncnn": Network(_dncnn, (1, 1, 150, 150), (1, 1, 50, 50)),
    "darknet": Network(_darknet, (1, 3, 320, 320), (1, 3, 160, 160)),
    "melgan": Network(_melgan, (1, 80, 100), (1, 80, 30)),
}
