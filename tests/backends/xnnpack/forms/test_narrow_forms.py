"""The forms in static int8 and in float16."""

import pytest
import torch
from aliasing_cases import int8_roundtrip
from every_form import every_form
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from harness import (
    assert_file_matches,
    assert_matches_everywhere,
    calls,
    checked,
    decisions,
    export,
    instructions,
    module,
    pure,
    xnnpack_operators,
)
from parameterized import parameterized
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from with_torchao import quantize

from unclone.backends import CopyAwarePartitioner, JoinPartitions, Runner, lower
from unclone.backends.stock import lower_stock

DELEGATE = "XnnpackBackend"
IMAGES = calls((1, 3, 16, 16), count=2)
MIDDLES = [
    ("nearest", lambda x: F.interpolate(x, scale_factor=2)),
    ("reflection", lambda x: F.pad(x, (2, 1, 1, 3), "reflect")),
    ("roll", lambda x: x.roll((3, -3), (2, 3))),
    ("group_norm", lambda x: F.silu(F.group_norm(x, 2))),
    ("layer_norm", lambda x: F.gelu(F.layer_norm(x.movedim(1, -1), [8])).movedim(-1, 1)),
]


def between_convolutions(middle):
    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(3, 8, 3, padding=1), "last": nn.Conv2d(8, 4, 1)}
    return module(lambda self, x: self.last(middle(self.first(x))), **layers)


def in_int8(model, given, dynamic=None, **settings):
    settings = {"is_per_channel": True} | settings
    return quantize(export(model, given[0], dynamic), given, **settings)


def halves(given):
    return [tuple(x.half() for x in inputs) for inputs in given]


def moved_types(lowered):
    moves = ("StaticSlice", "Concatenate", "StaticConstantPad")
    return {one.result.dtype for one in xnnpack_operators(lowered) if one.kind.startswith(moves)}


@parameterized.expand(MIDDLES)
def test_in_int8_it_stays_in_the_delegate_and_moves_integers(name, middle):
    with every_form():
        lowered = checked(in_int8(between_convolutions(middle), IMAGES), IMAGES)
    assert instructions(lowered) == [DELEGATE]
    assert moved_types(lowered) == (set() if "norm" in name else {"qint8"})


@parameterized.expand(MIDDLES)
def test_in_float16_it_stays_in_the_delegate(_, middle):
    with every_form():
        lowered = checked(between_convolutions(middle).half(), halves(IMAGES))
    assert instructions(lowered) == [DELEGATE]


@parameterized.expand(
    [
        ("returned_in_float_too", lambda y: (int8_roundtrip(y, 0.05), y)),
        ("two_scales", lambda y: (int8_roundtrip(y, 0.05), int8_roundtrip(y, 0.03))),
    ]
)
def test_a_move_stays_in_float_if_not_all_of_it_ends_in_one_type(_, ends):
    model = pure(lambda x: ends(torch.cat([x.sin(), x.cos()], 1)))
    assert moved_types(checked(model, calls((64, 64), count=1))) == {"fp32"}


def test_a_move_after_a_dequantize_takes_the_integers():
    model = pure(lambda x: int8_roundtrip(x, 0.05)[:, 8:40].sin())
    assert moved_types(checked(model, calls((256, 64), count=1))) == {"qint8"}


def test_padding_with_another_number_than_zero_stays_in_float():
    model = pure(lambda x: int8_roundtrip(F.pad(x.sin(), (1, 1), value=0.52), 0.05))
    assert moved_types(checked(model, calls((64, 64), count=1))) == {"fp32"}


@parameterized.expand([("lower", True), ("own_pipeline", False)])
def test_a_move_between_two_scales_rescales(_, in_lower):
    model = pure(lambda x: int8_roundtrip(int8_roundtrip(x, 0.05).t().contiguous(), 0.15))
    given = calls((4, 6))
    if in_lower:
        assert instructions(checked(model, given)) == [DELEGATE]
    else:
        edge = to_edge_transform_and_lower(export(model, given[0]), None, [CopyAwarePartitioner()])
        assert_file_matches(edge.to_executorch().buffer, model, given)


def test_a_softmax_of_dequantized_scores_is_delegated():
    model = pure(lambda x: int8_roundtrip(x + x, 0.05).softmax(-1))
    assert instructions(checked(model, calls((2, 3, 4, 4)))) == [DELEGATE]


@parameterized.expand([("sliced", lambda y: y[:, :32]), ("transposed", lambda y: y[..., :32].mT)])
def test_a_product_reads_a_dequantize_that_was_moved_up_to_it(_, move):
    """Without a zero point, XNNPACK then multiplies the integers themselves."""
    model = pure(lambda x, y: torch.bmm(x, move(int8_roundtrip(y, 0.05))))
    given = [calls((batch, 3, 32), (batch, 64, 64))[0] for batch in (2, 1, 5)]
    lowered = checked(model, given, [{0: Dim("batch", max=5)}] * 2)
    assert moved_types(lowered) == {"qint8"}


def test_a_large_int8_depthwise_convolution_differs_only_where_rounding_is_close():
    torch.manual_seed(0)
    given = calls((1, 8, 12, 12))
    model = in_int8(nn.Conv2d(8, 8, 7, padding=3, groups=8).eval(), given)
    lowered = checked(model, given)
    kernels = [one.result.dtype for one in xnnpack_operators(lowered) if "Conv2d" in one.kind]
    assert len(kernels) > 1 and set(kernels) == {"fp32"}
    assert all((Runner(lowered)(*x) != model(*x)).float().mean() < 0.002 for x in given)


def is_in_blocks(lowered):
    return any("blocks of pixels" in one.reason for one in decisions(lowered, "rewritten"))


@parameterized.expand(
    [
        ("one_input", lambda: nn.Conv2d(1, 16, 5, padding=2), (2, 1, 32, 32), True, {}),
        ("few_outputs", lambda: nn.Conv2d(16, 3, 7, bias=False), (1, 16, 22, 22), True, {}),
        (
            "patches",
            lambda: nn.Conv2d(3, 32, 4, 4),
            (1, 3, 64, 64),
            True,
            {"is_per_channel": False},
        ),
        ("waveform", lambda: nn.Conv1d(1, 64, 10, 5), (1, 1, 2000), True, {}),
        ("many_channels", lambda: nn.Conv2d(16, 16, 3), (1, 16, 18, 18), False, {}),
        ("prime_width", lambda: nn.Conv2d(1, 16, 5, padding=2), (1, 1, 32, 31), False, {}),
        ("dilated", lambda: nn.Conv2d(1, 16, 5, 1, 4, 2), (1, 1, 32, 32), False, {}),
    ]
)
@pytest.mark.long
def test_pixels_in_blocks_give_the_bits_of_stock(_, make, shape, fires, settings):
    given = calls(shape, count=2)
    model = in_int8(nn.Sequential(make(), nn.ReLU()).eval(), given, **settings)
    lowered = checked(model, given)
    stock = Runner(lower_stock(export(model, given[0])).buffer)
    assert is_in_blocks(lowered) == fires
    assert all(torch.equal(Runner(lowered)(*x), stock(*x)) for x in given)


@parameterized.expand([("batch", 0, True), ("height", 2, True), ("width", 3, False)])
def test_pixels_in_blocks_need_a_fixed_width(_, dim, fires):
    given = [
        calls([n if at == dim else size for at, size in enumerate((2, 1, 16, 16))])[0]
        for n in (8, 3, 16)
    ]
    dynamic = [{dim: Dim("n", min=2, max=16)}]
    model = in_int8(nn.Conv2d(1, 16, 5, padding=2).eval(), given, dynamic)
    assert is_in_blocks(checked(model, given, dynamic)) == fires


def test_weights_for_a_separate_file_are_not_put_in_blocks():
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    given = calls((1, 1, 32, 32))
    model = in_int8(nn.Conv2d(1, 16, 5, padding=2).eval(), given)
    delegate_external_constants_pass_unlifted(model, lambda _: "weights")
    config = ExecutorchBackendConfig(external_constants=True)
    assert not is_in_blocks(lower(torch.export.export(model, given[0]), backend_config=config))


@parameterized.expand(
    [
        ("group_norm", lambda x: F.group_norm(x, 2)),
        ("layer_norm", lambda x: F.layer_norm(x, [64])),
        ("rms_norm", lambda x: x * x.float().pow(2).mean(-1, True).rsqrt().half()),
        ("mean", lambda x: x.abs().mean(-1, True)),
    ]
)
def test_float16_does_not_overflow_where_eager_does_not(_, function):
    given = halves([(x * 4000,) for (x,) in calls((1, 4, 16, 64), count=1)])
    with every_form():
        lowered = lower(export(pure(function), given[0]))
    assert instructions(lowered) == [DELEGATE]
    scale = float(function(*given[0]).abs().max())
    assert_matches_everywhere(lowered, pure(function), given, rtol=2e-3, atol=2e-3 * scale)


def test_a_cast_in_a_delegate_still_rounds():
    model = pure(lambda x: (x + x).half().float() - (x + x))
    given = calls((8, 8))
    lowered = lower(export(model, given[0]))
    assert instructions(lowered) == [DELEGATE]
    assert_matches_everywhere(lowered, model, given, rtol=0, atol=0)


@parameterized.expand([("small", 8, "_to_dim_order_copy"), ("large", 128, DELEGATE)])
def test_a_cast_alone_gets_a_call_only_if_it_is_large(_, size, instruction):
    assert instructions(checked(pure(torch.Tensor.half), calls((size, size)))) == [instruction]


def test_a_pipeline_without_our_stages_gets_none_of_our_operators():
    model, given = pure(lambda x: F.gelu(x).float().sin()), halves(calls((64, 64)))
    edge = to_edge_transform_and_lower(export(model, given[0]), [JoinPartitions()])
    assert "gelu" in instructions(edge.to_executorch())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_split_depthwise_convolution_copies_no_padding(dtype):
    model = nn.Conv2d(8, 8, 7, padding=3, groups=8).to(dtype).eval()
    lowered = checked(model, [(x.to(dtype),) for (x,) in calls((1, 8, 32, 32), count=1)])
    only_the_ends = 2 * 8 * 32 * 32 * dtype.itemsize
    assert lowered.report.stats.delegate_bytes_copied == only_the_ends
