"""Gathers, norms and convolutions in the forms that stay inside a delegate."""

import math
import random

import numpy as np
import torch
from every_form import every_form
from harness import CL, calls, checked, decisions, export, instructions, module, pure, xnnpack_nodes
from parameterized import parameterized
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from unclone.backends import Runner, lower, pte
from unclone.backends.pte.xnnpack_operators import XnnGraph
from unclone.backends.stock import lower_stock
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.forms import takes

DELEGATE = "XnnpackBackend"


def between_convolutions(middle, channels=8, after=None):
    first, last = nn.Conv2d(3, channels, 3, padding=1), nn.Conv2d(after or channels, 4, 1)
    if isinstance(middle, nn.Module):
        return nn.Sequential(first, middle, last).eval().requires_grad_(False)
    return module(lambda self, x: self.last(middle(self.first(x))), first=first, last=last)


def trained(layer):
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1.5)
    return layer.eval()


def nodes(lowered):
    return [kind.removeprefix("XNN") for listed in xnnpack_nodes(lowered) for kind in listed]


def _windows(x):
    return x.view(1, 8, 4, 8, 4, 8).transpose(3, 4).sigmoid().transpose(3, 4).reshape(1, 8, 32, 32)


@parameterized.expand(
    [
        ("nearest", lambda x: F.interpolate(x, scale_factor=2).relu(), 8),
        ("reflection", lambda x: F.pad(x, (2, 1, 1, 3), "reflect"), 8),
        ("replication", lambda x: F.pad(x, (2, 1, 0, 3), "replicate"), 8),
        ("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), 2),
        ("roll", lambda x: x.roll((3, -3), (2, 3)), 8),
        ("window_partition", _windows, 8),
        ("flip", lambda x: x.flip(2), 8),
        ("unfold", lambda x: F.unfold(x, 2, stride=2).view(1, 32, 16, 16), 32),
        ("fold", lambda x: F.fold(x.flatten(2), (33, 33), 2), 2),
        ("as_strided", lambda x: x.as_strided((1, 8, 16, 32), (0, 1024, 64, 1), 32), 8),
        ("strided_slice", lambda x: x[:, :, 1::2, ::2], 8),
        ("constant_indices", lambda x: x[:, torch.tensor([4, 5, 6, 7, 0, 1])], 6),
        ("group_norm", trained(nn.GroupNorm(2, 8)), 8),
        ("instance_norm", trained(nn.InstanceNorm2d(8, affine=True)), 8),
        ("layer_norm", lambda x: F.layer_norm(x.movedim(1, -1), [8]).movedim(-1, 1), 8),
    ]
)
def test_it_stays_in_the_delegate(_, middle, after):
    lowered = checked(between_convolutions(middle, after=after), calls((1, 3, 32, 32), count=2))
    assert instructions(lowered) == [DELEGATE]


@parameterized.expand(
    [
        ("nearest", lambda x: F.interpolate(x, scale_factor=2).relu()),
        ("reflection", lambda x: F.pad(x, (2, 1, 1, 3), "reflect")),
        ("group_norm", trained(nn.GroupNorm(2, 32))),
    ]
)
def test_only_the_input_and_the_output_are_transposed(_, middle):
    lowered = lower(export(between_convolutions(middle, 32), calls((1, 3, 32, 32))[0]))
    (delegate,) = pte.read_program(lowered.buffer).methods["forward"].delegates
    moved = [
        o.result.dims for o in XnnGraph(delegate.blob).operators if o.kind == "StaticTranspose"
    ]
    assert sum(math.prod(dims) > 32 for dims in moved) == 2


def test_a_channels_last_model_gets_the_forms_too():
    model = between_convolutions(lambda x: F.group_norm(F.interpolate(x, scale_factor=2), 2))
    given = [(x.contiguous(memory_format=CL),) for (x,) in calls((1, 3, 32, 32))]
    assert "upsample_nearest2d" not in instructions(checked(model, given))


@parameterized.expand(
    [
        (
            "run_time_indices",
            lambda x: x.index_select(1, (x[0, :, 0, 0] > 0).long()),
            {},
            "index_select",
        ),
        ("no_pattern", lambda x: x[:, :, torch.arange(32) ** 3 % 29], {}, "index"),
        (
            "statistics_read",
            lambda x: x * torch.native_group_norm(x, None, None, 1, 8, 1024, 1, 1e-5)[1],
            {},
            "native_group_norm",
        ),
        ("exact_norm", lambda x: F.group_norm(x, 2), {"exact": True}, "native_group_norm"),
    ]
)
def test_it_stays_portable(_, middle, options, kernel):
    lowered = checked(between_convolutions(middle), calls((1, 3, 32, 32), count=2), **options)
    assert kernel in instructions(lowered)
    assert "arange" not in instructions(lowered)


def test_a_small_norm_is_not_worth_its_form():
    lowered = checked(between_convolutions(nn.GroupNorm(2, 8)), calls((1, 3, 4, 4)))
    assert "native_group_norm" in instructions(lowered)


def test_exact_forms_keep_every_bit():
    bits = torch.randint(-(2**31), 2**31, (2, 3, 8, 8), dtype=torch.int32)
    x = torch.where(torch.rand(bits.shape) < 0.3, bits & 0xFFFF, bits).view(torch.float32)
    model = pure(lambda x: F.pad(F.interpolate(x.flip(2), scale_factor=2), (2, 2, 1, 1), "reflect"))
    with every_form():
        lowered = lower(export(model, (x,)), exact=True)
    assert set(instructions(lowered)) <= {DELEGATE, "cat"}
    assert torch.equal(Runner(lowered)(x).view(torch.int32), model(x).view(torch.int32))


def test_a_plan_takes_the_indices_that_it_was_made_for():
    rng, planned = random.Random(0), 0
    for _ in range(400):
        size = rng.randint(1, 40)
        lattices = [
            sum(
                np.ix_(
                    *(
                        np.arange(rng.randint(1, 6)) * rng.randint(-3, 5)
                        for _ in range(rng.randint(1, 3))
                    )
                )
            )
            for _ in range(rng.randint(1, 3))
        ]
        indices = (
            np.concatenate([one.flatten() - one.min() + rng.randrange(4) for one in lattices])
            % size
        )
        x = torch.randn(rng.choice([1, 3]), size, rng.choice([1, 2, 64]))
        if plan := takes.plan_take(Costs(), indices, x.shape, may_multiply=rng.random() < 0.5):
            planned += 1
            assert torch.equal(plan.step(x, 1), x[:, indices])
    assert planned > 250


@parameterized.expand(
    [
        ("group", lambda x: F.group_norm(x, 4), (1, 16, 64, 64)),
        ("instance", F.instance_norm, (2, 8, 64, 64)),
        ("layer", lambda x: F.layer_norm(x, [384]), (256, 384)),
    ]
)
def test_a_large_mean_with_a_small_variance_costs_no_more_accuracy_than_on_stock(_, norm, shape):
    x = 1000 + 0.05 * calls(shape)[0][0]
    program = export(pure(norm), (x,))
    with every_form():
        lowered = lower(program)
    assert instructions(lowered).count(DELEGATE) == 1
    ours, stock, eager = (
        (result - norm(x.double())).abs().nan_to_num(1).max()
        for result in (Runner(lowered)(x), Runner(lower_stock(program).buffer)(x), norm(x))
    )
    assert ours <= 2 * max(min(stock, 0.01), eager)


@parameterized.expand([("only_linears", False), ("another_reader", True)])
def test_a_layer_norms_weights_move_into_linear_readers(_, is_read):
    def forward(self, x):
        normed = self.norm(x.relu())
        return self.linear(normed.roll(1, 0)) + (normed[:, :4] if is_read else 0)

    model = module(forward, norm=trained(nn.LayerNorm(32)), linear=nn.Linear(32, 4))
    assert nodes(checked(model, calls((512, 32)))).count("Multiply") == 2 + is_read


@parameterized.expand(
    [
        ("7x7", lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8), (1, 8, 9, 9), 3),
        ("strided_unpadded", lambda: nn.Conv2d(8, 8, (6, 7), 2, groups=8), (2, 8, 12, 13), 2),
        ("dilated", lambda: nn.Conv2d(8, 8, 7, 1, 6, 2, 8, False), (1, 8, 9, 9), 3),
        ("1d", lambda: nn.Conv1d(8, 8, 31, padding=15, groups=8), (1, 8, 40), 2),
        ("25_taps", lambda: nn.Conv2d(8, 8, 5, groups=8), (1, 8, 9, 9), 1),
        ("two_for_each_channel", lambda: nn.Conv2d(4, 8, 7, groups=4), (1, 4, 9, 9), 1),
    ]
)
def test_a_depthwise_convolution_is_split_above_25_taps(_, make, shape, count):
    norm = trained((nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(8))
    lowered = checked(nn.Sequential(make(), norm, nn.ReLU()).eval(), calls(shape))
    assert nodes(lowered).count("DepthwiseConv2d") == count


def test_a_split_depthwise_convolution_takes_dynamic_sizes():
    given = [calls((1, 8, height, 9))[0] for height in (9, 4, 12)]
    model = nn.Conv2d(8, 8, 7, padding=3, groups=8).eval()
    assert instructions(checked(model, given, [{2: Dim("height", min=4, max=12)}])) == [DELEGATE]


@parameterized.expand(
    [
        ("doubled", 2, {"padding": 1}, True),
        ("unpadded", 4, {}, True),
        ("tripled", 3, {"padding": 1}, False),
        ("strided", 2, {"stride": 2}, False),
    ]
)
def test_a_convolution_takes_over_an_upsampling(_, scale, settings, fires):
    def forward(self, x, skip):
        return self.norm(self.layer(torch.cat([F.interpolate(x, scale_factor=scale), skip], 1)))

    model = module(forward, layer=nn.Conv2d(20, 4, 3, **settings), norm=trained(nn.BatchNorm2d(4)))
    lowered = checked(model, calls((1, 16, 12, 12), (1, 4, 12 * scale, 12 * scale), count=2))
    assert ("ConvTranspose2d" in nodes(lowered)) == fires


@parameterized.expand([("narrow_result", 4, False), ("wide_result", 64, True)])
def test_a_concatenation_becomes_weights_where_that_copies_less(_, outputs, is_joined):
    forward = lambda self, x, y: self.layer(torch.cat([x, y], 1))  # noqa: E731
    model = module(forward, layer=nn.Conv2d(48, outputs, 1))
    lowered = checked(model, calls((1, 32, 16, 16), (1, 16, 16, 16), count=2))
    assert ("Concatenate2" in nodes(lowered)) == is_joined


@parameterized.expand(
    [
        ("patches", lambda: nn.Conv2d(3, 96, 4, 4), (1, 3, 66, 64), True),
        ("patches_1d", lambda: nn.Conv1d(2, 256, 5, 5, 1), (1, 2, 1001), True),
        ("many_channels", lambda: nn.Conv2d(64, 16, 2, 2), (1, 64, 16, 16), False),
        ("3x3", lambda: nn.Conv2d(8, 256, 3), (1, 8, 8, 8), False),
    ]
)
def test_patches_of_few_channels_are_multiplied(_, make, shape, fires):
    lowered = checked(make().eval(), calls(shape, count=2))
    assert any("a product is faster" in d.reason for d in decisions(lowered, "rewritten")) == fires


@parameterized.expand([("narrow_result", 4, False), ("wide_result", 64, True)])
def test_a_concatenation_becomes_a_linear_layers_weights_too(_, outputs, is_joined):
    model = module(
        lambda self, x, y: self.layer(torch.cat([x, y], -1)), layer=nn.Linear(48, outputs)
    )
    lowered = checked(model, calls((256, 32), (256, 16), count=2))
    assert ("Concatenate2" in nodes(lowered)) == is_joined


@parameterized.expand(
    [
        ("halves", lambda y: y.chunk(2, 1), True),
        ("overlapping", lambda y: (y[:, :16], y[:, 8:24]), False),
        ("read_whole_too", lambda y: (y[:, :16], y.mean(1, keepdim=True)), False),
        ("of_rows", lambda y: y.chunk(2, 2), False),
    ]
)
def test_slices_of_a_layers_outputs_become_its_weights(_, split, fires):
    def forward(self, x):
        first, second = split(F.silu(self.norm(self.layer(x))))
        return first * second

    model = module(forward, layer=nn.Conv2d(8, 32, 1), norm=trained(nn.BatchNorm2d(32)))
    assert ("StaticSlice" not in nodes(checked(model, calls((2, 8, 32, 32), count=2)))) == fires


def test_a_gated_linear_layer_is_two_layers():
    model = module(lambda self, x: F.glu(self.layer(x)), layer=nn.Linear(8, 64))
    assert nodes(checked(model, calls((512, 8), count=2))).count("FullyConnected") == 2


@parameterized.expand([("light", 64, 1), ("heavy", 1200, 2)])
def test_a_norm_does_not_join_layers_too_heavy_to_load_together(_, width, delegate_calls):
    model = nn.Sequential(
        nn.Linear(width, 1024), nn.LayerNorm(1024, bias=False), nn.Linear(1024, width, False)
    )
    with every_form():
        lowered = checked(model.eval(), calls((2, width), count=1))
    assert instructions(lowered) == [DELEGATE] * delegate_calls


@parameterized.expand(
    [
        ("power", lambda x, y: x.pow(2), True),
        ("product", lambda x, y: x * x, True),
        ("square", lambda x, y: x.square(), True),
        ("two_operands", lambda x, y: x * y, False),
    ]
)
def test_a_mean_of_squares_is_one_product_however_it_is_spelled(_, square, fires):
    model = pure(lambda x, y: y * square(x, y).mean(-1, keepdim=True))
    assert ("FullyConnected" in nodes(checked(model, calls((3, 16), (3, 16))))) == fires


@parameterized.expand(
    [
        ("padded", {"kernel_size": 3, "padding": 1}, None),
        ("strided", {"kernel_size": (4, 1, 2), "stride": (2, 1, 2), "groups": 2}, None),
        ("dilated", {"kernel_size": 2, "dilation": (3, 1, 2), "padding": (2, 0, 1)}, None),
        ("of_any_depth", {"kernel_size": 3, "padding": 1}, [{2: Dim("depth", min=2, max=9)}]),
    ]
)
def test_a_volume_is_convolved_by_planes(_, settings, dynamic):
    model = nn.Sequential(nn.Conv3d(4, 6, **settings), trained(nn.BatchNorm3d(6)), nn.ReLU())
    all_calls = [calls((2, 4, depth if dynamic else 7, 6, 5))[0] for depth in (7, 3, 9)]
    portable = set(instructions(checked(model.eval().requires_grad_(False), all_calls, dynamic)))
    assert not {"convolution", "_native_batch_norm_legit_no_training"} & portable


def test_and_not_where_results_must_be_exact():
    lowered = checked(nn.Conv3d(2, 2, 2).requires_grad_(False), calls((1, 2, 3, 3, 3)), exact=True)
    assert instructions(lowered) == ["convolution"]


@parameterized.expand(
    [
        ("centres", ("border", False), 64, True),
        ("corners", ("border", True), 64, True),
        ("zeros", ("zeros", True), 64, False),
        ("few_channels", ("border", False), 3, False),
    ]
)
def test_grid_samples_inside_and_outside_the_image(_, settings, channels, fires):
    model = pure(lambda image, grid: F.grid_sample(image, grid, "bilinear", *settings))
    lowered = checked(model, calls((2, channels, 7, 9), (2, 12, 11, 2)))
    assert ("grid_sampler_2d" not in instructions(lowered)) == fires
