"""No argument of an operator can make the graph of its rewrite large."""

import pytest
import torch
import torch.nn.functional as F
from harness import export, module, pure
from parameterized import parameterized
from torch import nn
from torchvision import ops

from unclone.backends import CopyAwarePartitioner, UncloneError, lower
from unclone.fx_passes.core import programs

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.version_independent]


class _Counted(Exception):
    pass


def _nodes(model, *shapes):
    """In the graph that would be partitioned, with its bodies."""

    class Counting(CopyAwarePartitioner):
        def partition(self, program):
            if "inputs_0" in program.graph_signature.user_inputs:
                raise _Counted(len(list(programs.all_nodes(program.graph_module))))
            return super().partition(program)

    with pytest.raises(UncloneError) as stopped:
        lower(export(model, tuple(map(torch.rand, shapes))), partitioners=[Counting()])
    cause = stopped.value
    while not isinstance(cause, _Counted):
        cause = cause.__cause__
    return cause.args[0]


def _layer(layer):
    return module(lambda self, *inputs: self.layer(*inputs), layer=layer)


def _istft(hop):
    return pure(lambda x: torch.istft(torch.polar(x, x), 256, hop, window=torch.ones(256)))


def _deformed(side):
    weight, offsets = (2, 2, side, side), (1, 2 * side * side, 1, 1)
    return pure(ops.deform_conv2d), (1, 2, side, side), offsets, weight


# Each takes the argument, and gives a model and its inputs' shapes. Then a usual and a huge value.
GROWING = {
    "roi_align": (
        lambda n: (pure(lambda x, y: ops.roi_align(x, y, 3, 1.0, n)), (1, 2, 8, 8), (4, 5)),
        2,
        64,
    ),
    "istft": (lambda hop: (_istft(hop), (129, 4)), 64, 1),
    "deform_conv2d": (_deformed, 3, 31),
    "fold": (lambda n: (_layer(nn.Fold((n + 3, n + 3), n)), (1, n * n, 16)), 3, 64),
    "unfold": (lambda n: (_layer(nn.Unfold(n)), (1, 8, n + 40, n + 40)), 3, 40),
    "conv3d": (lambda n: (_layer(nn.Conv3d(2, 2, (n, 1, 1))), (1, 2, n + 1, 4, 4)), 3, 300),
    "depthwise": (lambda n: (_layer(nn.Conv2d(2, 2, n, groups=2)), (1, 2, n + 1, n + 1)), 7, 101),
    "upsample": (lambda n: (_layer(nn.Upsample(scale_factor=n)), (1, 8, 4, 4)), 2, 128),
    "repeat": (lambda n: (pure(lambda x: (x + x).repeat(n, n) * 2), (8, 32)), 2, 200),
    "pad": (lambda n: (_layer(nn.ReflectionPad2d(n)), (1, 8, 200, 200)), 1, 150),
    "max_pool3d": (lambda n: (_layer(nn.MaxPool3d(n)), (1, 1, n, n, n)), 2, 40),
    "adaptive_max_pool": (lambda n: (_layer(nn.AdaptiveMaxPool2d(n)), (1, 1, 99, 99)), 2, 70),
    "integer_power": (lambda n: (pure(lambda x: x.long() ** n), (4,)), 3, 100_000),
    "cumprod": (lambda n: (pure(lambda x: x.long().cumprod(0)), (n,)), 8, 100_000),
    "searchsorted": (lambda n: (pure(torch.searchsorted), (n,), (4,)), 8, 100_000),
    "experts": (
        lambda n: (
            pure(lambda x, w: F.grouped_mm(x, w, offs=torch.arange(n).int())),
            (n, 4),
            (n, 4, 4),
        ),
        2,
        300,
    ),
}
# Some grow with the logarithm of their argument, or up to a limit.
_MOST_GROWTH = 250


@parameterized.expand(list(GROWING))
def test_a_huge_argument_adds_few_nodes(name):
    make, usual, huge = GROWING[name]
    assert _nodes(*make(huge)) <= _nodes(*make(usual)) + _MOST_GROWTH
