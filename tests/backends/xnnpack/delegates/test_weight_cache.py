"""With XNNPACK's weight cache on, as on phones, no layer gets what was packed for another."""

import copy

import arm_host
import pytest
import torch
import torch.nn.functional as F
from arm_host import ArmModule, ArmRunner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.export import export as export_with_recipe
from external_constants import write_external_constants
from harness import calls, export, module, pure
from parameterized import parameterized
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from with_torchao import quantize

from unclone.backends import (
    CopyAwarePartitioner,
    checker,
    export_recipe,
    lower,
    separate_packed_weights,
)
from unclone.backends.stock import lower_stock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(arm_host.why_unavailable()), reason="the cache needs the Arm host"),
]
ROWS, IMAGE = (4, 32), (1, 4, 5, 5)
STATIC, PER_TENSOR = {"is_per_channel": True}, {"is_per_channel": False}
DYNAMIC = {"is_per_channel": True, "is_dynamic": True}


def seeded(make):
    torch.manual_seed(0)
    return make().eval().requires_grad_(False)


def linear(bias=False):
    return seeded(lambda: nn.Linear(32, 32, bias))


def changed(layer, weight=1.0, bias=1.0):
    """A power of two leaves the integers of a quantized weight as they are."""
    layer = copy.deepcopy(layer)
    for name, parameter in layer.named_parameters():
        parameter.mul_(weight if name == "weight" else bias)
    return layer


def program_of(model, x, settings):
    if settings == "blocks":
        quantize_(model := nn.Sequential(model), BLOCKS)
    elif settings:
        model = quantize(export(model, (x,)), [(x,)], **settings)
    return export(model, (x,))


BLOCKS = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))


def results(buffers, x, arena, methods=("forward",)):
    """All the files are loaded before the first is called."""
    loaded = [ArmModule(buffer, arena=arena) for buffer in buffers]
    return [y for one in loaded for name in methods for y in one.call(name, [x.clone()])]


def is_the_same_with_the_cache(buffers, x, **options):
    expected = results(buffers, x, "default", **options)
    return all(
        all(map(torch.equal, results(buffers, x, arena, **options), expected))
        for arena in ("garbage", "in_memory")
    )


def clashes(buffer):
    return [finding for finding in checker.check(buffer) if finding.kind == "weight-cache"]


def twice(layer):
    return module(lambda self, x: self.layer(self.layer(x).relu()), layer=layer)


def side_by_side(first, second):
    return module(lambda self, x: (self.first(x), self.second(x)), first=first, second=second)


def shifted(layer):
    """The two inputs have one scale and two zero points, so the biases' integers are equal."""
    return module(lambda self, x: (self.layer(x), self.layer(x.neg())), layer=layer)


def convolution(kind=nn.Conv2d, **options):
    return seeded(lambda: kind(4, 4, 3, padding=1, bias=False, **options))


def with_strides(*strides):
    def forward(self, x):
        return [F.conv_transpose2d(x, self.weight, stride=stride) for stride in strides]

    return module(forward, weight=convolution(nn.ConvTranspose2d).weight)


@parameterized.expand(
    [
        ("linear", lambda: twice(linear()), ROWS, STATIC),
        ("zero_points", lambda: shifted(linear(True)), ROWS, STATIC),
        ("depthwise", lambda: twice(convolution(groups=4)), IMAGE, PER_TENSOR),
        ("transposed", lambda: twice(convolution(nn.ConvTranspose2d)), IMAGE, STATIC),
        ("dynamic", lambda: side_by_side(linear(True), changed(linear(True), 1, 3)), ROWS, DYNAMIC),
        ("blocks", lambda: side_by_side(linear(), changed(linear(), 2)), ROWS, "blocks"),
        ("float_strides", lambda: with_strides((2, 3), (3, 2)), IMAGE, None),
    ]
)
def test_one_weight_that_a_method_packs_in_two_ways(_, make, shape, settings):
    (x,) = calls(shape)[0]
    program = program_of(make(), x, settings)
    edge = to_edge_transform_and_lower(program, partitioner=[CopyAwarePartitioner()])
    unnamed = edge.to_executorch().buffer
    assert clashes(unnamed) or is_the_same_with_the_cache([unnamed], x)
    lowered = lower(program)
    assert is_the_same_with_the_cache([lowered.buffer], x)
    for actual, expected in zip(
        results([lowered.buffer], x, "garbage"), tree_leaves(program.module()(x)), strict=True
    ):
        # A few quantization steps.
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.03 * expected.abs().max())


def test_stock_still_confuses_them():
    (x,) = calls(ROWS)[0]
    stock = lower_stock(program_of(twice(linear()), x, STATIC))
    assert clashes(stock.buffer) and not is_the_same_with_the_cache([stock.buffer], x)


def summing(inputs, outputs):
    ones = nn.Parameter(torch.ones(outputs, inputs))
    return module(lambda self, x: F.linear(x[:, :inputs], self.ones), ones=ones)


def after(function, layer):
    return nn.Sequential(pure(function), layer)


@parameterized.expand(
    [
        ("input_scales", lambda: (linear(), after(torch.exp, linear())), STATIC),
        ("biases", lambda: (linear(True), changed(linear(True), 1, 3)), DYNAMIC),
        ("block_scales", lambda: (linear(), changed(linear(), 2)), "blocks"),
    ]
)
def test_two_files_in_one_process(_, make, settings):
    (x,) = calls(ROWS)[0]
    programs = [program_of(model, x, settings) for model in make()]
    assert is_the_same_with_the_cache([lower(program).buffer for program in programs], x)


def test_unloading_a_file_leaves_the_weights_of_another():
    (x,) = calls(ROWS)[0]
    buffers = [lower(export(summing(*shape), (x,))).buffer for shape in ((32, 3), (3, 32))]
    first, second = (ArmModule(buffer, arena="garbage") for buffer in buffers)
    del first
    # The host drops unused files when it next loads one.
    ArmModule(buffers[0])
    torch.testing.assert_close(second.call("forward", [x])[0], summing(3, 32)(x))


def test_the_file_holds_the_weight_once():
    wide = seeded(lambda: nn.Linear(256, 256, bias=False))
    (x,) = calls((4, 256))[0]
    models = {"forward": twice(wide), "other": after(torch.exp, wide)}
    buffer = lower({name: program_of(model, x, STATIC) for name, model in models.items()}).buffer
    assert is_the_same_with_the_cache([buffer], x, methods=list(models))
    assert 1 < len(buffer) / wide.weight.numel() < 1.5


def test_weights_in_a_separate_file(tmp_path):
    given = calls(ROWS, count=1)
    model = program_of(twice(linear()), *given[0], STATIC).module()
    delegate_external_constants_pass_unlifted(model, lambda _: "weights")
    lowered = lower(torch.export.export(model, given[0]))
    data_path = write_external_constants(lowered, tmp_path)
    cached, plain = (
        ArmRunner(lowered, arena=arena, data_path=data_path) for arena in ("garbage", "default")
    )
    assert data_path and torch.equal(cached(*given[0]), plain(*given[0]))


def by_hand(program):
    edge = to_edge_transform_and_lower(program, partitioner=[CopyAwarePartitioner()])
    separate_packed_weights(edge)
    return edge.to_executorch().buffer


def by_recipe(program):
    example = [program.example_inputs[0]]
    return export_with_recipe(program.module(), example, export_recipe()).get_pte_buffer()


@parameterized.expand([(by_hand,), (by_recipe,)])
def test_other_pipelines(lowering):
    (x,) = calls(ROWS)[0]
    assert is_the_same_with_the_cache([lowering(program_of(twice(linear()), x, STATIC))], x)


def test_the_checker_finds_a_clash_between_methods_and_none_between_equal_layers():
    (x,) = calls(ROWS)[0]
    models = {"forward": linear(), "same": linear(), "other": after(torch.exp, linear())}
    stock = lower_stock({name: program_of(model, x, STATIC) for name, model in models.items()})
    assert [finding.method for finding in clashes(stock.buffer)] == ["other"]
    assert not clashes(lower_stock(export(twice(linear(True)), (x,))).buffer)


def test_a_trained_float_weight_keeps_its_name():
    program = export(twice(linear(True)), calls(ROWS)[0])
    edge = to_edge_transform_and_lower(program, partitioner=[CopyAwarePartitioner()])
    assert by_hand(program) == edge.to_executorch().buffer
