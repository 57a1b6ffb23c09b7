"""Rounding one weight, and choosing among precisions."""

import itertools
import random

import pytest
import torch
from parameterized import parameterized
from quantizable import correlated
from torchao.quantization import IntxUnpackedToInt8Tensor
from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm

from unclone.backends.quantization.choice import WayToStore, best_within
from unclone.backends.quantization.rounding import InputStatistics, Precision, round_weight
from unclone.backends.quantization.settings import is_named

pytestmark = pytest.mark.version_independent

WEIGHT = torch.randn(48, 128, generator=torch.Generator().manual_seed(0)) ** 3
PRECISIONS = [(Precision(4, 32, True),), (Precision(4, 64),), (Precision(8, 0, True),)]


@parameterized.expand(PRECISIONS)
def test_without_samples_it_is_as_good_as_hqq(precision):
    theirs = IntxUnpackedToInt8Tensor.from_hp(
        WEIGHT,
        (1, precision.group or 128),
        getattr(torch, f"int{precision.bits}"),
        intx_choose_qparams_algorithm=IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY,
    )
    ours = round_weight(WEIGHT, precision, None)
    assert (ours.values() - WEIGHT).norm() <= (theirs.dequantize() - WEIGHT).norm()


@parameterized.expand(PRECISIONS)
def test_with_samples_the_error_on_other_inputs_at_least_halves(precision):
    (seen,), (unseen,) = correlated(2, rows=512, width=128)
    plain = round_weight(WEIGHT, precision, None)
    fitted = round_weight(WEIGHT, precision, InputStatistics(seen.T @ seen, 0.003))
    plain_error, fitted_error = ((unseen @ (w.values() - WEIGHT).T).norm() for w in (plain, fitted))
    assert fitted_error < plain_error / 2


@parameterized.expand(
    [
        ("zeros", torch.zeros(4, 128)),
        ("one row", torch.ones(1, 128)),
        ("huge", torch.eye(128) * 1e15),
    ]
)
def test_poor_samples_and_rows_of_zeros_give_what_xnnpack_takes(_, inputs):
    weight = WEIGHT * (torch.arange(48) > 0)[:, None]
    rounded = round_weight(
        weight, Precision(4, 32, True), InputStatistics(inputs.T @ inputs, 0.003)
    )
    assert (rounded.scales > 0).all() and torch.equal(rounded.scales.bfloat16(), rounded.scales)
    assert rounded.integers.min() >= -8 and rounded.integers.max() <= 7
    assert not rounded.values()[0].any() and (rounded.values() - weight).norm() < weight.norm() / 4


@parameterized.expand([(seed,) for seed in range(5)])
def test_the_mix_fits_and_is_nearly_the_best(seed):
    rng = random.Random(seed)
    scales = [(rng.randint(2, 4), rng.lognormvariate(0, 2)) for _ in range(7)]
    layers = [
        [
            WayToStore(4 * size, cost, {}),
            WayToStore(8 * size, cost / 100, {}),
            WayToStore(32 * size, 0, {}),
        ]
        for size, cost in scales
    ]
    room = sum(6 * size for size, _ in scales)
    chosen = best_within(layers, room)
    fitting = (mix for mix in itertools.product(*layers) if sum(o.size for o in mix) <= room)
    assert sum(one.size for one in chosen) <= room
    assert sum(one.cost for one in chosen) <= 1.5 * min(sum(o.cost for o in mix) for mix in fitting)


@parameterized.expand(
    [("mlp", True), ("layers.1", True), ("layers.*.up", True), ("layers.10", False), ("ml", False)]
)
def test_a_name_matches_whole_parts_of_a_path(pattern, matches):
    assert is_named("model.layers.1.mlp.up", [pattern]) == matches
