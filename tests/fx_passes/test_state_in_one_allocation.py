"""Buffers that are cut from one tensor are separate state, unless they overlap."""

import pytest
import torch
from harness import assert_matches_everywhere, calls, ramp
from parameterized import parameterized

from unclone.backends import UncloneError, lower


class Parts(torch.nn.Module):
    def __init__(self, cut):
        super().__init__()
        for name, part in zip("kv", cut(ramp(4, 6)), strict=True):
            self.register_buffer(name, part)

    def forward(self, x):
        self.v[1:].add_(x)
        self.k.mul_(0.5)
        return self.k * self.v


def lowered(cut):
    given = calls(Parts(cut).v.shape[1:])
    return lower(torch.export.export(Parts(cut), given[0]), backend="portable"), given


@parameterized.expand(
    [
        ("rows", lambda whole: whole.chunk(2)),
        ("columns", lambda whole: whole.chunk(2, 1)),
        ("interleaved", lambda whole: (whole[:, 1::2], whole[:, ::2])),
    ]
)
def test_parts_that_lie_apart(_, cut):
    result, given = lowered(cut)
    assert_matches_everywhere(result, Parts(cut), given)


@parameterized.expand(
    [
        ("one_row", lambda whole: (whole[:2], whole[1:3])),
        ("one_column", lambda whole: (whole[:, :3], whole[:, 2:5])),
    ]
)
def test_parts_that_overlap_are_refused(_, cut):
    with pytest.raises(UncloneError, match="k is updated, and shares storage with v"):
        lowered(cut)
