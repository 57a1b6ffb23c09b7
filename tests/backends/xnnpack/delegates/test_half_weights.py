"""A float16 convolution's weights take two bytes each in the file."""

from unittest import mock

import pytest
import torch
from harness import assert_matches_everywhere, calls, export
from parameterized import parameterized
from quantizable import seeded
from torch import nn

from unclone.backends import Runner, lower
from unclone.backends.xnnpack.delegates import float16_weights

pytestmark = pytest.mark.slow


def twice():
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    return nn.Sequential(layer, nn.ReLU(), layer)


@parameterized.expand(
    [
        (
            "normed",
            lambda: nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)),
            torch.half,
            0.55,
        ),
        ("depthwise", lambda: nn.Conv2d(64, 128, 5, groups=64), torch.half, 0.65),
        ("used twice", twice, torch.half, 0.55),
        ("transposed", lambda: nn.ConvTranspose2d(64, 8, 3), torch.half, None),
        ("float32", lambda: nn.Conv2d(64, 8, 3), torch.float32, None),
    ]
)
def test_the_file_shrinks_and_no_result_changes(_, make, dtype, share):
    model = seeded(make).to(dtype)
    given = [(x.to(dtype),) for (x,) in calls((1, 64, 6, 6), count=2)]
    lowered = lower(export(model, given[0]))
    with mock.patch.object(float16_weights, "_widened", lambda layer: []):
        wide = lower(export(model, given[0]))
    if share is None:
        assert lowered.buffer == wide.buffer
        return
    assert len(lowered.buffer) < share * len(wide.buffer)
    assert torch.equal(Runner(lowered)(*given[0]), Runner(wide)(*given[0]))
    assert_matches_everywhere(lowered, model, given, atol=0.03, rtol=0.02)
