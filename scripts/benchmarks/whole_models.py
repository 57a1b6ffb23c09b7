"""Models whose last steps have no kernel, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch._higher_order_ops import while_loop
from torch.nn import functional


class Detector(nn.Module):
    """YOLO's head at three strides, on a plain backbone: 8,400 boxes at 640x640."""

    def __init__(self, width: int, classes: int, candidates: int) -> None:
        super().__init__()
        widths = [3, *(width << level for level in range(5))]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.SiLU())
            for before, after in zip(widths, widths[1:], strict=False)
        )
        self.heads = nn.ModuleList(nn.Conv2d(own, 4 + classes, 1) for own in widths[3:])
        self.candidates = candidates
        # As in a trained model, the scores depend on the image and not just on the biases.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        levels = []
        for stage in self.stages:
            levels.append(image := stage(image))
        found = [
            _decoded(head(level)[0], 8 << at)
            for at, (head, level) in enumerate(zip(self.heads, levels[2:], strict=True))
        ]
        boxes, logits = (torch.cat(parts) for parts in zip(*found, strict=True))
        best, classes = logits.max(1)
        best, order = best.topk(self.candidates)
        boxes, classes = boxes[order], classes[order]
        # Moved apart by class, as `batched_nms` does it.
        kept = torchvision.ops.nms(boxes + classes[:, None] * 4096, best, 0.45)
        return boxes[kept], best[kept].sigmoid(), classes[kept]


def _decoded(level: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size) + 0.5 for size in level.shape[1:])
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
    cells = level.flatten(1).T
    reach = cells[:, :4].sigmoid() * 16
    return torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride, cells[:, 4:]


class Vocoder(nn.Module):
    """Like Vocos: ConvNeXt blocks on mel frames give each frame's sizes and phases."""

    def __init__(self, width: int, blocks: int, window: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(100, width, 7, padding=3), nn.Linear(width, window + 2)
        self.mixers = nn.ModuleList(
            nn.Conv1d(width, width, 7, padding=3, groups=width) for _ in range(blocks)
        )
        self.layers = nn.ModuleList(_feed_forward(width) for _ in range(blocks))
        self.window = nn.Buffer(torch.hann_window(window))

    def forward(self, mel: Tensor) -> Tensor:
        x = self.first(mel)
        for mixer, layer in zip(self.mixers, self.layers, strict=True):
            x = x + layer(mixer(x).mT).mT
        sizes, phases = self.last(x.mT).mT.chunk(2, 1)
        size = len(self.window)
        return torch.istft(torch.polar(sizes.exp(), phases), size, size // 4, window=self.window)


def _feed_forward(width: int) -> nn.Module:
    inner = nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
    return nn.Sequential(nn.LayerNorm(width), *inner)


class Sampler(nn.Module):
    """A decoder of one attention layer, which samples with top-p until its end token.

    The random numbers are an input, so that its text can be compared with PyTorch's.
    """

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.projection, self.layer = nn.Linear(width, 3 * width), _feed_forward(width)

    def forward(self, first: Tensor, end: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        most, width = len(draws), self.embedding.embedding_dim

        def goes_on(count: Tensor, token: Tensor, *_: Tensor) -> Tensor:
            return ((count < most) & (token != end))[0]

        def step(
            count: Tensor, token: Tensor, text: Tensor, keys: Tensor, values: Tensor
        ) -> tuple[Tensor, ...]:
            x = self.embedding(token)
            query, key, value = self.projection(x).chunk(3, 1)
            keys, values = keys.index_put((count,), key), values.index_put((count,), value)
            scores = (query @ keys.T / width**0.5).masked_fill(torch.arange(most) > count, -1e9)
            x = x + scores.softmax(1) @ values
            # Sharpened, since a trained model has few likely tokens.
            token = top_p(self.head(x + self.layer(x))[0] * 16, draws[count])
            return count + 1, token, text.index_put((count,), token), keys, values

        text, caches = first.new_zeros(most), (torch.zeros(most, width) for _ in "kv")
        count, _, text, *_ = while_loop(goes_on, step, (first.new_zeros(1), first, text, *caches))
        return text, count


def top_p(logits: Tensor, draw: Tensor) -> Tensor:
    shares, order = functional.softmax(logits, 0).sort(descending=True)
    totals = (shares * (shares.cumsum(0) - shares < 0.9)).cumsum(0)
    return order[(totals < draw * totals[-1]).sum(0, keepdim=True)]


class Whole(NamedTuple):
    module: nn.Module
    inputs: Callable[[int], tuple[Tensor, ...]]


def _drawn(call: int, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(call))


def make(name: str, is_tiny: bool = False) -> Whole:
    torch.manual_seed(0)
    if name == "detector":
        side, sizes = (64, (2, 3, 30)) if is_tiny else (640, (16, 80, 1000))
        whole = Whole(Detector(*sizes), lambda call: (_drawn(call, 1, 3, side, side) * 4 - 2,))
    elif name == "vocoder":
        frames, sizes = (12, (8, 1, 16)) if is_tiny else (938, (512, 8, 1024))
        whole = Whole(Vocoder(*sizes), lambda call: (_drawn(call, 1, 100, frames),))
    else:
        most, shape = (9, (8, 6)) if is_tiny else (64, (256, 50_000))
        whole = Whole(
            Sampler(*shape),
            lambda call: (
                torch.tensor([call + 1]),
                torch.tensor([2 if call < 3 else 0]),
                _drawn(call, most),
            ),
        )
    whole.module.eval().requires_grad_(False)
    return whole


NAMES = ("detector", "vocoder", "sampler")
