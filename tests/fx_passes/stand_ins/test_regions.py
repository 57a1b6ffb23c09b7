"""`roi_align`, which is a loop over blocks of regions and squares of samples."""

import pytest
import torch
from harness import checked, pure
from parameterized import parameterized
from torchvision import ops


@parameterized.expand([(3, "xnnpack"), (5, "portable"), (0, "xnnpack")])
@pytest.mark.slow
@pytest.mark.long
def test_regions_in_several_blocks_and_squares(ratio, backend):
    def forward(features, regions):
        return ops.roi_align(features, regions, (7, 5), 0.9, ratio)

    torch.manual_seed(0)
    features, images = torch.randn(2, 64, 12, 9), torch.arange(11.0)[:, None] % 2
    starts, extents = torch.rand(2, 3, 11, 2) * 14
    boxes = torch.cat([starts, starts + extents * 2], 2) - 3
    all_calls = [(features, torch.cat([images, one], 1)) for one in boxes]
    lowered = checked(pure(forward), all_calls, backend=backend)
    assert lowered.report.stats.arena < 4 << 20
