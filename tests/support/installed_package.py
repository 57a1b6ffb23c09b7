"""A model that makes one copy in the user's code, and three in an installed package."""

from pathlib import Path

PACKAGE = """\
import torch


class Shuffle(torch.nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x.flip(0).sin()
        return x
"""
MODEL = """\
import runpy
from pathlib import Path

import torch

Shuffle = runpy.run_path(str(Path("site-packages/layers.py").resolve()))["Shuffle"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shuffle = Shuffle()

    def forward(self, x):
        return self.shuffle(x.clone()).flip(1)


def build():
    return Model(), (torch.ones(4, 4),)
"""


def write_model_on_a_package():
    """As `mine.py:build`, in the current folder."""
    Path("site-packages").mkdir()
    Path("site-packages/layers.py").write_text(PACKAGE)
    Path("mine.py").write_text(MODEL)
