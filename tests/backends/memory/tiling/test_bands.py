"""Any stretch, cut along any axis into any number of pieces, gives the whole's results."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from any_tiling import any_tiling
from harness import CL, assert_matches_everywhere, calls, export
from parameterized import parameterized
from random_networks import random_network

from unclone.backends import Runner, lower
from unclone.backends.memory.tiling.reach import Border, Window


def bands_of(count):
    return itertools.combinations(range(count + 1), 2)


def assert_bands_match(reach, rows, whole, call):
    """`call` takes an operand's rows, and whether to pad them."""
    for low, high in bands_of(len(whole)):
        start, end = map(int, reach.needed(np.int64(low), np.int64(high)))
        first, last = map(int, reach.computed(np.int64(low), np.int64(high)))
        band = call(rows[start:end], bool(reach.is_padded(low, high)))
        assert len(band) == last - first
        assert band[low - first : high - first].tolist() == whole[low:high].tolist()


@parameterized.expand(itertools.product((1, 2, 3, 5), (1, 2, 3), (1, 2)))
@pytest.mark.version_independent
def test_every_band_of_a_convolution(kernel, stride, dilation):
    extent = dilation * (kernel - 1) + 1
    for size, padding in itertools.product((extent, 10, 11), range(extent)):
        rows, weight = torch.arange(size) + 1.0, 16.0 ** torch.arange(kernel).view(1, 1, -1)

        def call(band, is_padded, padding=padding, weight=weight):
            return F.conv1d(band[None], weight, None, stride, padding * is_padded, dilation)[0]

        window = Window(0, stride, size=size, extent=extent, padding=padding)
        assert_bands_match(window, rows, call(rows, True), call)


@parameterized.expand(itertools.product((2, 3, 4), (1, 2, 3), (False, True)))
@pytest.mark.version_independent
def test_every_band_of_a_pool(kernel, stride, ceil_mode):
    for size, padding in itertools.product((7, 8, 9), range(kernel // 2 + 1)):
        rows = 12.0 * 2 ** torch.arange(size)

        def call(band, is_padded, padding=padding):
            return F.avg_pool1d(band[None], kernel, stride, padding * is_padded, ceil_mode)[0]

        window = Window(0, stride, size=size, extent=kernel, padding=padding, ceil_mode=ceil_mode)
        assert_bands_match(window, rows, call(rows, True), call)


@parameterized.expand(["constant", "reflect", "replicate"])
@pytest.mark.version_independent
def test_every_band_of_a_pad(mode):
    for size, before, after in itertools.product((4, 7), range(4), range(4)):
        rows = torch.arange(size) + 1.0

        def call(band, is_padded, amounts=(before, after)):
            return F.pad(band[None], amounts, mode)[0] if is_padded else band

        border = Border(0, size=size, before=before, after=after)
        assert_bands_match(border, rows, call(rows, True), call)


@parameterized.expand([(seed,) for seed in range(8)])
def test_a_random_network_in_random_pieces(seed):
    model, shape = random_network(seed)
    all_calls = calls(shape, count=2)
    if seed % 4 == 3:
        all_calls = [(x.to(memory_format=CL),) for (x,) in all_calls]
    program, exact = export(model, all_calls[0]), seed % 3 == 0
    with any_tiling(seed):
        tiled = lower(program, backend="portable", fit="min", exact=exact)
    assert tiled.report.fits[0].stretches
    assert_matches_everywhere(tiled, model, all_calls, rtol=1e-4, atol=1e-4)
    if exact:
        whole = lower(program, backend="portable", exact=True)
        assert torch.equal(Runner(tiled)(*all_calls[1]), Runner(whole)(*all_calls[1]))
