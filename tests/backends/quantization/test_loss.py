"""The measures of loss, the ranking of layers, and the budget."""

import json
import linecache
import math

import pytest
import torch
from harness import export, in_four_bits, module
from parameterized import parameterized
from quantizable import Branches, correlated, relative_error, seeded
from torch import nn
from with_torchao import quantize

from unclone.backends import Runner, UncloneError, lower, lower_quantized, measure_loss
from unclone.backends.quantization.measures import Tally, probe
from unclone.backends.testing import assert_within_budget

ROWS = correlated(8)


def tallied(measure, actual, expected, text=None):
    tally = Tally(measure)
    tally.add([torch.tensor(actual)], [torch.tensor(expected)], text)
    return tally.result()


@parameterized.expand(
    [
        ("kl", [[0.0, math.log(3)]], [[0.0, 0.0]], 0.5 * math.log(4 / 3)),
        ("kl", [[1.0, -math.inf]], [[5.0, -math.inf]], 0.0),
        ("cosine", [[1.0, 1.0], [0.0, 5.0]], [[2.0, 0.0], [0.0, 1.0]], (1 - 0.5**0.5) / 2),
        ("top1", [[1.0, 0.0], [1.0, 0.0]], [[3.0, 0.0], [0.0, 1.0]], 0.5),
        ("snr", [3.0, 4.5], [3.0, 4.0], 0.1),
        ("snr", [3.0, 4.5, -1e9], [3.0, 4.0, -1e9], 0.1),
    ]
)
def test_the_error_of_each_measure(measure, actual, expected, error):
    assert tallied(measure, actual, expected)[0] == pytest.approx(error, abs=1e-6)


@parameterized.expand(["kl", "cosine", "top1", "snr"])
def test_a_nan_is_over_any_budget(measure):
    error, figures = tallied(measure, [[math.nan, 0.0]], [[1.0, 0.0]])
    assert error > 1e6 and json.dumps([error, figures], allow_nan=False)


def test_perplexity_is_that_of_the_following_tokens():
    likely = [[0.0, math.log(3)], [0.0, 0.0]]
    _, figures = tallied("kl", [[0.0, 0.0]] * 2, likely, torch.tensor([[0, 1]]))
    assert (figures["perplexity"], figures["float_perplexity"]) == pytest.approx((2, 4 / 3))


@parameterized.expand([("kl", 1), ("cosine", 1), ("snr", 2)])
def test_a_probe_estimates_the_error(measure, power):
    generator = torch.Generator().manual_seed(0)
    output, change = torch.randn(2, 6, 20, generator=generator)
    output, change = output.requires_grad_(), change * 0.03
    gradients = (
        torch.autograd.grad(probe([output], measure, generator), output) for _ in range(600)
    )
    estimate = sum(float((gradient * change).sum()) ** 2 for (gradient,) in gradients) / 600
    error, _ = tallied(measure, (output + change).tolist(), output.tolist())
    assert estimate == pytest.approx(error**power, rel=0.2)


def by_torchao(model):
    in_four_bits(model)
    return model


def by_pt2e(model):
    return quantize(export(model, ROWS[0]), ROWS, is_per_channel=True)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "precision"), [(by_torchao, "8da4w/32"), (by_pt2e, "8a8w")])
def test_a_program_that_the_user_quantized(make, precision):
    model = seeded(Branches)
    quantized = export(make(seeded(Branches)), ROWS[0])
    lowered = lower(quantized)
    loss = measure_loss(lowered, export(model, ROWS[0]), ROWS, quantized=quantized)
    inputs = torch.cat([x for (x,) in ROWS])
    actual = torch.cat([Runner(lowered)(*call) for call in ROWS])
    assert loss.error == pytest.approx(relative_error(actual, model(inputs)), rel=1e-3)
    assert [one.module for one in loss.layers] == ["loud", "quiet", "faint"]
    first = loss.layers[0]
    path, _, line = first.source.rpartition(":")
    assert "the costly line" in linecache.getline(path, int(line))
    assert first.precision == precision and first.share == pytest.approx(0.99, abs=0.01)
    assert_within_budget(lowered, error=loss.error, loss=loss)
    with pytest.raises(AssertionError, match=r"(?s)over the budget.*quantizable.py:\d+: loud"):
        assert_within_budget(lowered, error=loss.error / 2, loss=loss)
    with pytest.raises(ValueError, match="No loss was measured"):
        assert_within_budget(lowered, error=1)


@pytest.mark.slow
def test_the_loss_is_measured_on_other_samples_and_held_to_a_budget():
    model = seeded(Branches)
    lowered = lower_quantized(export(model, ROWS[0]), ROWS, qlinear="8da4w", max_error=0.5)
    loss = json.loads(lowered.report.to_json())["loss"]
    last = torch.cat([x for (x,) in ROWS[6:]])
    actual = torch.cat([Runner(lowered)(*call) for call in ROWS[6:]])
    assert (loss["source"], loss["samples"], loss["layers"][0]["module"]) == ("given", 2, "loud")
    assert loss["error"] == pytest.approx(relative_error(actual, model(last)), rel=1e-3)
    with pytest.raises(UncloneError, match="Over budget"):
        lower_quantized(export(model, ROWS[0]), ROWS, qlinear="8da4w", max_error=loss["error"] / 2)


@pytest.mark.slow
def test_a_model_without_gradients_is_still_quantized_and_measured():
    model = module(lambda m, x: (m.fc(x) * 100).long(), fc=seeded(lambda: nn.Linear(64, 256)))
    lowered = lower_quantized(export(model, ROWS[0]), ROWS, target_size=20_000)
    assert len(lowered.buffer) <= 20_000 and lowered.report.loss.layers == []
    assert 0 < lowered.report.loss.error < 0.05
