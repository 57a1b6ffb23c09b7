"""Weights that XNNPACK or the embedding kernels get wrong as they are written."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    BACKENDS,
    assert_matches_everywhere,
    calls,
    export,
    instructions,
    module,
    xnnpack_nodes,
)
from parameterized import parameterized
from torch import nn
from torch._higher_order_ops.scan import scan
from torchao import quantization as ao
from torchao.quantization import MappingType, PerAxis, PerGroup

from unclone.backends import lower

ASYMMETRIC = MappingType.ASYMMETRIC


def quantized(layer, config):
    layer.weight.data += layer.weight.data.std()
    ao.quantize_(nn.Sequential(layer), config, lambda inner, _: inner is layer)
    return layer


def linear(*settings, width=64, dtype=torch.float32, bias=True):
    config = ao.Int8DynamicActivationIntxWeightConfig(*settings)
    return quantized(nn.Linear(width, width, bias).to(dtype), config)


def embedding(*settings, width=64, **options):
    return quantized(nn.Embedding(9, width), ao.IntxWeightOnlyConfig(*settings, **options))


def assert_right(model, all_calls, dynamic=None, atol=0.03):
    lowered = lower(export(model, all_calls[0], dynamic))
    assert_matches_everywhere(lowered, model, all_calls, rtol=0.01, atol=atol)
    return lowered


def test_zero_points_with_a_dynamic_length_state_and_a_layer_used_twice():
    def forward(self, x):
        self.total.add_(self.rows(x).sum(1))
        return self.groups(x) + self.groups(x * 0.5), self.few_bits(x), self.total * 0.1

    model = module(
        forward,
        groups=linear(torch.int4, PerGroup(32), ASYMMETRIC),
        rows=linear(torch.int8, PerAxis(0), ASYMMETRIC),
        few_bits=linear(torch.int2, PerGroup(32), ASYMMETRIC, bias=False),
        total=torch.zeros(1, 64),
    )
    all_calls = [calls((1, length, 64))[0] for length in (3, 1, 8)]
    lowered = assert_right(model, all_calls, ({1: torch.export.Dim("n", min=1, max=8)},))
    assert not {"linear", "mm", "addmm", "dequantize_per_channel"} & set(instructions(lowered))


def test_float16_and_rows_that_are_no_whole_group():
    model = module(
        lambda self, x: (self.eight(x), self.four(x)),
        eight=linear(torch.int8, PerAxis(0), width=21, dtype=torch.float16),
        four=linear(torch.int4, PerAxis(0), ASYMMETRIC, width=21, dtype=torch.float16),
    )
    assert_right(model, [(x.half(),) for (x,) in calls((3, 21))])


@pytest.mark.version_independent
def test_a_symmetric_weight_keeps_its_one_operator():
    lowered = assert_right(nn.Sequential(linear(torch.int4, PerGroup(32))), calls((3, 64)))
    assert xnnpack_nodes(lowered) == [["XNNConvert", "XNNFullyConnected"]]


@parameterized.expand(BACKENDS)
def test_what_xnnpack_cannot_pack_stays_integer_in_the_file(backend):
    def weight_only(*settings):
        return quantized(nn.Linear(256, 256), ao.IntxWeightOnlyConfig(*settings))

    def forward(self, x):
        self.total.add_(self.rows(x).mean(1))
        return self.groups(x), self.unusual(x), self.total * 0.1

    model = module(
        forward,
        rows=weight_only(torch.int8, PerAxis(0)),
        groups=weight_only(torch.int4, PerGroup(128), ASYMMETRIC),
        unusual=linear(torch.int8, PerGroup(64), width=256),
        total=torch.zeros(2, 256),
    )
    all_calls = [calls((2, length, 256))[0] for length in (3, 1, 8)]
    dynamic = ({1: torch.export.Dim("n", min=1, max=8)},)
    lowered = lower(export(model, all_calls[0], dynamic), backend=backend)
    assert_matches_everywhere(lowered, model, all_calls, rtol=1e-4, atol=1e-4)
    assert len(lowered.buffer) < 1.2 * 3 * 256 * 256
    widened = {d.module for d in lowered.report.decisions if "in every call" in d.reason}
    assert widened == {"groups", "unusual", *["rows"] * (backend == "portable")}


@parameterized.expand([(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.05)])
def test_weight_only_rows_run_on_xnnpack_with_state_and_a_dynamic_length(dtype, tolerance):
    def weight_only(*settings):
        return quantized(nn.Linear(21, 21).to(dtype), ao.IntxWeightOnlyConfig(*settings))

    def forward(self, x):
        self.total.add_(self.eight(x).relu().mean(1))
        return self.four(x), self.shifted(x) + self.eight(x * 0.5), self.total * 0.1

    model = module(
        forward,
        eight=weight_only(torch.int8, PerAxis(0)),
        four=weight_only(torch.int4, PerAxis(0)),
        shifted=weight_only(torch.int3, PerAxis(0), ASYMMETRIC),
        total=torch.zeros(1, 21, dtype=dtype),
    )
    all_calls = [(calls((1, length, 21))[0][0].to(dtype),) for length in (3, 1, 8)]
    lowered = lower(export(model, all_calls[0], ({1: torch.export.Dim("n", min=1, max=8)},)))
    assert_matches_everywhere(lowered, model, all_calls, rtol=tolerance, atol=tolerance)
    assert not {"linear", "mm", "addmm", "dequantize_per_channel"} & set(instructions(lowered))


@parameterized.expand([(False,), (True,)])
def test_bfloat16_runs_on_xnnpack_unless_it_must_be_exact(exact):
    model = nn.Sequential(linear(torch.int4, PerGroup(32), ASYMMETRIC, dtype=torch.bfloat16))
    all_calls = [(x.bfloat16(),) for (x,) in calls((3, 64))]
    lowered = lower(export(model, all_calls[0]), exact=exact)
    assert_matches_everywhere(lowered, model, all_calls, rtol=0.02, atol=0.05)
    assert ("dequantize_per_channel" in instructions(lowered)) == exact


def test_embeddings_with_other_scales_and_bits():
    model = module(
        lambda self, k: (
            self.narrow(k),
            self.shifted(k),
            self.three(k),
            self.odd(k),
            self.rows(k),
            self.whole(k),
        ),
        narrow=embedding(torch.int4, PerGroup(32), scale_dtype=torch.float16),
        shifted=embedding(torch.int8, PerAxis(0), ASYMMETRIC, scale_dtype=torch.bfloat16),
        three=embedding(torch.int3, PerAxis(0), ASYMMETRIC),
        odd=embedding(torch.int4, PerAxis(0), width=21),
        rows=quantized(nn.Embedding(9, 8), ao.Int8WeightOnlyConfig()),
        whole=quantized(nn.Embedding(9, 8), ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())),
    )
    assert_right(model, [(torch.tensor([0, 8, step]),) for step in range(2)], atol=1e-5)


def as_pt2e_writes_it(zero_point):
    """XNNPACK's own quantizer makes no asymmetric weight, but another one may."""
    pt2e, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def rounded(x):
        return pt2e.dequantize_per_tensor(
            pt2e.quantize_per_tensor(x, 0.05, 0, *int8), 0.05, 0, *int8
        )

    def forward(self, x):
        rows = pt2e.dequantize_per_channel(self.rows, self.scales, self.zeros, 0, *int8)
        kernel = pt2e.dequantize_per_tensor(self.kernel, 0.01, zero_point, *int8)
        return rounded(F.linear(rounded(x), rows)), rounded(F.conv2d(rounded(x), kernel))

    return module(
        forward,
        rows=torch.randint(-50, 50, (4, 4), dtype=torch.int8),
        kernel=torch.randint(-50, 50, (4, 3, 1, 1), dtype=torch.int8),
        scales=torch.full((4,), 0.01),
        zeros=torch.full((4,), zero_point),
    )


@parameterized.expand([(0, set()), (30, {"mm", "convolution"})])
def test_asymmetric_weights_of_pt2e_stay_outside(zero_point, outside):
    lowered = assert_right(as_pt2e_writes_it(zero_point), calls((2, 3, 4, 4)), atol=0.06)
    assert {"mm", "convolution"} & set(instructions(lowered)) == outside


def test_and_so_they_do_in_a_loop():
    def forward(self, x):
        return scan(lambda total, image: (total + 1, self.layers(image)), torch.zeros(1), x)

    assert_right(module(forward, layers=as_pt2e_writes_it(30)), calls((2, 2, 3, 4, 4)), atol=0.06)
