"""A hint appears only where it applies, and where the user can act on it."""

import torch
from harness import calls, decisions, export, module
from parameterized import parameterized
from torch import nn
from torch.nn import functional as F

from unclone.backends import lower


def _hints(forward, dynamic=None):
    model = module(forward, layer=nn.Conv1d(4, 4, 1))
    lowered = lower(export(model, calls((2, 4, 6))[0], dynamic), backend="portable")
    return {decision.hint for decision in decisions(lowered, "kept")}


@parameterized.expand(
    [("static", None, ""), ("dynamic", [{0: torch.export.Dim("n", max=5)}], ", with static sizes")]
)
def test_static_sizes_are_asked_of_a_dynamic_model_only(_, dynamic, ending):
    def forward(self, x):
        return x[:, :, 1:].sin()

    assert _hints(forward, dynamic) == {f"slice or join along the outermost dimension{ending}"}


@parameterized.expand([("zeros", 0.0, "let the convolution do the padding"), ("ones", 1.0, None)])
def test_a_convolution_is_offered_only_the_padding_that_it_can_do(_, value, hint):
    def forward(self, x):
        return self.layer(F.pad(x, (1, 1), value=value))

    assert _hints(forward) == {hint}


def test_nobody_is_told_to_edit_an_installed_package():
    layer = nn.TransformerEncoderLayer(8, 2, 16).eval()
    kept = decisions(lower(export(layer, calls((3, 2, 8))[0]), backend="portable"), "kept")
    assert kept and not any(decision.hint for decision in kept)
