"""What is made of a user's samples: few of them, odd ones, and those that the model fails on."""

import itertools
from collections import UserDict

import numpy as np
import pytest
import torch
from harness import export, module
from parameterized import parameterized
from quantizable import correlated, relative_error, seeded
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from unclone.backends import Runner, UncloneError, lower, lower_quantized, measure_loss
from unclone.backends.quantization import sensitivity, weights, workload
from unclone.backends.quantization.given import given_rounds
from unclone.backends.quantization.layers import find_layers
from unclone.backends.quantization.rounding import Precision
from unclone.backends.quantization.sensitivity import Change
from unclone.backends.quantization.watching import with_rounded_weights
from unclone.backends.testing import assert_within_budget
from unclone.fx_passes.core.errors import SharedStateWarning

ROWS = correlated(8)
FOUR_BITS = Precision(4, 32, True)


def linear():
    return seeded(lambda: nn.Linear(64, 64))


def prepared(program, samples):
    methods = {"forward": program}
    return find_layers(methods), workload.of_programs(methods, samples, "snr", calibrates=True)


def rounded_error(model, program, samples, unseen):
    layers, work = prepared(program, samples)
    precisions = {layer: [FOUR_BITS] for layer in layers}
    rounded = weights.round_layers(precisions, work, work.calibration, lambda _: None)
    with with_rounded_weights({layer: one for layer, (one,) in rounded.items()}):
        actual = model(unseen)
    return relative_error(actual, model(unseen))


@pytest.mark.version_independent
class TestFewSamples:
    MODEL = seeded(lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128)))
    WHITE = torch.randn(600, 64, generator=torch.Generator().manual_seed(0))
    PROGRAM = export(MODEL, (WHITE[:1],))

    def gain(self, rows, unseen):
        samples = [(row,) for row in rows.split(1)]
        plain, fitted = (
            rounded_error(self.MODEL, self.PROGRAM, s, unseen) for s in (None, samples)
        )
        return plain / fitted

    @parameterized.expand([(2,), (3,), (4,), (8,), (32,)])
    def test_they_do_no_harm_where_there_is_little_to_learn(self, count):
        assert self.gain(self.WHITE[:count], self.WHITE[100:]) > 0.97

    def test_nor_does_one_sample_that_is_repeated(self):
        assert self.gain(self.WHITE[:1].repeat(8, 1), self.WHITE[100:]) > 0.9

    def test_each_step_to_more_helps_where_there_is_much(self):
        (rows,), (unseen,) = correlated(2, rows=400)
        gains = [self.gain(rows[:count], unseen) for count in (2, 8, 400)]
        assert 1 < gains[0] < gains[1] < gains[2] and gains[2] > 2.5


@pytest.mark.slow
def test_few_samples_make_a_real_file_no_worse():
    model, program, white = TestFewSamples.MODEL, TestFewSamples.PROGRAM, TestFewSamples.WHITE
    lowered = lower_quantized(program, [(row,) for row in white[:4].split(1)], qlinear="8da4w")
    actual = torch.cat(list(map(Runner(lowered), white[100:].split(1))))
    assert relative_error(actual, model(white[100:])) < 1.03 * rounded_error(
        model, program, None, white[100:]
    )
    with pytest.raises(AssertionError, match="measured on one sample.*at least 8"):
        assert_within_budget(lowered, error=1)
    with pytest.raises(AssertionError, match="measured on random input"):
        assert_within_budget(lowered, error=1, loss=measure_loss(lowered, program))
    two = [(white[9:10],), (white[10:11],)]
    assert_within_budget(lowered, error=1, loss=measure_loss(lowered, program, two))


@pytest.mark.slow
def test_state_that_is_shared_by_name_is_no_loss():
    forwards = {
        "forward": lambda m, x: m.fc(x) + m.total,
        "add": lambda m, x: m.total.add_(m.fc(x).sum(0)) * 1,
    }
    methods = {
        name: export(module(forward, fc=linear(), total=torch.zeros(64)), ROWS[0])
        for name, forward in forwards.items()
    }
    samples = dict.fromkeys(methods, ROWS)
    with pytest.warns(SharedStateWarning):
        lowered = lower_quantized(methods, samples, qlinear="8da8w", share_state=True)
    assert 0 < lowered.report.loss.error < 0.02


class Named(nn.Module):
    def forward(self, x, parts, *, y, z):
        return x + parts["a"] - parts["b"] + y * z


X, A, B, Y, Z = torch.arange(10.0).view(5, 2)


@pytest.mark.version_independent
class TestForms:
    PROGRAM = torch.export.export(Named(), (X, {"a": A, "b": B}), {"y": Y, "z": Z})

    @parameterized.expand(
        [
            ("flat", (X, A, B, Y, Z)),
            ("inner dict", (X, {"b": B, "a": A}, Y, Z)),
            ("keywords", (X, {"a": A, "b": B}, {"z": Z, "y": Y})),
            ("args and kwargs", ((X, {"b": B, "a": A}), {"z": Z, "y": Y})),
            ("all by name", {"z": Z, "parts": {"b": B, "a": A}, "y": Y, "x": X}),
            ("any mapping", UserDict(z=Z, y=Y, parts=UserDict(b=B, a=A), x=X)),
            ("numpy", (X.numpy(), A.numpy().astype(">f4"), B.flip(0).numpy()[::-1], Y, Z)),
        ]
    )
    def test_each_gives_the_same_inputs(self, _, call):
        (found,) = given_rounds({"forward": self.PROGRAM}, iter([call]))
        assert torch.equal(torch.stack(found["forward"]), torch.stack([X, A, B, Y, Z]))

    @parameterized.expand(
        [
            ([(X, {"a": A, "c": B}, Y, Z)], r"keys \['a', 'c'\], where .* takes \['a', 'b'\]"),
            ([{"x": X, "a": A, "b": B, "y": Y, "z": Z}], r"takes \['x', 'parts', 'y', 'z'\]"),
            ([(X, A, {"b": B}, Y, Z)], "takes no dict"),
            ([(np.zeros(2), A, B, Y, Z)], "input 0 of sample 1 is torch.float64"),
            ([(np.array(["a", "b"]), A, B, Y, Z)], "NumPy's <U1"),
            (np.zeros((4, 2)), "samples are a ndarray"),
            (itertools.repeat((X, A, B, Y, Z)), "did not end"),
        ]
    )
    def test_refused_by_name(self, samples, cause):
        with pytest.raises(UncloneError, match=cause):
            given_rounds({"forward": self.PROGRAM}, samples)


def with_infinity(position):
    samples = [(x.clone(),) for (x,) in ROWS]
    samples[position][0][3, 5] = torch.inf
    return samples


@pytest.mark.slow
class TestNotFinite:
    @parameterized.expand(
        [
            (function, position, flags)
            for function, position in ((torch.neg, 1), (torch.tanh, 1), (torch.tanh, 7))
            for flags in ({"qlinear": "8da4w"}, {"quantize": "int8"})
        ]
    )
    def test_an_infinite_sample_is_named(self, function, position, flags):
        model = module(lambda m, x: function(m.fc(x)), fc=linear())
        with pytest.raises(UncloneError, match=rf"(?s)(?=.*infinit).*sample {position + 1}\b"):
            lower_quantized(export(model, ROWS[0]), with_infinity(position), **flags)

    def test_a_mask_may_be_infinite(self):
        model = module(lambda m, x, mask: m.fc(x) + mask, fc=linear())
        mask = torch.zeros(64).masked_fill(torch.arange(64) > 40, -torch.inf)
        samples = [(x, mask) for (x,) in ROWS]
        lowered = lower_quantized(export(model, samples[0]), samples, qlinear="8da8w")
        assert 0 < lowered.report.loss.error < 0.02

    def test_a_float_model_that_gives_nan(self):
        model = module(lambda m, x: m.fc(x).log(), fc=linear())
        with pytest.raises(UncloneError, match="fails on sample 1: its result has NaN"):
            lower_quantized(export(model, ROWS[0]), ROWS, qlinear="8da8w")

    @parameterized.expand([("calibration", 2), ("held out", 7)])
    def test_a_file_that_gives_nan(self, _, position):
        fc = linear()
        (odd,) = ROWS[position]
        # On one sample, any rounding takes the root of a negative number.
        edge = fc(odd) - 1e-4

        def forward(m, x):
            return (m.fc(x) - m.edge).where(x[0, 0] == m.mark, 1).sqrt()

        model = module(forward, fc=fc, edge=edge, mark=odd[0, 0].clone())
        with pytest.raises(UncloneError, match=f"file gives NaN .* sample {position + 1},"):
            lower_quantized(export(model, ROWS[0]), ROWS, qlinear="8da4w")

    def test_a_file_that_overflows_float16(self):
        model, calls = module(lambda m, x: x * x), [(torch.ones(4),), (torch.full((4,), 300.0),)]
        lowered = lower(export(model, (calls[0][0].half(),)))
        with pytest.raises(UncloneError, match="NaN or infinity on given sample 2"):
            measure_loss(lowered, export(model, calls[0]), calls)


class _Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("not enough memory")


def overwrites_its_state(m, x):
    y = m.fc(x) * m.gain
    m.gain.add_(0.01)
    return y


def overwrites_a_part(m, x):
    y = m.fc(x)
    y.chunk(2, 1)[0].mul_(2)
    return y


def twice(m, x):
    def step(count, y):
        return count + 1, y.sin()

    return torch.while_loop(lambda count, y: count < 2, step, (torch.tensor(0), m.fc(x)))[1]


# Each with the same in plain operators.
BODIES = {
    "cond": (
        lambda m, x: torch.cond(x.abs().sum() > 0, lambda y: y.sin(), lambda y: -y, (m.fc(x),)),
        lambda m, x: m.fc(x).sin(),
    ),
    "inside": (
        lambda m, x: torch.cond(x.abs().sum() > 0, lambda y: m.fc(y), lambda y: -y, (x,)),
        lambda m, x: m.fc(x),
    ),
    "while_loop": (twice, lambda m, x: m.fc(x).sin().sin()),
    "scan": (
        lambda m, x: scan(lambda sum, row: (sum + row, sum + row), torch.zeros(64), m.fc(x))[1],
        lambda m, x: m.fc(x).cumsum(0),
    ),
    "map": (lambda m, x: map_rows(lambda row: row.sin(), m.fc(x)), lambda m, x: m.fc(x).sin()),
}


def costs_of(forward, change=lambda work: None):
    model = module(forward, fc=linear(), gain=torch.ones(64))
    (layer,), work = prepared(export(model, ROWS[0]), ROWS)
    change(work)
    changes = {layer: [Change(lambda: layer.weight * 1.01, None)]}
    return sensitivity.costs(work, work.calibration, changes, lambda _: None).get(layer)


class TestGradients:
    @parameterized.expand(
        [
            (
                "a result",
                lambda m, x: m.fc(x).sigmoid().mul_(2),
                lambda m, x: m.fc(x).sigmoid() * 2,
            ),
            ("a part", overwrites_a_part, lambda m, x: m.fc(x) * (1 + (torch.arange(64) < 32))),
            ("out", lambda m, x: torch.neg(m.fc(x), out=x * 0), lambda m, x: -m.fc(x)),
            ("state", overwrites_its_state, lambda m, x: m.fc(x) * m.gain),
        ]
    )
    def test_they_pass_what_is_overwritten(self, _, in_place, plain):
        assert costs_of(in_place) == pytest.approx(costs_of(plain), rel=1e-3)

    @parameterized.expand(
        [
            ("no derivative", lambda m, x: torch.special.zeta(m.fc(x).abs() + 2, 1)),
            ("NaN", lambda m, x: (m.fc(x) * 0).sqrt() + x),
        ]
    )
    def test_without_one_a_layer_does_not_look_free(self, _, forward):
        assert costs_of(forward) is None

    def test_any_other_failure_stops_the_run(self):
        def break_it(work):
            model = work.float_model()
            work.float_model = lambda: lambda sample: [_Failing.apply(*model(sample))]

        with pytest.raises(UncloneError, match="computing them fails: not enough memory"):
            costs_of(lambda m, x: m.fc(x), break_it)

    @parameterized.expand([(kind,) for kind in BODIES])
    def test_they_pass_a_branch_or_a_loop(self, kind):
        forward, plain = BODIES[kind]
        assert costs_of(forward) == pytest.approx(costs_of(plain), rel=1e-3)
