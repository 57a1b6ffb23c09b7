"""Each guard must fire where stock ExecuTorch goes wrong, and only there.

When a release mends a fault, stock no longer shows its symptom, and the guard can go.
"""

import pytest
import torch
import torch.nn.functional as F
from aliasing_cases import int8_roundtrip
from arm_host import ArmRunner, why_unavailable
from executorch.exir import to_edge_transform_and_lower
from harness import CL, assert_file_matches, calls, checked, decisions, export, module, ramp
from parameterized import parameterized
from symptoms import DOES_NOT_LOAD, WRONG_VALUES, shows
from torch import nn

from unclone.backends import PARTITIONER_CONFIGS, CopyAwarePartitioner, lower
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core import compat

pytestmark = pytest.mark.slow

IMAGE, ROWS = (2, 4, 5, 5), (4, 4)


def weight(*shape):
    return nn.Parameter(ramp(*shape).sin())


def norm(self, x):
    return F.batch_norm(x, self.bias, self.variance, self.bias, self.bias)


WEIGHTS = {
    "matrix": weight(4, 4),
    "bias": weight(4),
    "kernel": weight(4, 4, 2, 2),
    "grouped": weight(4, 1, 2, 2),
    "line": weight(4, 4, 2),
    "column": weight(4, 1),
    "variance": nn.Parameter(ramp(4)),
    "one": weight(1),
    "second_norm": nn.BatchNorm2d(4),
}


def resize(x, scale):
    return F.interpolate(x, scale_factor=scale, mode="bilinear")


def pool(x, **options):
    return F.avg_pool2d(x, 2, count_include_pad=False, divisor_override=4, **options)


def linear_of_state(self, x):
    y = F.linear(x, self.matrix) + F.linear(x * 2, self.matrix)
    self.matrix.add_(1)
    return y


def returned_and_read(self, x):
    y = int8_roundtrip(F.conv2d(x, self.kernel), 0.05)
    return y, y.sin()


# name, forward, input shape, part of the recorded reason
FAULTS = [
    ("divisor_over_padding", lambda m, x: pool(x, padding=1), IMAGE, "divisor_override"),
    ("average_without_batch", lambda m, x: F.avg_pool2d(x, 2), IMAGE[1:], "4-D"),
    ("maximum_without_batch", lambda m, x: F.max_pool2d(x, 2), IMAGE[1:], "4-D"),
    ("prelu_of_rows", lambda m, x: F.prelu(x, m.one), ROWS, "XNNPACK"),
    ("inexact_scale", lambda m, x: resize(x, 1.5), IMAGE, "scale_factor"),
    ("beta", lambda m, x: torch.addmm(m.bias, x, m.matrix, beta=2), ROWS, "beta"),
    ("column_bias", lambda m, x: torch.addmm(m.column, x, m.matrix), ROWS, "bias"),
    ("linear_matrix_bias", lambda m, x: F.linear(x, m.matrix, m.matrix), ROWS, "bias"),
    ("maximum_of_channels", lambda m, x: x.max(1, True)[0], IMAGE, "pooling"),
    ("slice_before_the_start", lambda m, x: x.sin()[:, -9:2].cos(), ROWS, "start"),
    (
        "wide_output_padding",
        lambda m, x: F.conv_transpose2d(x, m.kernel, output_padding=1, dilation=2),
        IMAGE,
        "output_padding",
    ),
    ("default_upper_bound", lambda m, x: F.hardtanh(x + x, 0, 1), ROWS, "upper bound"),
    ("dequantize_with_two_readers", returned_and_read, IMAGE, "all of its readers"),
    ("quantized_scalar", lambda m, x: int8_roundtrip(x, 0.05).sin(), (), "no dimensions"),
    ("two_norms", lambda m, x: m.second_norm(norm(m, x)), IMAGE, "two batch norms"),
    ("state_as_weight", linear_of_state, ROWS, "state"),
    ("two_activations", lambda m, x: F.relu6(x * x * x).relu(), ROWS, "two activations"),
    (
        "norm_after_grouped_deconvolution",
        lambda m, x: norm(m, F.conv_transpose2d(x, m.grouped, groups=4)),
        IMAGE,
        "fold",
    ),
    (
        "tied_deconvolution",
        lambda m, x: F.conv_transpose2d(F.conv2d(x, m.kernel), m.kernel),
        IMAGE,
        "one form",
    ),
    ("conv1d_twice", lambda m, x: F.conv1d(F.conv1d(x, m.line), m.line), IMAGE[:3], "one form"),
    ("softmax_of_nhwc", lambda m, x: F.conv2d(x, m.kernel).softmax(-1), IMAGE, "channels"),
]
OLDER_FAULTS = [
    ("tanh_gelu", lambda m, x: F.gelu(x * 2, approximate="tanh"), ROWS, "approximate"),
    ("norm_after_batched_linear", lambda m, x: norm(m, F.linear(x, m.matrix)), (2, 4, 4), "fold"),
]


def fails_in(name):
    return f"^Exception: An error occurred when running the '{name}' pass"


# What stock does, unless that is to give wrong values.
SYMPTOMS = {
    **dict.fromkeys(
        ("average_without_batch", "maximum_without_batch", "prelu_of_rows", "quantized_scalar"),
        fails_in("ChannelsLastTaggedReshapePass"),
    ),
    "conv1d_twice": fails_in("ChannelsLastTaggedReshapePass"),
    "maximum_of_channels": "^RuntimeError: amax.default only supports dim",
    "slice_before_the_start": "^CalledProcessError: .*flatc",
    "wide_output_padding": r"^CallFailed: .* error 0x1\b",
    "default_upper_bound": fails_in("FuseActivationPass"),
    "two_norms": fails_in("DecomposeBatchNorm"),
    "state_as_weight": "^SpecViolationError: .* does not point to a parameter that exists",
    "norm_after_grouped_deconvolution": fails_in("FuseBatchNormPass"),
    "norm_after_dequantize": "^RuntimeError: Weight and Input should both be quantized",
    "pad_after_dequantize": DOES_NOT_LOAD,
    "norm_before_quantize": DOES_NOT_LOAD,
}
NEAR_MISSES = [
    ("divisor_without_padding", lambda m, x: pool(x), IMAGE),
    ("exact_scale", lambda m, x: resize(x, 2.0), IMAGE),
    ("plain_addmm", lambda m, x: torch.addmm(m.bias, x, m.matrix), ROWS),
    ("slice_from_the_end", lambda m, x: x.sin()[:, -3:2].cos(), ROWS),
    ("activations_apart", lambda m, x: F.hardtanh(x.relu() - x, -0.5, 0.5).clamp(0), ROWS),
    ("norm_after_deconvolution", lambda m, x: norm(m, F.conv_transpose2d(x, m.kernel)), IMAGE),
    (
        "crossed_bounds",
        lambda m, x: F.conv2d(x, m.kernel).relu().clamp(max=-1) + x.clamp(1, -1)[..., 1:, 1:],
        IMAGE,
    ),
    (
        "one_bound",
        lambda m, x: F.hardtanh(x + x, -0.5) * F.hardtanh(F.linear(x, m.matrix), 2, 2),
        ROWS,
    ),
    ("linear_twice", lambda m, x: F.linear(F.linear(x, m.matrix, m.bias), m.matrix, m.bias), ROWS),
    ("convolution_twice", lambda m, x: F.conv2d(F.conv2d(x, m.kernel), m.kernel), IMAGE),
]


def assert_stock_matches(model, all_calls):
    assert_file_matches(lower_stock(export(model, all_calls[0])).buffer, model, all_calls)


def test_stock_is_right_next_to_its_faults():
    """The control for the tests below: with the same weights, and judged in the same way."""

    def forward(m, x):
        image = norm(m, F.conv_transpose2d(resize(pool(x), 2.0), m.kernel))
        rows = torch.addmm(m.bias, x[0, 0, :4, :4], m.matrix)
        return image, int8_roundtrip(rows.sin()[:, -3:2], 0.05).cos()

    assert_stock_matches(module(forward, **WEIGHTS), calls(IMAGE))


@parameterized.expand(FAULTS + OLDER_FAULTS * (not compat.XNNPACK_KNOWS_TANH_GELU))
def test_a_fault_of_stock_is_avoided_and_recorded(name, forward, shape, reason):
    model, all_calls = module(forward, **WEIGHTS), calls(shape)
    guarded = decisions(checked(model, all_calls), "guarded")
    assert any(reason in decision.reason for decision in guarded)
    with shows(SYMPTOMS.get(name, WRONG_VALUES)):
        assert_stock_matches(model, all_calls)


@parameterized.expand(
    [
        (
            "norm_after_dequantize",
            lambda m, x: norm(m, int8_roundtrip(x, 0.05)),
            IMAGE[:3],
            "quantize",
        ),
        (
            "pad_after_dequantize",
            lambda m, x: F.pad(int8_roundtrip(x, 0.05), (1, 1)),
            ROWS,
            "quantize",
        ),
        (
            "norm_before_quantize",
            lambda m, x: int8_roundtrip(norm(m, x), 0.05),
            IMAGE[:3],
            "quantized",
        ),
    ]
)
def test_a_fence_lets_a_pair_share_a_call(name, forward, shape, reason):
    model, all_calls = module(forward, **WEIGHTS), calls(shape)
    assert checked(model, all_calls).report.stats.delegate_calls == 1
    unfenced = checked(model, all_calls, partitioners=[CopyAwarePartitioner(PARTITIONER_CONFIGS)])
    assert any(reason in decision.reason for decision in decisions(unfenced, "guarded"))
    with shows(SYMPTOMS.get(name, WRONG_VALUES)):
        assert_stock_matches(model, all_calls)


@parameterized.expand(NEAR_MISSES)
def test_a_near_miss_stays_in_one_delegate(_, forward, shape):
    lowered = checked(module(forward, **WEIGHTS), calls(shape))
    assert (decisions(lowered, "guarded"), lowered.report.stats.delegate_calls) == ([], 1)


def assert_stock_is_wrong_on_a_phone(model, all_calls):
    if reason := why_unavailable():
        pytest.skip(reason)
    runner = ArmRunner(lower_stock(export(model, all_calls[0])).buffer, arena="garbage")
    assert not torch.allclose(runner.run_flat("forward", all_calls[0])[0], model(*all_calls[0]))


@parameterized.expand(
    [
        ("weight", lambda m, x: F.linear(x, m.matrix) * m.matrix),
        ("bias", lambda m, x: F.linear(x, m.matrix, m.bias) * m.bias),
    ]
)
def test_a_packed_weight_is_read_by_nothing_else_in_a_delegate(_, forward):
    model = module(forward, **WEIGHTS)
    (guarded,) = decisions(checked(model, calls(ROWS)), "guarded")
    assert "frees a weight" in guarded.reason
    assert_stock_is_wrong_on_a_phone(model, calls(ROWS))


def test_prelu_is_delegated_only_where_its_slopes_outlive_the_loading():
    model = module(lambda m, x: F.prelu(x, m.bias) + F.prelu(x, m.one), **WEIGHTS)
    guarded = decisions(checked(model, calls(IMAGE)), "guarded")
    assert bool(guarded) != compat.XNNPACK_KEEPS_UNPACKED_CONSTANTS
    if guarded:
        assert_stock_is_wrong_on_a_phone(model, calls(IMAGE))


def returns_a_quantized_operand(m, x):
    shared = int8_roundtrip(x, 0.05)
    return shared, int8_roundtrip(shared + int8_roundtrip(x.sin(), 0.01), 0.07)


@pytest.mark.version_independent
def test_a_dequantize_that_is_fused_is_also_computed_for_its_other_readers():
    model = module(returns_a_quantized_operand)
    assert decisions(checked(model, calls(ROWS)), "guarded") == []
    program = export(model, calls(ROWS)[0])
    alone = to_edge_transform_and_lower(program, partitioner=[CopyAwarePartitioner()])
    assert_file_matches(alone.to_executorch().buffer, model, calls(ROWS))
    with shows(WRONG_VALUES):
        assert_stock_matches(model, calls(ROWS))


def test_a_maximum_over_a_dynamic_height_stays_outside():
    all_calls = [calls((1, 2, height, 4))[0] for height in (5, 3, 8)]
    dynamic = [{2: torch.export.Dim("height", min=2, max=8)}]
    lowered = checked(module(lambda m, x: x.max(2, True)[0]), all_calls, dynamic)
    assert lowered.report.stats.delegate_calls == 0


def test_weights_that_are_views_or_channels_last():
    model = module(lambda m, x: F.linear(x, m.part) * m.image)
    model.part = nn.Parameter(ramp(10, 5).sin()[5:], requires_grad=False)
    model.register_buffer("image", ramp(*IMAGE).contiguous(memory_format=CL))
    program = torch.export.export(model, calls(IMAGE)[0])
    assert_file_matches(lower(program).buffer, model, calls(IMAGE), rtol=1e-4, atol=1e-4)


def test_a_linear_that_became_a_batched_product_keeps_its_bias():
    model = module(lambda m, x, w: F.linear(x.permute(0, 3, 1, 2), w, m.bias), **WEIGHTS)
    checked(model, calls((2, 3, 4, 5), (4, 4)))
