"""Which layers the cost model rewrites, and what that may add to the file."""

import re
from unittest import mock

import pytest
import torch
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.export import export as export_with
from harness import (
    assert_file_matches,
    calls,
    checked,
    decisions,
    export,
    module,
    xnnpack_operators,
)
from parameterized import parameterized
from torch import nn

from unclone.backends import (
    Runner,
    UncloneError,
    export_recipe,
    lower,
    lower_quantized,
    lower_verified,
)
from unclone.backends.testing import assert_matches_eager
from unclone.backends.xnnpack.winograd import choice, schemes
from unclone.scripts.cli import main

torch.manual_seed(0)


def layers(*widths):
    pairs = zip(widths, widths[1:], strict=False)
    return (
        nn.Sequential(*(nn.Conv2d(*pair, 3, padding=1) for pair in pairs))
        .requires_grad_(False)
        .eval()
    )


WIDE, IMAGES = layers(64, 64), calls((1, 64, 24, 24), count=2)


def reasons(lowered, action="rewritten"):
    return [one.reason for one in decisions(lowered, action) if "times as fast" in one.reason]


def test_a_wide_layer_is_tiled_and_the_report_says_for_what():
    lowered, direct = checked(WIDE, IMAGES), lower(export(WIDE, IMAGES[0]), weight_growth=0)
    (reason,) = reasons(lowered)
    gain, growth = re.search(
        r"Winograd.* ([\d.]+) times as fast for ([\d,]+) more", reason
    ).groups()
    actual = len(lowered.buffer) - len(direct.buffer)
    assert float(gain) > 1.2 and actual <= int(growth.replace(",", "")) <= 1.2 * actual
    assert [f"{one.bytes:,}" for one in lowered.report.faster_convolutions()] == [growth]
    assert not direct.report.faster_convolutions()
    assert "`weight_growth` does not leave" in reasons(direct, "declined")[0]

    # The changes of layout at both ends are there either way.
    for one, has_tiles in ((lowered, True), (direct, False)):
        kept = [copy.reason for copy in one.report.remaining_copies()]
        assert sum("changes the layout" in reason for reason in kept) == 2
        assert any("faster form" in reason for reason in kept) == has_tiles


@parameterized.expand(
    [
        ("few_channels", layers(3, 8), (1, 3, 64, 64), {}),
        ("few_pixels", WIDE, (1, 64, 4, 4), {}),
        ("a_small_gain", layers(16, 64), (1, 16, 55, 55), {}),
        ("exact", WIDE, (1, 64, 24, 24), {"exact": True}),
        ("with_fit", WIDE, (1, 64, 24, 24), {"fit": 10**7}),
    ]
)
def test_a_layer_stays_direct(_, model, shape, options):
    assert not reasons(lower(export(model, calls(shape)[0]), **options))


@parameterized.expand([("small", 28, range(20, 60)), ("large", 112, range(60, 200))])
def test_only_a_large_image_is_worth_many_operators(_, side, counts):
    lowered = lower(export(WIDE, calls((1, 64, side, side))[0]))
    assert len(xnnpack_operators(lowered)) in counts


def test_a_weight_that_the_app_may_replace_stays_as_it_is():
    tagged = export(WIDE[0], IMAGES[0]).module()
    delegate_external_constants_pass_unlifted(tagged, lambda _: "weights")
    assert not reasons(lower(torch.export.export(tagged, IMAGES[0])))


def test_int8_stays_direct():
    lowered = lower_quantized(export(WIDE, IMAGES[0]), IMAGES * 2, quantize="int8")
    assert not reasons(lowered) and not reasons(lowered, "declined")


def test_the_budget_holds_and_goes_to_the_layer_that_saves_most():
    model = nn.Sequential(layers(64, 64), nn.MaxPool2d(2), layers(64, 64)).eval()
    program = export(model, calls((1, 64, 48, 48))[0])
    direct, counts = len(lower(program, weight_growth=0).buffer), []
    for budget in (1_000, 40_000, 2_000_000):
        lowered = lower(program, weight_growth=budget)
        assert len(lowered.buffer) <= direct + budget
        tiled = [one.module for one in decisions(lowered, "rewritten") if "Winograd" in one.reason]
        counts.append(sorted(tiled))
    assert counts == [[], ["0.0"], ["0.0", "2.0"]]


@parameterized.expand([(1_000_000, 4_000_000), (100_000_000, 15_000_000)])
def test_the_default_budget(stored, budget):
    delegate = mock.Mock(names_read=lambda: {"weight"}, data=lambda _: range(stored))
    assert choice._default_budget([delegate, delegate]) == budget


def test_methods_still_share_a_weight():
    small = calls((1, 64, 20, 28))
    programs = {"forward": export(WIDE, IMAGES[0]), "small": export(WIDE, small[0])}
    one, both = lower(programs["forward"]), lower(programs)
    assert len(reasons(both)) == 2 and len(both.buffer) < len(one.buffer) + WIDE[0].weight.nbytes
    torch.testing.assert_close(
        Runner(both).run("small", *small[0]), WIDE(*small[0]), atol=1e-4, rtol=0
    )


def test_a_weight_that_another_layer_keeps_is_not_counted_as_freed():
    def forward(self, x):
        return self.conv(x), nn.functional.conv2d(x, self.conv.weight, stride=8)

    program = export(module(forward, conv=WIDE[0]), IMAGES[0])
    direct, lowered = (lower(program, weight_growth=budget) for budget in (0, 200_000))
    assert len(lowered.buffer) <= len(direct.buffer) + 200_000


def test_a_delegate_gains_only_so_many_operators():
    program = export(layers(64, 64, 64), calls((1, 64, 64, 64))[0])
    with mock.patch.object(choice, "_MOST_OPERATORS", 60):
        lowered = lower(program)
    assert reasons(lowered) and len(xnnpack_operators(lowered)) <= 64 < len(
        xnnpack_operators(lower(program))
    )


@parameterized.expand([("arm", 0), ("x86", 1)])
def test_a_strided_layer_is_rewritten_only_on_x86(processor, count):
    model, all_calls = nn.Conv1d(256, 256, 3, 2).eval(), calls((1, 256, 81), count=2)
    lowered = checked(model, all_calls, processor=processor)
    assert len(reasons(lowered)) == count


def test_a_target_size_leaves_its_bytes_to_precision():
    model = nn.Sequential(WIDE, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 64)).eval()
    lowered = lower_quantized(export(model, IMAGES[0]), IMAGES * 2, target_size=175_000)
    assert len(lowered.buffer) <= 175_000 and not reasons(lowered)


def test_a_target_size_holds_with_a_growth_too():
    model = nn.Sequential(WIDE, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2048)).eval()
    program, size = export(model, IMAGES[0]), 10**6
    for _ in ("with room to spare", "with less than that took"):
        lowered = lower_quantized(program, IMAGES * 2, target_size=size, weight_growth=200_000)
        assert len(lowered.buffer) <= size and reasons(lowered)
        size = len(lowered.buffer) - 1


def test_fit_holds_with_a_growth_too():
    direct = lower(export(WIDE, IMAGES[0]), fit="min").report.stats.arena
    lowered = checked(WIDE, IMAGES, fit=direct, weight_growth=10**6)
    assert lowered.report.stats.arena <= direct and reasons(lowered)


def test_verification_falls_back_on_direct_convolutions():
    convolve, program = schemes._convolve, export(WIDE, IMAGES[0])
    with mock.patch.object(schemes, "_convolve", lambda *given: convolve(*given) * 1.01):
        lowered = lower_verified(program)
    assert not reasons(lowered) and "--weight-growth 0" in lowered.verification.notes[-1]
    assert_matches_eager(lowered, WIDE, IMAGES)
    assert reasons(lower_verified(program))


def test_the_recipe_takes_the_budget():
    tiled = export_with(WIDE, [IMAGES[0]], export_recipe(weight_growth=200_000)).get_pte_buffer()
    assert 20_000 < len(tiled) - WIDE[0].weight.nbytes < 205_000
    assert_file_matches(tiled, WIDE, IMAGES, atol=1e-4, rtol=0)


def test_the_command_takes_the_budget(tmp_path, capsys):
    torch.export.save(export(WIDE, IMAGES[0]), model := tmp_path / "wide.pt2")
    sizes = []
    for flags in (["--weight-growth", "0"], ["--weight-growth", "1MB", "--processor", "x86"]):
        assert main(["lower", str(model), "-o", str(tmp_path / "wide.pte"), *flags]) == 0
        sizes.append((tmp_path / "wide.pte").stat().st_size)
        assert ("Faster forms of 1 convolution" in capsys.readouterr().out) == (flags[1] != "0")
    assert sizes[0] < sizes[1] <= sizes[0] + 10**6


@parameterized.expand([(-1,), (0.15,), ("4MB",), (True,)])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(UncloneError, match="`weight_growth` takes a number of bytes"):
        lower(export(nn.ReLU(), calls((2,))[0]), weight_growth=budget)
