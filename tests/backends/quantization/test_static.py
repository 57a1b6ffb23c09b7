"""Static int8: where it rounds, with which ranges, and what it leaves out."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import calls, decisions, export, instructions, module, xnnpack_nodes, xnnpack_operators
from parameterized import parameterized
from quantizable import (
    assert_near,
    correlated,
    image_calls,
    precisions,
    relative_error,
    seeded,
    token_calls,
)
from torch import nn
from torch.export import Dim

from unclone.backends import Runner, UncloneError, lower, lower_quantized, measure_loss
from unclone.backends.quantization import equalizing, ranges, relaxing
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.calibrating import _rows
from unclone.backends.quantization.layers import find_layers
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.static import Activations

pytestmark = pytest.mark.slow

IMAGES = image_calls(12)
ANY_BATCH = [{0: Dim("batch", min=1, max=8)}]


def all_static():
    return mock.patch.dict(relaxing._AIMS, snr=(torch.inf, torch.inf))


def conv(inputs=8, outputs=8, taps=3, **others):
    return nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **others)


def norm(channels=8, kind=nn.BatchNorm2d):
    made = kind(channels)
    for tensor in (made.running_var, made.running_mean, made.weight.data, made.bias.data):
        tensor.uniform_(0.3, 1.5)
    return made


def network(forward, **makers):
    """`m.a` and `m.z` are its first and its last layer."""
    makers = {"a": lambda: conv(3), "b": conv, "z": conv} | makers
    return seeded(lambda: module(forward, **{name: make() for name, make in makers.items()}))


def residual(m, x):
    x = m.a(x).relu()
    return m.z((x + m.b(x)).relu())


def in_place(m, x):
    x = m.n(m.a(x)).relu_()
    y = m.b(x)
    y += x
    return m.z(F.dropout(F.max_pool2d(y, 2), training=False))


def scaled(m, x):
    x = m.a(x)
    return m.z(x + m.b(x) * 0.2 + x * m.gain)


def with_state(m, x):
    y = m.a(x)
    m.total.add_(y.mean(0))
    return m.z(y + 0.1 * m.total)


def classifier(m, x):
    return m.z(m.n(m.b(F.adaptive_avg_pool2d(m.a(x).relu(), 1).flatten(1))).relu())


def as_a_sequence(m, x):
    return m.z(m.n(m.a(x.flatten(2))).relu())


# With how many times a value goes into integers or out of them.
NETWORKS = {
    "residual": (network(residual), 2),
    "in place": (network(in_place, n=norm), 2),
    "numbers and constants": (network(scaled, gain=lambda: torch.rand(8, 1, 1)), 2),
    "joined": (
        network(lambda m, x: m.z(torch.cat([y := m.a(x), m.b(y)], 1)), z=lambda: conv(16)),
        2,
    ),
    "relu6": (network(lambda m, x: m.z(F.relu6(m.b(m.a(x) * 8))), b=lambda: conv(groups=8)), 2),
    "transposed": (
        network(
            lambda m, x: m.z(m.n(m.b(m.a(x)))), b=lambda: nn.ConvTranspose2d(8, 8, 2, 2), n=norm
        ),
        2,
    ),
    "weight norm": (
        network(lambda m, x: m.z(m.a(x)), z=lambda: nn.utils.parametrizations.weight_norm(conv())),
        2,
    ),
    "one layer twice": (network(lambda m, x: m.z(m.b(m.b(m.a(x)).relu()))), 2),
    "an average": (
        network(
            classifier,
            b=lambda: nn.Linear(8, 8),
            n=lambda: norm(8, nn.BatchNorm1d),
            z=lambda: nn.Linear(8, 5),
        ),
        4,
    ),
    "one axis": (
        network(
            as_a_sequence,
            a=lambda: nn.Conv1d(3, 8, 3, dilation=2),
            n=lambda: norm(8, nn.BatchNorm1d),
            z=lambda: nn.Conv1d(8, 4, 4, 2),
        ),
        2,
    ),
    "state": (network(with_state, total=lambda: torch.ones(8, 8, 8)), 5),
}


@parameterized.expand(NETWORKS)
@all_static()
def test_a_network_stays_in_integers_and_near_the_float_model(name):
    model, converts = NETWORKS[name]
    program = export(model, IMAGES[0], ANY_BATCH)
    before = str(program), copy.deepcopy(program.state_dict)
    lowered = lower_quantized(program, IMAGES, quantize="int8")
    assert set(precisions(lowered).values()) == {"8a8w"}
    assert sum(nodes.count("XNNConvert") for nodes in xnnpack_nodes(lowered)) <= converts
    assert not {"convolution", "addmm", "quantize_per_tensor"} & set(instructions(lowered))
    (x,) = IMAGES[-1]
    assert_near(lowered, model, [(x,), (x[:1],), (x.repeat(4, 1, 1, 1),)], 0.03)
    assert str(program) == before[0]
    torch.testing.assert_close(dict(program.state_dict), dict(before[1]), rtol=0, atol=0)


def prepared(model, samples=IMAGES):
    methods = {"forward": export(model, samples[0])}
    workload = workloads.of_programs(methods, samples, "snr", calibrates=True)
    roles = "convolution", "linear"
    return Activations(methods, roles, Quantization(quantize="int8"), workload, lambda _: None)


def uneven(model):
    """One channel of `a` is a hundred times the others, and all that read it make up for that."""
    model = copy.deepcopy(model)
    model.a.weight[0] *= 100
    model.a.bias[0] *= 100
    model.z.weight[:, 0] /= 100
    return model


def between(function):
    return uneven(network(lambda m, x: m.z(function(m.a(x)))))


@parameterized.expand(
    [
        ("relu", between(F.relu), True),
        ("leaky relu", between(F.leaky_relu), True),
        ("pool", between(lambda x: F.max_pool2d(x.relu(), 2)), True),
        ("upsampling", between(lambda x: F.interpolate(x, scale_factor=2)), True),
        ("mean of positions", between(lambda x: x.mean((2, 3), keepdim=True)), True),
        ("residual stream", uneven(network(residual)), True),
        ("relu6", between(F.relu6), False),
        ("a number added", between(lambda x: x + 1), False),
        ("a square", between(lambda x: x * x), False),
        ("mean of channels", between(lambda x: x + x.mean(1, keepdim=True)), False),
        ("mean of the batch", between(lambda x: x + x.mean(0)), False),
        ("channels moved", between(lambda x: x.transpose(1, 2)), False),
        ("channels mixed by a view", between(lambda x: x.view(1, 16, 8, 8)[:, :8]), False),
        ("also returned", uneven(network(lambda m, x: (m.z(y := m.a(x)), y))), False),
    ]
)
def test_channels_are_equalized_only_where_no_float_result_changes(_, model, is_equalized):
    activations = prepared(model)
    (first,) = (layer.weight for layer in activations.layers if layer.name == "a")
    assert torch.equal(first, model.a.weight) != is_equalized
    actual, expected = activations.methods["forward"].module()(*IMAGES[0]), model(*IMAGES[0])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@parameterized.expand(NETWORKS)
def test_preparing_changes_no_float_result(name):
    model = NETWORKS[name][0]
    actual = prepared(model).methods["forward"].module()(*IMAGES[0])
    torch.testing.assert_close(actual, copy.deepcopy(model)(*IMAGES[0]), rtol=1e-4, atol=1e-5)


def error_of(model, samples=IMAGES, **flags):
    return lower_quantized(export(model, samples[0]), samples, **flags).report.loss.error


@all_static()
def test_equal_channels_lose_less(monkeypatch):
    equal = error_of(between(F.relu), quantize="int8")
    monkeypatch.setattr(equalizing, "_POWER", 0)
    assert equal < error_of(between(F.relu), quantize="int8") / 3


@parameterized.expand([("no effect", 0.0, 2, 40), ("an effect", 1e3, 99, 110)])
def test_a_range_covers_an_outlier_only_if_it_has(_, effect, least, most):
    histogram, values = ranges.Histogram(), torch.rand(1_000_000, requires_grad=True)
    values.data[0], gradient = 100, torch.ones(len(values))
    gradient[0] = effect
    histogram.add(values).backward(gradient)
    grid, error = ranges.best_grid([histogram])
    assert least < 255 * grid.scale < most + 50 * (not effect) and grid.zero_point == -128 and error


@parameterized.expand(
    [
        (lambda: nn.Conv2d(3, 4, 3, padding=1), (2, 3, 5, 6)),
        (lambda: nn.Conv2d(3, 4, (1, 3), padding=(0, 2), dilation=2), (3, 5, 6)),
        (lambda: nn.Conv1d(3, 4, 4, padding="same"), (2, 3, 9)),
    ]
)
def test_gptq_sees_a_convolutions_patches(make, shape):
    model, x = seeded(make), torch.randn(shape)
    (layer,) = find_layers({"forward": export(model, (x,))})
    results = _rows(layer, x, None, torch.Generator()) @ layer.weight.flatten(1).T + model.bias
    torch.testing.assert_close(results.flatten().sort().values, model(x).flatten().sort().values)


def silenced(bias):
    model = network(lambda m, x: m.z(m.n(m.a(x)).tanh()), n=norm)
    model.n.weight[0], model.n.bias[0] = 1e-12, bias
    return model


def without_a_branch():
    model = copy.deepcopy(NETWORKS["residual"][0])
    model.b.weight *= 1e-7
    model.b.bias *= 1e-7
    return model


def dead():
    model = network(lambda m, x: m.z(m.a(x).relu()))
    model.a.bias -= 100
    return model


def sized(factor):
    model = network(lambda m, x: m.z(m.a(x * factor)) / factor)
    model.a.bias *= factor
    model.z.bias *= factor
    return model


@parameterized.expand(
    [
        ("a channel that is only its bias", silenced(0.5)),
        ("a channel of zeros", silenced(0.0)),
        ("a branch that adds next to nothing", without_a_branch()),
        ("a layer that never fires", dead()),
        ("tiny values", sized(1e-8)),
        ("huge values", sized(1e8)),
    ]
)
@all_static()
def test_scales_far_apart(_, model):
    lowered = lower_quantized(export(model, IMAGES[0]), IMAGES, quantize="int8")
    assert_near(lowered, model, IMAGES[-2:], 0.03)


@parameterized.expand([("plain input", False), ("channels-last input", True)])
def test_channels_last_weights(_, is_input_too):
    def forward(m, x):
        return m.z(m.a(x).relu()).permute(0, 2, 3, 1).view(len(x), -1)

    model = network(forward).to(memory_format=torch.channels_last)
    order = torch.channels_last if is_input_too else torch.contiguous_format
    samples = [(x.contiguous(memory_format=order),) for (x,) in IMAGES]
    lowered = lower_quantized(export(model, samples[0]), samples, quantize="int8")
    assert precisions(lowered) == {"a": "8a8w", "z": "8a8w"}
    assert_near(lowered, model, samples[-2:], 0.03)


@parameterized.expand([(2,), (24,)])
def test_a_recurrent_layer_is_quantized_in_each_call(steps):
    model = network(
        lambda m, x: m.z(m.b(m.a(x).transpose(1, 2))[0].transpose(1, 2)),
        a=lambda: nn.Conv1d(3, 64, 1),
        b=lambda: nn.LSTM(64, 64, batch_first=True),
        z=lambda: nn.Conv1d(64, 4, 1),
    )
    samples = calls((1, 3, steps), count=12)
    lowered = lower_quantized(export(model, samples[0]), samples, quantize="int8")
    assert [layer.precision for layer in lowered.report.loss.layers].count("8da8w") == 2
    assert len(lowered.buffer) < 2 * sum(weight.numel() for weight in model.parameters())
    assert_near(lowered, model, samples[:2], 0.05)


@parameterized.expand([(True, []), (False, [0])])
@all_static()
def test_only_a_returned_clone_stays_out_of_a_donated_input(is_cloned, inside):
    model = network(lambda m, x: m.b(x).flip(1).clone() if is_cloned else m.b(x).flip(1))
    samples = calls((1, 8, 6, 6), count=8)
    lowered = lower_quantized(export(model, samples[0]), samples, quantize="int8", donate=[0])
    assert lowered.report.donations[0].outputs == inside
    assert_near(lowered, model, samples[:2], 0.05, torch.clone)


def test_a_returned_constant_beside_a_dynamic_size():
    model = network(lambda m, x: (m.a(x), m.a.bias.repeat(2)))
    program = torch.export.export(model, IMAGES[0], dynamic_shapes=ANY_BATCH)
    runner = Runner(lower_quantized(program, IMAGES, quantize="int8"))
    for (x,) in IMAGES[:2]:
        assert torch.equal(runner(x[:1])[1], model(x)[1])


class TestWhatLosesMost:
    """The small layer `a` has an outlier that no scale of channels can tame."""

    MODEL = uneven(
        network(
            lambda m, x: m.z(m.a(x).tanh()) + m.c(m.b(x)),
            b=lambda: conv(3, 64),
            c=lambda: conv(64, 64),
            z=lambda: conv(8, 64, 1),
        )
    )
    PROGRAM = export(MODEL, IMAGES[0])

    def test_stays_in_float_and_the_report_says_what_that_costs(self):
        lowered = lower_quantized(self.PROGRAM, IMAGES, quantize="int8")
        assert "a" not in precisions(lowered) and precisions(lowered)["c"] == "8a8w"
        (note,) = (note for note in lowered.report.loss.notes if "in float" in note)
        assert "their bytes by +2%" in note
        assert_near(lowered, self.MODEL, IMAGES[-2:], 0.03)
        with all_static():
            assert error_of(self.MODEL, quantize="int8") > 1.5 * lowered.report.loss.error

    @parameterized.expand([(0.5, 4), (0.02, 3), (1e-5, 0)])
    def test_a_largest_error_gets_the_fastest_plan_within_it(self, limit, static):
        lowered = lower_quantized(self.PROGRAM, IMAGES, quantize="int8", max_error=limit)
        assert len(precisions(lowered)) == static
        assert relative_error(Runner(lowered)(*IMAGES[-1]), self.MODEL(*IMAGES[-1])) < 1.2 * limit

    @parameterized.expand([("xnnpack", "8da8w"), ("portable", None)])
    def test_a_linear_is_quantized_in_each_call_where_it_can_be(self, backend, precision):
        rows = [(x * 10 ** torch.linspace(-2, 1, len(x))[:, None],) for (x,) in correlated(12)]
        model = network(
            lambda m, x: m.z(F.layer_norm(m.a(x), [64])),
            a=lambda: nn.Linear(64, 64, bias=False),
            z=lambda: nn.Linear(64, 64),
        )
        lowered = lower_quantized(export(model, rows[0]), rows, quantize="int8", backend=backend)
        assert precisions(lowered).get("a") == precision
        assert_near(lowered, model, rows[-2:], 0.03)

    def test_a_linear_takes_floats_if_an_outlier_spoils_each_row(self):
        rows = [(x.index_fill(1, torch.tensor(0), 3000.0),) for (x,) in correlated(12)]
        model = network(lambda m, x: m.a(x), a=lambda: nn.Linear(64, 64))
        model.a.weight.data[:, 0] = 0
        lowered = lower_quantized(export(model, rows[0]), rows, quantize="int8")
        assert precisions(lowered) == {"a": "8w"}
        assert "1 with only their weights in int8" in lowered.report.loss.notes[-1]
        assert_near(lowered, model, rows[-2:], 0.03)


class TestTargetSize:
    MODEL = network(
        lambda m, x: m.z(m.b(m.a(x).relu()).relu().mean((2, 3))),
        a=lambda: conv(3, 64),
        b=lambda: conv(64, 128),
        z=lambda: nn.Linear(128, 64),
    )
    PROGRAM = export(MODEL, IMAGES[0])

    @parameterized.expand([(0.45, "8a8w"), (1.2, None)])
    def test_covers_convolutions(self, share, precision):
        target = int(share * len(lower(self.PROGRAM).buffer))
        lowered = lower_quantized(self.PROGRAM, IMAGES, target_size=target)
        assert len(lowered.buffer) <= target and precisions(lowered).get("b") == precision
        assert_near(lowered, self.MODEL, IMAGES[-2:], 0.03)

    def test_but_not_without_samples(self):
        with pytest.raises(UncloneError, match="In int8 they need .* --samples"):
            lower_quantized(self.PROGRAM, target_size=150_000)
        lowered = lower_quantized(self.PROGRAM, target_size=330_000)
        assert any("--target-size with samples" in d.reason for d in decisions(lowered, "declined"))


def three_times(step, x):
    start = torch.zeros((), dtype=torch.int64), x
    return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, step(x)), start)[1]


class TestBodies:
    @parameterized.expand([({"qlinear": "8da8w"},), ({"quantize": "int8"},)])
    def test_a_linear_in_a_while_loop(self, flags):
        model = network(
            lambda m, x: three_times(lambda x: m.b(x).tanh(), x), b=lambda: nn.Linear(64, 64)
        )
        rows = correlated(8)
        lowered = lower_quantized(program := export(model, rows[0]), rows, **flags)
        assert list(precisions(lowered).values()) == ["8da8w"]
        assert len(lowered.buffer) < len(lower(program).buffer) - 2 * 64 * 64
        assert_near(lowered, model, rows[:2], 0.05)

    @parameterized.expand([("8w", None), ("4w", None), ("8w", 16)])
    def test_an_embedding_in_a_loop(self, scheme, group):
        def forward(m, tokens):
            return three_times(lambda x: x / 2 + m.b(tokens), torch.zeros(*tokens.shape, 64))

        model, tokens = network(forward, b=lambda: nn.Embedding(1024, 64)), token_calls(8)
        lowered = lower_quantized(
            export(model, tokens[0]), tokens, qembedding=scheme, qembedding_group_size=group
        )
        assert len(lowered.buffer) < 0.4 * model.b.weight.nbytes
        assert_near(lowered, model, tokens[:2], 0.02)

    @parameterized.expand([("loop", 2), ("both branches", 2), ("one branch", 1)])
    @all_static()
    def test_convolutions_that_the_samples_reach(self, name, count):
        def forward(m, x):
            if name == "loop":
                return three_times(lambda x: m.z((x + m.b(x) * 0.5).relu()), x)
            return torch.cond(x[0, 0, 0, 0] > 0, lambda x: m.b(x).relu(), lambda x: m.z(x), (x,))

        model, samples = network(forward), calls((1, 8, 6, 6), count=16)
        for number, (x,) in enumerate(samples):
            x[0, 0, 0, 0] = 1 if number % 2 or name == "one branch" else -1
        lowered = lower_quantized(export(model, samples[0]), samples, quantize="int8")
        layers = [one for one in xnnpack_operators(lowered) if "Conv2d" in one.kind]
        assert sum(one.result.dtype == "qint8" for one in layers) == count
        is_declined = any("no sample shows" in x.reason for x in decisions(lowered, "declined"))
        assert is_declined == (count == 1)
        assert_near(lowered, model, [samples[0], (-samples[0][0],)], 0.08)


class TestLabels:
    MODEL, ROWS = seeded(lambda: nn.Linear(64, 5)), correlated(8)
    PROGRAM = export(MODEL, ROWS[0])

    def test_give_the_accuracy_of_the_file_and_of_the_float_model(self):
        labels = [self.MODEL(x).argmax(1) for (x,) in self.ROWS]
        labels[-1] = (labels[-1] + 1) % 5
        lowered = lower_quantized(
            self.PROGRAM, self.ROWS, quantize="int8", measure="top1", labels=labels
        )
        right = [Runner(lowered)(*x).argmax(1) == y for x, y in zip(self.ROWS, labels, strict=True)]
        assert lowered.report.loss.figures["float_accuracy"] == 0.5
        assert lowered.report.loss.figures["accuracy"] == torch.cat(right[-2:]).double().mean()
        loss = measure_loss(lowered, self.PROGRAM, self.ROWS, measure="top1", labels=labels)
        assert loss.figures["float_accuracy"] == 7 / 8

    @parameterized.expand(
        [
            ([0] * 7, "top1", "each of the 8 samples"),
            (["cat"] * 8, "top1", "the number of a class"),
            ([0] * 8, "snr", "the measure top1 or kl"),
            ([0] * 8, "top1", "its result needs"),
            ([[5] * len(ROWS[0][0])] * 8, "top1", "from 0 to 4"),
        ]
    )
    def test_that_do_not_fit(self, labels, measure, cause):
        with pytest.raises(UncloneError, match=cause):
            measure_loss(
                lower(self.PROGRAM), self.PROGRAM, self.ROWS, measure=measure, labels=labels
            )

    @parameterized.expand(
        [("top1", 100, "10 points"), ("top1", 400, None), ("snr", 7, "figures"), ("snr", 8, None)]
    )
    def test_too_few_samples_are_pointed_out(self, measure, count, doubt):
        samples = calls((1, 64), count=count)
        program = export(self.MODEL, samples[0])
        notes = measure_loss(lower(program), program, samples, measure=measure).notes
        assert [doubt in note for note in notes] == [True] * bool(doubt)
