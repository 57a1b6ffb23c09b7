"""Each way to write a convolution, on the runtime against eager."""

import copy

import numpy as np
import pytest
import torch
from any_scheme import any_scheme, only_scheme
from arm_host import arm_runners
from every_form import every_form
from executorch.export import export as export_with
from harness import calls, checked, export, module, xnnpack_operators
from parameterized import parameterized
from torch import nn
from torch.export import Dim

from unclone.backends import Runner, export_recipe, lower
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.xnnpack.winograd.matrices import POINTS, matrices
from unclone.fx_passes.core import compat

torch.manual_seed(0)
C1, C2, T1, T2 = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
PLAIN, IMAGE, SIGNAL = C2(5, 7, 3, 1, 1), (2, 5, 9, 14), (2, 5, 37)


def chain(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def rewritten(lowered):
    return lowered.report.faster_convolutions()


def run(scheme, model, all_calls, dynamic=None, **options):
    """How many layers got the scheme."""
    # Before 1.6, a delegate cannot keep the matrix that these multiply by.
    if (
        "b " in f"{scheme} " or "computed" in scheme
    ) and not compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS:
        pytest.skip("needs ExecuTorch 1.6")
    processor = "x86" if "unfolded" in scheme else "arm"
    with only_scheme(scheme):
        return len(rewritten(checked(model, all_calls, dynamic, processor=processor, **options)))


def test_every_pair_of_matrices_computes_a_correlation():
    rng = np.random.default_rng(0)
    sizes = [(m, r) for m in range(2, 8) for r in range(2, 8) if m + r - 2 <= len(POINTS)]
    for outputs, taps in sizes:
        own, x, w = (
            matrices(outputs, taps),
            rng.normal(size=outputs + taps - 1),
            rng.normal(size=taps),
        )
        result = own.output @ ((own.weight @ w) * (own.input @ x))
        np.testing.assert_allclose(result, np.correlate(x, w), atol=1e-12)


def _normed():
    norm = nn.BatchNorm2d(7)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return chain(PLAIN, norm, nn.ReLU6())


@parameterized.expand(
    [
        ("rows", "h23", chain(PLAIN), IMAGE),
        ("columns", "w63", chain(PLAIN, nn.ReLU()), IMAGE),
        ("both_with_a_norm", "h43 w43", _normed(), IMAGE),
        ("one_batched", "h43b w23", chain(PLAIN, nn.LeakyReLU()), IMAGE),
        ("both_batched", "h33b w33b", chain(PLAIN), IMAGE),
        ("computed", "h23 w43 computed", chain(PLAIN), IMAGE),
        ("computed_and_one_batched", "h43b w43 computed", _normed(), IMAGE),
        ("more_outputs_than_tiles", "h43b w43b computed", chain(C2(5, 40, 3, bias=False)), IMAGE),
        ("no_padding", "h43 w43", chain(C2(5, 7, 3)), IMAGE),
        ("wide_padding", "h23 w23", chain(C2(5, 7, 3, 1, (4, 2))), IMAGE),
        ("uneven_padding", "h43 w23", chain(nn.ZeroPad2d((2, 0, 0, 3)), PLAIN), IMAGE),
        ("padding_of_ones", "h43", chain(nn.ConstantPad2d(1, 1.0), PLAIN), IMAGE),
        ("one_pixel", "h43b w43", chain(PLAIN), (1, 5, 1, 1)),
        ("one_output_channel", "h43 w43", chain(C2(5, 1, 3, 1, 1)), IMAGE),
        ("five_by_two", "h25 w22", chain(C2(5, 7, (5, 2), 1, 2)), IMAGE),
        ("seven_in_pieces", "h33 w33", chain(C2(5, 7, 7, 1, 3)), IMAGE),
        ("dilated", "h33b w33", chain(C2(5, 7, 3, 1, 2, (2, 4))), IMAGE),
        ("strided", "h44", chain(C2(5, 7, 7, 2, 3)), IMAGE),
        ("stride_leaves_a_rest", "h22 w22", chain(C2(5, 7, 4, (2, 3))), IMAGE),
        ("strided_by_phases", "", chain(C2(3, 7, 7, 2, 3), nn.ReLU()), (1, 3, 15, 12)),
        ("transposed", "h42 w42", chain(T2(5, 7, 4, 2, 1), nn.ReLU()), IMAGE),
        ("transposed_by_phases", "", chain(T2(5, 7, 2, 2)), IMAGE),
        ("transposed_unevenly", "", chain(T2(5, 7, (3, 2), (2, 3), (4, 0), (1, 2))), IMAGE),
        ("transposed_without_a_stride", "h43", chain(T2(5, 7, 3)), IMAGE),
        ("signal", "h43b", chain(C1(5, 7, 3)), SIGNAL),
        ("causal_signal", "h27", chain(nn.ConstantPad1d((6, 0), 0.0), C1(5, 7, 7)), SIGNAL),
        ("dilated_pieces", "h44", chain(C1(5, 7, 11, 1, 25, 5)), SIGNAL),
        ("pieces_tiled_again", "h44b h43 computed", chain(C1(5, 7, 11, 1, 15, 3)), SIGNAL),
        ("upsampled_signal", "h32", chain(T1(5, 7, 16, 8, 4)), SIGNAL),
        ("unfolded", "unfolded", chain(C2(5, 7, (3, 7), (2, 1), (0, 2), (1, 1))), IMAGE),
        ("unfolded_and_dilated", "unfolded", chain(C1(5, 7, 3, 2, 1, 4)), SIGNAL),
        ("tiled_and_unfolded", "h43 unfolded", chain(PLAIN), IMAGE),
    ]
)
def test_a_scheme_gives_the_convolution(_, scheme, model, shape):
    assert run(scheme, model, calls(shape)) == 1


def test_large_weights_are_computed_in_blocks():
    model = chain(C2(280, 280, 3))
    with only_scheme("h43b w43b computed"):
        lowered = checked(model, calls((1, 280, 4, 4), count=2))
    tables = [one for one in xnnpack_operators(lowered) if one.kind == "FullyConnected"]
    assert len(tables) == 2 * compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS


def _sized(*shapes):
    return [calls(shape)[0] for shape in shapes]


ANY, FOURS = Dim("size", min=4, max=23), 4 * Dim("fours", min=2, max=6)
BATCHES = _sized((4, 5, 9, 14), (23, 5, 9, 14))
HEIGHTS = _sized((2, 5, 8, 6), (2, 5, 23, 6), (2, 5, 4, 6), (2, 5, 9, 6))
TILED_HEIGHTS = _sized((2, 5, 8, 6), (2, 5, 24, 6), (2, 5, 12, 6))
PLANES = _sized((1, 5, 8, 8), (1, 5, 24, 5), (1, 5, 12, 23))
FRAMES = _sized((1, 5, 6), (1, 5, 23), (1, 5, 4), (1, 5, 7))
VOCODER = chain(T1(5, 6, 8, 4, 2), nn.LeakyReLU(), C1(6, 7, 7, 1, 9, 3), C1(7, 3, 7))


@parameterized.expand(
    [
        ("batch", "h43b w43", PLAIN, BATCHES, {0: ANY}, 1),
        ("never_computed", "h23 w43 computed", PLAIN, BATCHES, {0: ANY}, 0),
        ("the_fixed_axis", "w43", PLAIN, HEIGHTS, {2: ANY}, 1),
        ("not_the_dynamic_axis", "h23", PLAIN, HEIGHTS, {2: ANY}, 0),
        ("whole_tiles", "h43b w43b", PLAIN, TILED_HEIGHTS, {2: FOURS}, 1),
        ("whole_tiles_less_two", "h43 w23", C2(5, 7, 3), TILED_HEIGHTS, {2: FOURS}, 1),
        ("not_other_tiles", "h33", PLAIN, TILED_HEIGHTS, {2: FOURS}, 0),
        ("strided", "h22", C2(5, 7, 4, 2, 1), TILED_HEIGHTS, {2: FOURS}, 1),
        ("not_tiles_of_a_stride", "h42", C2(5, 7, 4, 2, 1), TILED_HEIGHTS, {2: FOURS}, 0),
        ("not_uneven_phases", "w22", C2(5, 7, 4, 2, 1), HEIGHTS, {2: ANY}, 0),
        ("not_two_sizes", "h43", PLAIN, PLANES, {2: FOURS, 3: ANY}, 0),
        ("two_sizes_unfolded", "unfolded", C2(5, 7, 3, 2, 1), PLANES, {2: FOURS, 3: ANY}, 1),
        ("after_upsampling", "h44", VOCODER, FRAMES, {2: ANY}, 2),
        ("the_upsampling", "", VOCODER, FRAMES, {2: ANY}, 1),
    ]
)
def test_dynamic_sizes_where_the_tiles_allow(_, scheme, model, all_calls, dims, count):
    assert run(scheme, chain(model), all_calls, [dims]) == count


@parameterized.expand(
    [
        ("a_long_window", "unfolded", C1(5, 7, 31), None),
        ("a_long_crop", "", T1(5, 7, 64, 32, 28, 1), [{2: ANY}]),
        ("a_filter_of_thousands_of_taps", "h44", C1(5, 2, 4001, padding=2000), None),
    ]
)
def test_a_layer_with_too_many_taps_stays_direct(_, scheme, model, dynamic):
    assert run(scheme, chain(model), FRAMES if dynamic else calls(SIGNAL), dynamic) == 0


@parameterized.expand([("h22", 0), ("w22", 2)])
def test_the_parts_of_one_convolution_do_not_take_each_others_sizes(scheme, count):
    """The upsampled part is read at half its height, which may be odd. The other's is even."""

    def forward(self, small, large):
        return self.conv(torch.cat([nn.functional.interpolate(small, scale_factor=2), large], 1))

    all_calls = [calls((1, 2, rows, 4), (1, 3, 2 * rows, 8))[0] for rows in (4, 23, 5, 6)]
    with every_form():
        assert (
            run(scheme, module(forward, conv=PLAIN), all_calls, [{2: ANY}, {2: 2 * ANY}]) == count
        )


def test_a_size_between_whole_tiles_fails_the_call():
    with only_scheme("h43"):
        lowered = lower(export(chain(PLAIN), TILED_HEIGHTS[0], [{2: FOURS}]))
    assert rewritten(lowered)
    with pytest.raises(CallFailed):
        Runner(lowered).run_flat("forward", [torch.randn(2, 5, 10, 6)])


def test_it_fails_in_the_recipes_file_too():
    with only_scheme("h43"):
        session = export_with(
            chain(PLAIN), [TILED_HEIGHTS[0]], export_recipe(), dynamic_shapes=[{2: FOURS}]
        )
    runner = Runner(session.get_pte_buffer())
    torch.testing.assert_close(runner(*TILED_HEIGHTS[2]), PLAIN(*TILED_HEIGHTS[2]))
    with pytest.raises(CallFailed):
        runner.run_flat("forward", [torch.randn(2, 5, 10, 6)])


def test_a_stream_keeps_its_state():
    def forward(self, x):
        seen = torch.cat([self.past, x], 2)
        self.past.copy_(seen[..., -6:])
        return self.conv(seen) + x

    model = module(forward, conv=C1(5, 5, 7), past=torch.zeros(1, 5, 6))
    assert run("h44", model, calls((1, 5, 10), count=4)) == 1


def test_channels_last_ends():
    all_calls = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in calls(IMAGE)]
    assert run("h23 w23", chain(PLAIN), all_calls) == 1


@parameterized.expand(
    [
        ("grouped", chain(C2(4, 6, 3, groups=2)), {}),
        ("pointwise", chain(C2(4, 6, 1)), {}),
        ("strided_and_dilated", chain(T2(4, 6, 3, 2, dilation=2)), {}),
        ("exact", chain(C2(4, 6, 3)), {"exact": True}),
    ]
)
def test_what_is_left_alone(_, model, options):
    with any_scheme(0):
        assert not rewritten(checked(model, calls((1, 4, 6, 6)), **options))


@parameterized.expand([("h43 w43", 256, 1), ("h43 w43", 512, 0), ("h43 w23", 512, 1)])
def test_a_long_sum_gets_smaller_tiles(scheme, channels, count):
    assert run(scheme, chain(C2(channels, 4, 3, 1, 1)), calls((1, channels, 7, 7))) == count


@parameterized.expand([("h23", 1), ("h43", 0), ("h23 w23", 0)])
def test_float16_gets_only_the_smallest_tile(scheme, count):
    halves = [(x.half(),) for (x,) in calls(IMAGE)]
    assert run(scheme, chain(C2(5, 7, 3, 1, 1)).half(), halves) == count


@parameterized.expand([("h23", 3), ("h22", 11), ("h32", 2)])
def test_float16_stays_within_twice_the_error_of_the_direct_convolution(scheme, taps):
    """On Arm, of the arithmetic alone. x86 sums in float32, so there the casts count too."""
    model, noise = chain(C2(16, 96, taps, padding=1)), torch.randn(1, 16, 12, 9)
    inputs, half = (noise, noise.relu(), noise + 30), copy.deepcopy(model).half()
    program, widened = export(half, (noise.half(),)), copy.deepcopy(half).double()

    def errors(lowered):
        found = [Runner(lowered)(x.half()) - model(x) for x in inputs]
        for _, runner in arm_runners(lowered):
            found += [runner(x.half()) - widened(x.half().double()) for x in inputs]
        return torch.tensor([error.norm() for error in found])

    with only_scheme(scheme):
        tiled = lower(program)
        assert rewritten(tiled) and not rewritten(lower(program, processor="x86"))
    assert (errors(tiled) / errors(lower(program, weight_growth=0))).max() <= 2


@parameterized.expand([("h23", C1(5, 7, 3)), ("", T1(5, 7, 2, 2))])
def test_float16_gains_no_linear_layer_which_could_crash_the_weight_cache(scheme, layer):
    assert run(scheme, chain(layer).half(), [(x.half(),) for (x,) in calls(SIGNAL)]) == 1


@parameterized.expand([("nan", torch.nan), ("infinity", torch.inf)])
def test_what_is_not_finite_stays_within_its_tiles(_, value):
    model, x = chain(PLAIN), torch.randn(1, 5, 24, 24)
    x[0, 2, 9, 9] = value
    with only_scheme("h43 w43"):
        result = Runner(lower(export(model, (x,))))(x)
    differs = ~torch.isclose(result, model(x.nan_to_num(0, 0)), atol=1e-4).all(1)[0]
    assert differs[8:11, 8:11].all()
    assert differs.sum() == differs[8:12, 8:12].sum()


def test_a_factor_outlives_a_packed_bias_with_the_same_bytes():
    """XNNPACK frees a bias once it is packed, and reads the factor 2 in every call."""
    model = chain(C2(5, 1, 3, 1, 1), C2(1, 5, 1), C2(5, 1, 3, 1, 1), C2(1, 1, 1))
    for layer in (model[0], model[2], model[3]):
        layer.bias.fill_(2)
    assert run("h43 w43", model, calls(IMAGE)) == 2


def test_the_weight_cache_tells_a_pixel_that_is_scaled_from_one_that_is_picked():
    """Both are depthwise layers with the same weights, which XNNPACK packs in two ways."""
    with only_scheme("unfolded"):
        model = chain(C1(5, 5, 3, 1, 1), C1(5, 5, 3, 2, 1))
        lowered = checked(model, calls((2, 5, 9)), processor="x86")
    one_tap = [
        one
        for one in xnnpack_operators(lowered)
        if one.kind == "DepthwiseConv2d" and one.settings["kernel_height"] == 1
    ]
    has_own_bias = {one.settings["subsampling_height"]: "bias_id" in one.inputs for one in one_tap}
    assert has_own_bias == {1: False, 2: True}
