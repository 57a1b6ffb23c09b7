"""The command has the module, so it also sees a mode that leaves no operator of its own."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

MODELS = """
import torch
from torch import nn


class Branching(nn.Module):
    def forward(self, x):
        return x if self.training else x.softmax(0)


def branching():
    return Branching(), (torch.ones(4),)


def plain():
    return nn.Linear(4, 4), (torch.ones(4),)
"""


@pytest.fixture
def lowering(unclone):
    Path("modes.py").write_text(MODELS)
    return lambda name, *flags: unclone("lower", f"modes.py:{name}", "-o", "out.pte", *flags)


def test_it_is_refused_unless_allowed(lowering):
    refused = lowering("branching")
    assert refused.status == 1 and "training mode" in refused.err and not Path("out.pte").exists()
    assert lowering("branching", "--allow-training").status == 0


def test_a_module_that_eval_would_not_change_passes(lowering):
    assert lowering("plain").status == 0
