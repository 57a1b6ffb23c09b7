"""`lower_quantized`: files that run on the real runtime, against the float module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import decisions, export, instructions, module, xnnpack_nodes, xnnpack_operators
from parameterized import parameterized
from quantizable import (
    Branches,
    Tied,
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

from unclone.backends import QuantizationWarning, Runner, UncloneError, lower_quantized
from unclone.backends.quantization import weights
from unclone.backends.quantization.layers import find_layers
from unclone.fx_passes import recurrent_loops

pytestmark = pytest.mark.slow

ROWS = correlated(8)
ANY_ROWS = [{0: Dim("rows", min=1, max=64)}]


def spellings(m, x):
    y = torch.addmm(m.bias, x, m.first) + torch.addmm(x, x, m.second.t())
    return F.linear(y @ m.second, m.first.flip(0)) + F.linear(x[0], m.first, m.bias)


def with_state(m, x):
    m.total.add_(m.fc(x).mean(0))
    return m.fc(x + m.total)


def weights_of(*names):
    torch.manual_seed(0)
    return {name: nn.Parameter(torch.randn(64, 64) / 8) for name in names}


SPELLINGS = module(spellings, **weights_of("first", "second"), bias=torch.ones(64))
STATEFUL = module(with_state, fc=seeded(lambda: nn.Linear(64, 64)), total=torch.ones(64))


@parameterized.expand(
    [
        ("spellings", SPELLINGS, {"qlinear": "8da8w"}, 0.03),
        ("state", STATEFUL, {"qlinear": "8da4w"}, 0.06),
        ("static state", STATEFUL, {"quantize": "int8"}, 0.1),
        ("float16", copy.deepcopy(STATEFUL).half(), {"qlinear": "8da4w"}, 0.06),
    ]
)
def test_with_dynamic_sizes_it_stays_near_the_float_model(_, model, flags, limit):
    calls = [(x.to(next(model.parameters()).dtype),) for (x,) in ROWS]
    program = export(model, calls[0], ANY_ROWS)
    before = str(program), copy.deepcopy(program.state_dict)
    lowered = lower_quantized(program, calls, **flags)
    assert_near(lowered, model, [calls[-1], (calls[0][0][:1],), (calls[1][0].repeat(4, 1),)], limit)
    assert 0 < lowered.report.loss.error < limit
    assert {"addmm", "mm"}.isdisjoint(instructions(lowered))
    assert all(name.startswith("8") for name in precisions(lowered).values())
    assert str(program) == before[0]
    torch.testing.assert_close(dict(program.state_dict), dict(before[1]), rtol=0, atol=0)


def test_samples_make_the_file_better():
    model = seeded(Branches)
    program = export(model, ROWS[0])
    (x,) = ROWS[-1]
    fitted, plain = (Runner(lower_quantized(program, s, qlinear="8da4w"))(x) for s in (ROWS, None))
    assert relative_error(fitted, model(x)) < relative_error(plain, model(x)) / 2


def test_weights_alone_come_with_a_warning():
    model = seeded(Branches)
    with pytest.warns(QuantizationWarning, match="slower than the float model"):
        lowered = lower_quantized(export(model, ROWS[0]), qlinear="8w", backend="portable")
    assert_near(lowered, model, ROWS[:2], 0.01)


@parameterized.expand([("8w", "8da8w", 1.35), ("4w", "8da4w/32", 1.6)])
def test_a_tied_table_in_8_bits_is_stored_once(table, head, bytes_per_weight):
    model, calls = seeded(Tied), token_calls(8)
    lowered = lower_quantized(export(model, calls[0]), calls, qlinear="8da4w", qembedding=table)
    assert precisions(lowered)["head"] == head and precisions(lowered)["mix"] == "8da4w/32"
    assert len(lowered.buffer) < bytes_per_weight * model.head.weight.numel()
    assert_near(lowered, model, calls[:2], 0.2)


def test_layers_are_kept_by_name():
    program = export(seeded(Branches), ROWS[0])
    lowered = lower_quantized(program, qlinear="8da4w", keep_float=["l*d"], keep_8bit="faint")
    assert precisions(lowered) == {"quiet": "8da4w/32", "faint": "8da8w"}


class TestWhatIsALayer:
    def test_not_a_weight_that_any_method_writes(self):
        reader = module(
            lambda m, x: F.linear(x, m.fast) @ m.fixed, fast=torch.eye(64), fixed=ROWS[0][0].T
        )
        writer = module(lambda m, x: m.fast.add_(x.T @ x).sum(), fast=torch.eye(64))
        methods = {"forward": export(reader, ROWS[0]), "learn": export(writer, ROWS[0])}
        assert [tuple(layer.weight.shape) for layer in find_layers(methods)] == [(16, 64)]
        assert len(find_layers({"forward": methods["forward"]})) == 2

    def test_not_a_layer_with_one_input(self):
        assert find_layers({"forward": export(nn.Linear(1, 8), (torch.ones(3, 1),))}) == []

    def test_not_a_scaled_product(self):
        model = module(lambda m, x: torch.addmm(x, x, m.first, alpha=2), **weights_of("first"))
        assert find_layers({"forward": export(model, ROWS[0])}) == []

    def test_one_weight_in_two_methods_is_stored_once(self):
        model = seeded(Branches)
        methods = {"forward": export(model, ROWS[0]), "one": export(model.loud, (ROWS[0][0][:1],))}
        samples = {"forward": ROWS, "one": [(x[:1],) for (x,) in ROWS]}
        lowered = lower_quantized(methods, samples, qlinear="8da8w")
        (x,) = samples["one"][0]
        assert relative_error(Runner(lowered).run("one", x), model.loud(x)) < 0.02
        assert len(lowered.buffer) < 4 * model.loud.weight.numel()

    @parameterized.expand([("8da8w", 0.03), ("8da4w", 0.2)])
    def test_a_layer_whose_rows_depend_on_data(self, scheme, limit):
        def forward(m, x, count):
            return m.inner(x[torch.arange(16) < count]).sum(0) + m.outer(x)

        model = module(forward, inner=nn.Linear(64, 64), outer=nn.Linear(64, 64))
        calls = [
            (x, torch.tensor(n)) for (x,), n in zip(ROWS, (5, 0, 1, 16, 0, 2, 9, 3), strict=True)
        ]
        lowered = lower_quantized(export(model, calls[0]), calls, qlinear=scheme)
        assert precisions(lowered)["inner"].startswith(scheme)
        assert_near(lowered, model, calls, limit)

    @parameterized.expand([("branch", False), ("branch_in_a_branch", True)])
    def test_a_layer_in_a_body_unless_that_is_nested(self, _, is_nested):
        def forward(m, tokens):
            def inner(x):
                if is_nested:
                    return torch.cond(x.sum() > 0, lambda x: m.inner(x), lambda x: x * 3, (x,))
                return m.inner(x)

            return torch.cond(
                tokens.sum() % 2 > 0, inner, lambda x: x * 2, (m.outer(m.table(tokens)),)
            )

        layers = {"inner": nn.Linear(64, 64), "outer": nn.Linear(64, 64)}
        model, calls = module(forward, table=nn.Embedding(1024, 64), **layers), token_calls(8)
        lowered = lower_quantized(export(model, calls[0]), calls, qlinear="8da8w", qembedding="8w")
        is_declined = any("outermost" in one.reason for one in decisions(lowered, "declined"))
        in_int8 = [one for one in xnnpack_operators(lowered) if one.result.dtype == "qdint8"]
        assert is_declined == is_nested and len(in_int8) == 2 - is_nested
        assert_near(lowered, model, calls, 0.03)


class TestRecurrentLayers:
    @parameterized.expand(
        [
            ("lstm", lambda: nn.LSTM(64, 64, 2), False, {"qlinear": "8da8w"}, 0.02),
            ("gru", lambda: nn.GRU(64, 64, bidirectional=True), True, {"qlinear": "8da4w"}, 0.12),
            ("for_a_size", lambda: nn.LSTM(64, 64), False, {"target_size": 70_000}, 0.12),
        ]
    )
    @pytest.mark.long
    def test_they_are_quantized_inside_their_loop(self, _, make, is_dynamic, flags, limit):
        model = module(lambda m, x: m.layer(x[:, None] / 3)[0], layer=seeded(make))
        lengths = [16, 9, 30, 12] * 2 if is_dynamic else [16] * 8
        samples = [correlated(8, rows)[at] for at, rows in enumerate(lengths)]
        with recurrent_loops():
            program = export(model, samples[0], is_dynamic and [{0: Dim("steps", min=2, max=30)}])
        lowered = lower_quantized(program, samples, **flags)
        weights = [weight for weight in model.parameters() if weight.dim() == 2]
        assert "jump_false" in instructions(lowered)
        assert len(lowered.buffer) < 0.55 * sum(weight.nbytes for weight in weights)
        assert len(lowered.report.loss.layers) == len(weights)
        assert 0 < lowered.report.loss.error < limit
        assert_near(lowered, model, samples[:3], limit)


class TestTargetSize:
    PROGRAM = export(seeded(Branches), ROWS[0])

    def test_the_bits_go_to_the_layer_that_matters(self):
        lowered = lower_quantized(self.PROGRAM, ROWS, target_size=52_000)
        assert len(lowered.buffer) <= 52_000
        chosen = precisions(lowered)
        assert chosen["loud"] == "8da8w" and chosen["faint"].startswith("8da4w")

    def test_too_small_a_size_names_one_that_works(self):
        with pytest.raises(UncloneError, match="smallest target size") as refusal:
            lower_quantized(self.PROGRAM, target_size=10_000)
        least = int(str(refusal.value).split(" is ")[1].split()[0].replace(",", ""))
        assert 0.7 * least < len(lower_quantized(self.PROGRAM, target_size=least).buffer) <= least

    def test_a_file_that_is_larger_than_estimated_is_made_again(self, monkeypatch):
        monkeypatch.setattr(weights, "_size_without", lambda *_: 0)
        assert len(lower_quantized(self.PROGRAM, ROWS, target_size=44_000).buffer) <= 44_000


class Blocks(nn.Module):
    def __init__(self, taps):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.wide = nn.Conv2d(8, 8, taps, padding=taps // 2, groups=8)
        self.last = nn.Conv2d(8, 4, 1)
        self.stem[1].running_var.uniform_(0.1, 2)

    def forward(self, image):
        x = self.stem(image)
        return self.last(x + self.wide(x))


class TestStatic:
    IMAGES = image_calls(8)

    @parameterized.expand([(3, {"stem.0", "wide", "last"}, 1), (7, {"stem.0", "last"}, 2)])
    def test_only_what_pays(self, taps, quantized, stretches):
        model = seeded(lambda: Blocks(taps))
        lowered = lower_quantized(export(model, self.IMAGES[0]), self.IMAGES, quantize="int8")
        assert precisions(lowered) == dict.fromkeys(quantized, "8a8w")
        # Into integers and out again, for each stretch of them.
        assert sum(
            nodes.count("XNNConvert") for nodes in xnnpack_nodes(lowered)
        ) <= 2 * stretches + (taps > 5)
        assert_near(lowered, model, self.IMAGES[:2], 0.04)

    @parameterized.expand([("rgb", [0, 1, 2]), ("bgr", [2, 1, 0])])
    def test_an_image_as_a_camera_gives_it(self, name, order):
        model, mean = seeded(lambda: Blocks(3)), torch.tensor([0.5, 0.4, 0.3])[:, None, None]
        calls = [((x - mean)[:, order] * 4,) for (x,) in self.IMAGES]
        program = export(model, calls[0], [{0: Dim("batch", min=1, max=32)}])
        flags = {"quantize": "int8", "uint8_image": True, "keep_float": ["last"]}
        flags["flip_channels"] = name == "bgr"
        with pytest.raises(UncloneError, match="--pixel-mean and --pixel-std that the model"):
            lower_quantized(program, calls, **flags)
        lowered = lower_quantized(
            program, calls, **flags, pixel_mean=[0.5, 0.4, 0.3], pixel_std=[0.25]
        )

        def pixels(x):
            x = x[:, order]
            return ((x / 4 + mean) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()

        (x,) = calls[0]
        assert_near(lowered, model, [(x[:1],), (x.repeat(16, 1, 1, 1),)], 0.04, pixels)
        assert precisions(lowered).keys() == {"stem.0", "wide"}


NAN = [(ROWS[0][0] * torch.nan,)]


@parameterized.expand(
    [
        (ROWS, {}, "Give `qlinear`"),
        (ROWS, {"qlinear": "2w"}, "one of 8da4w"),
        (ROWS, {"qembedding": "8w"}, "no embedding layers"),
        (ROWS, {"qlinear": "8da4w", "target_size": 9}, "cannot go with --qlinear"),
        (ROWS, {"qlinear": "8da4w", "backend": "portable"}, "only XNNPACK"),
        (ROWS, {"qlinear": "8da4w", "keep_float": ["lod"]}, "No layer is called 'lod'.*quiet"),
        (ROWS, {"qlinear": "8da4w", "measure": "bleu"}, "one of kl"),
        (ROWS, {"quantize": "int8", "uint8_image": True}, "needs one float32 input"),
        (None, {"quantize": "int8"}, "Give --samples"),
        (ROWS[:1], {"quantize": "int8"}, "at least two"),
        ([], {"qlinear": "8da4w"}, "no samples"),
        (ROWS[0][0], {"qlinear": "8da4w"}, "samples are a Tensor"),
        ([ROWS[0] * 2], {"qlinear": "8da4w"}, "Sample 1 has 2 inputs"),
        ([ROWS[0], (ROWS[0][0].double(),)], {"qlinear": "8da4w"}, "sample 2 is torch.float64"),
        ([(torch.ones(65, 64),)], {"qlinear": "8da4w"}, "is 65, but at most 64"),
        ([(torch.ones(4, 60),)], {"qlinear": "8da4w"}, "is 60, but .* must be 64"),
        (NAN, {"qlinear": "8da4w"}, "NaN in input 0 of sample 1"),
    ]
)
def test_refused_by_name(samples, flags, cause):
    with pytest.raises(UncloneError, match=cause):
        lower_quantized(export(seeded(Branches), ROWS[0], ANY_ROWS), samples, **flags)
