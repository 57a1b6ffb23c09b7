"""The axes along which each kernel is cut, and so also those along which it must not be."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from any_tiling import any_tiling
from harness import calls, checked, export, pure
from parameterized import parameterized

from unclone.backends import lower
from unclone.backends.memory.tiling import search
from unclone.fx_passes.core import ops

pytestmark = pytest.mark.version_independent

SHAPE = (2, 4, 6, 6)
# name, function of an image and a 4×4×3×3 weight, the kernel, the axes of its result that are cut
CASES = [
    ("convolution", lambda x, w: F.conv2d(x, w, padding=1), "convolution", [0, 1, 2, 3]),
    ("windows on padding alone", lambda x, w: F.conv2d(x, w, None, 1, 3), "convolution", [0, 1]),
    ("spread apart", lambda x, w: F.conv_transpose2d(x, w, stride=3), "convolution", [0, 2, 3]),
    ("spread with overlap", lambda x, w: F.conv_transpose2d(x, w, stride=2), "convolution", [0]),
    ("doubled", lambda x, w: F.interpolate(x, scale_factor=2), "upsample_nearest2d", [0, 1, 2, 3]),
    ("tripled", lambda x, w: F.interpolate(x, scale_factor=3), "upsample_nearest2d", [0, 1]),
    ("pad", lambda x, w: F.pad(x, (1, 1, 0, 2)), "constant_pad_nd", [0, 1, 2, 3]),
    ("uneven reshape", lambda x, w: x.sin().view(2, 6, 4, 6), "view", [0, 3]),
    ("softmax", lambda x, w: x.softmax(1), "_softmax", [0, 2, 3]),
    ("argmax", lambda x, w: x.argmax(1, keepdim=True), "argmax", [0, 2, 3]),
    ("gather", lambda x, w: x.gather(1, (x > 0).long()), "gather", []),
]


@functools.cache
def axes_cut():
    """By kernel, for each of its calls in order. One lowering serves all cases."""
    model = pure(lambda x, w: [function(x, w) for _, function, _, _ in CASES])
    found = {}

    def capture(*args, real=search.Stretches):
        stretches = real(*args)
        for step in stretches.order:
            cut = [axis for axis in range(4) if step.results and stretches.tiled(step, axis)]
            found.setdefault(ops.kind(step.node), []).append(cut)
        return stretches

    with mock.patch.object(search, "Stretches", capture):
        lower(export(model, calls(SHAPE, (4, 4, 3, 3))[0]), backend="portable", fit="min")
    return found


@parameterized.expand(CASES)
def test_the_axes_that_are_cut(name, _, kernel, expected):
    turn = [case[0] for case in CASES if case[2] == kernel].index(name)
    assert axes_cut()[kernel][turn] == expected


def test_argmax_and_argmin_in_bands():
    model = pure(lambda x: (x.sin().argmax(1), torch.argmin(x.cos(), -1, keepdim=True)))
    with any_tiling(0, axes=[0]):
        lowered = checked(model, calls(SHAPE, count=2), backend="portable", fit="min")
    operators = lowered.report.stats.methods[0].operators
    assert operators["aten::argmax.out"].count == operators["aten::argmin.out"].count == 2
