"""Small models and samples for the tests of quantization."""

import copy

import torch
from arm_host import arm_runners
from torch import nn

from unclone.backends import Runner


def seeded(make):
    torch.manual_seed(0)
    return make().eval().requires_grad_(False)


def correlated(count, rows=16, width=64):
    """Calls whose inputs vary mostly in a few directions, as real activations do."""
    generator = torch.Generator().manual_seed(1)
    basis = torch.randn(8, width, generator=generator)
    return [
        (
            torch.randn(rows, 8, generator=generator) @ basis
            + 0.05 * torch.randn(rows, width, generator=generator),
        )
        for _ in range(count)
    ]


class Branches(nn.Module):
    """Three equal layers, of which `loud` has by far the most effect."""

    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.faint = (nn.Linear(64, 256) for _ in range(3))

    def forward(self, x):
        quiet = self.quiet(x) * 0.1
        loud = self.loud(x)  # the costly line
        return quiet + loud + self.faint(x) * 0.01


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1024, 64, padding_idx=0)
        self.mix, self.head = nn.Linear(64, 64), nn.Linear(64, 1024, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens)).tanh()) / 4


def token_calls(count):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(1024, (1, 12), generator=generator),) for _ in range(count)]


def image_calls(count):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(256, (2, 3, 8, 8), generator=generator) / 255,) for _ in range(count)]


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def assert_near(lowered, model, calls, limit, convert=lambda x: x):
    """On x86, and on Arm with the weight cache on."""
    for where, runner in [("Python", Runner(lowered)), *arm_runners(lowered)]:
        eager = copy.deepcopy(model)
        for call in calls:
            assert relative_error(runner(*map(convert, call)), eager(*call)) < limit, where


def precisions(lowered):
    return {layer.module: layer.precision for layer in lowered.report.loss.layers}
