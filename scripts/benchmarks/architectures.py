"""Vision, audio and recurrent networks with seeded random weights, each with an example input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Example = tuple[nn.Module, tuple[Tensor, ...]]


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(x)
        while not isinstance(result, Tensor):
            result = next(iter(result.values() if isinstance(result, dict) else result))
        return result


def example(model: nn.Module, *shape: int) -> Example:
    """Untrained statistics would shrink the activations to nothing, and hide a wrong result."""
    model.eval().requires_grad_(False)
    norms: list[Any] = [m for m in model.modules() if getattr(m, "running_mean", None) is not None]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(torch.randn(2, *shape[1:]))
    return _FirstOutput(model).eval(), (torch.randn(shape),)


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (96, 32), (48, 16)]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(old, new, 3, padding=1), nn.GroupNorm(8, new), nn.SiLU())
            for old, new in widths
        )
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, image: Tensor) -> Tensor:
        large = self.blocks[0](image)
        middle = self.blocks[1](functional.avg_pool2d(large, 2))
        x = self.blocks[2](functional.avg_pool2d(middle, 2))
        for block, skip in ((self.blocks[3], middle), (self.blocks[4], large)):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


def unet() -> Example:
    return example(_UNet(), 1, 3, 128, 128)


def swin() -> Example:
    from torchvision.models import SwinTransformer

    return example(SwinTransformer([4, 4], 96, [2] * 4, [3, 6, 12, 24], [7, 7]), 1, 3, 224, 224)


def convnext() -> Example:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    stages = [CNBlockConfig(old, new, 2) for old, new in ((96, 192), (192, 384), (384, None))]
    return example(ConvNeXt(stages, layer_scale=0.5), 1, 3, 224, 224)


def lstm() -> Example:
    return example(nn.LSTM(80, 256, 2, batch_first=True), 1, 32, 80)


def wav2vec2() -> Example:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return example(Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=2)), 1, 32000)


class _Pyramid(nn.Module):
    """A detector up to its raw scores and boxes, without the data-dependent selection."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, image: Tensor) -> Tensor:
        found = self.head(list(self.backbone(image).values()))
        return torch.cat([found["cls_logits"], found["bbox_regression"]], -1)


def ssdlite() -> Example:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    return example(_Pyramid(ssdlite320_mobilenet_v3_large(weights_backbone=None)), 1, 3, 320, 320)


def segformer() -> Example:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return example(
        SegformerForSemanticSegmentation(SegformerConfig(id2label={n: str(n) for n in range(19)})),
        1,
        3,
        256,
        256,
    )


def espcn() -> Example:
    """The sub-pixel super-resolution network of Shi et al., 2016, at a scale of 3."""
    layers = [
        *(nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)),
    ]
    return example(nn.Sequential(*layers), 1, 1, 128, 128)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def style() -> Example:
    """The style transfer network of Johnson et al., 2016, with instance norms and resizing."""

    def layer(old: int, new: int, taps: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(old, new, taps, stride, taps // 2, padding_mode="reflect")
        return [convolution, nn.InstanceNorm2d(new, affine=True), nn.ReLU()]

    layers = [*layer(3, 32, 9), *layer(32, 64, 3, 2), *layer(64, 128, 3, 2)]
    layers += [Residual(*layer(128, 128, 3), *layer(128, 128, 3)[:2]) for _ in range(5)]
    for old, new in ((128, 64), (64, 32)):
        layers += [nn.Upsample(scale_factor=2), *layer(old, new, 3)]
    return example(nn.Sequential(*layers, layer(32, 3, 9)[0]), 1, 3, 128, 128)


class _Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)


def encodec() -> Example:
    """The causal encoder of the audio codec of Défossez et al., 2022, on 0.2 s at 24 kHz."""

    def layer(old: int, new: int, taps: int, stride: int = 1) -> list[nn.Module]:
        return [nn.ELU(), nn.ReflectionPad1d((taps - stride, 0)), nn.Conv1d(old, new, taps, stride)]

    layers = layer(1, 32, 7)[1:]
    for width, stride in ((32, 2), (64, 4), (128, 5), (256, 8)):
        layers.append(Residual(*layer(width, width // 2, 3), *layer(width // 2, width, 1)))
        layers += layer(width, 2 * width, 2 * stride, stride)
    return example(nn.Sequential(*layers, _Recurrent(512), *layer(512, 128, 7)), 1, 1, 4800)


_ALL = (unet, swin, convnext, lstm, wav2vec2, ssdlite, segformer, espcn, style, encodec)
ARCHITECTURES: dict[str, Callable[[], Example]] = {f.__name__: f for f in _ALL}
