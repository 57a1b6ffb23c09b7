"""Models to try the command on: `unclone lower unclone.scripts.examples:NAME -o NAME.pte`."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError

Example = tuple[nn.Module, tuple[Tensor, ...]]


class _StreamingAttention(nn.Module):
    """Each new frame attends to a ring buffer of the latest ones."""

    history: Tensor
    frames: Tensor

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(width, width)
        self.register_buffer("history", torch.zeros(window, width))
        self.register_buffer("frames", torch.zeros(1, dtype=torch.int64))

    def forward(self, frame: Tensor) -> Tensor:
        features = self.dropout(self.project(frame).relu())
        self.history[self.frames % len(self.history)] = features
        self.frames.add_(1)
        past = self.history[None]
        mixed = nn.functional.scaled_dot_product_attention(features[None], past, past)
        return self.output(mixed[0]) + frame


def streaming() -> Example:
    """A small model with state. Needs only torch."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _StreamingAttention(width=256, window=1024).eval(), (torch.randn(1, 256),)


def shufflenet() -> Example:
    """torchvision's ShuffleNetV2 with seeded random weights, so nothing is downloaded."""
    torchvision = _require("torchvision")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = torchvision.models.shufflenet_v2_x1_0()
        # With untrained statistics the activations fade, and any input gives the same output.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(torch.randn(4, 3, 224, 224))
        return model.eval(), (torch.randn(1, 3, 224, 224),)


def minilm() -> Example:
    """sentence-transformers/all-MiniLM-L6-v2 on 128 tokens, of which the last 8 are padding."""
    transformers = _require("transformers")
    from unclone.scripts.huggingface.kinds.text_encoders import TextEncoder

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokens = torch.randint(1000, 20000, (1, 128), generator=torch.Generator().manual_seed(0))
    return TextEncoder(model).eval(), (tokens, (torch.arange(128) < 120).long()[None])


def _require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise UncloneError(f"This example needs {package}. Run: pip install {package}") from error
