"""The kernels exist only on a board, so the files run on their reference operators."""

import copy
import functools
from unittest import mock

import cortex_m_programs
import pytest
import torch
from any_tiling import any_tiling
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.export import ExportRecipe, LoweringRecipe
from executorch.export import export as export_with
from harness import CL, calls, instructions, module
from parameterized import parameterized
from random_networks import CONVOLUTIONAL, PADS_AND_SUMS, random_network
from reference_machine import ReferenceMachine
from torch import nn

from unclone.backends import ArenaPlanner, UncloneError, checker, export_recipe, lower, pte
from unclone.backends.memory.tiling import cortex_m
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.verify import verify

SHAPE = (1, 4, 41, 24)
CONTIGUOUS = torch.contiguous_format


def forward(self, x):
    y = self.mix(self.spread(x).relu()).relu()
    y = x + self.gather(y)
    return self.pool(y * y.sigmoid())


@functools.cache
def program():
    torch.manual_seed(0)
    model = module(
        forward,
        spread=nn.Conv2d(4, 48, 3, padding=1),
        mix=nn.Conv2d(48, 48, 3, padding=1, groups=48),
        gather=nn.Conv2d(48, 4, 1),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    return cortex_m_programs.quantized(model, torch.randn(SHAPE))


@functools.cache
def stock():
    return cortex_m_programs.lowered_by_stock(program())


@functools.cache
def ours(fit=None):
    return cortex_m_programs.lowered(program(), fit=fit)


def assert_same_bits(buffer, expected, shape=SHAPE):
    cortex_m_programs.assert_same_bits(buffer, expected, shape)


def test_lower_takes_the_pass_manager_and_gives_integer_ends():
    assert all(op.startswith("quantized_") for op in instructions(ours()))
    assert_same_bits(ours().buffer, stock())
    assert ours().report.stats.arena <= inspect_pte(stock()).arena
    given, returned = ours().report.quantized_io
    (x,) = calls(SHAPE)[0]
    integers = (x / given.scale + given.zero_point).round().clamp(given.quant_min, given.quant_max)
    (result,) = ReferenceMachine(ours().buffer)(integers.to(torch.int8))
    floats = (result.float() - returned.zero_point) * returned.scale
    assert (floats - program().module()(x)).abs().mean() < returned.scale


def test_bands_get_the_scratch_of_the_processor_that_is_named():
    passes = CortexMPassManager(None, target_config=CortexMTargetConfig(cpu=CortexM.M4))
    machine = ReferenceMachine(
        lower(program(), transform_passes=passes, quantized_io=True, fit="min").buffer
    )
    machine(torch.zeros(SHAPE, dtype=torch.int8))
    assert all(scratch == m4 for *_, (_, m4), scratch in machine.paths)
    assert any(scratch != m55 for *_, (m55, _), scratch in machine.paths)


def test_a_processor_that_is_not_named_is_refused():
    unnamed = CortexMPassManager(None)
    for passes in (unnamed, [unnamed], {"forward": unnamed}):
        with pytest.raises(UncloneError, match="Name your Cortex-M"):
            lower(program(), transform_passes=passes)
    for hook in ("edge_transform_passes", "edge_manager_transform_passes"):
        base = ExportRecipe(lowering_recipe=LoweringRecipe(**{hook: [lambda *_: unnamed]}))
        with pytest.raises(UncloneError, match="Name your Cortex-M"):
            export_with(nn.ReLU(), calls((2,)), export_recipe(base, backend="portable"))


def test_a_pass_manager_stands_for_its_backend():
    manager = CortexMPassManager(None, target_config=cortex_m_programs.M55)
    lowered = lower(program(), transform_passes=manager, quantized_io=True)
    assert lowered.buffer == ours().buffer and lowered.report.backend == "cortex-m55"


def test_it_is_verified_on_the_portable_kernels():
    assert "cortex_m::quantized_conv2d.out" in str(ours().report.stats)
    assert verify(ours(), program()).not_run == ("Cortex-M",)


def test_the_recipe_takes_the_processors_name():
    recipe = export_recipe(ExportRecipe(strict=False), backend="cortex-m4")
    inputs = (torch.randn(SHAPE).to(memory_format=CL),)
    session = export_with(program().module(check_guards=False), [inputs], recipe)
    assert b"cortex_m::quantized_conv2d" in session.get_pte_buffer()


def test_the_planner_works_alone():
    buffer = cortex_m_programs.lowered_by_stock(program(), memory_planning_pass=ArenaPlanner())
    assert_same_bits(buffer, stock())
    assert inspect_pte(buffer).arena <= inspect_pte(stock()).arena
    assert checker.check(buffer) == checker.check(stock()) == []


def test_a_tiled_program_keeps_every_bit():
    assert ours("min").report.stats.arena < inspect_pte(stock()).arena / 2
    assert_same_bits(ours("min").buffer, stock())


@parameterized.expand([(seed,) for seed in range(4)])
def test_a_random_network_in_random_pieces(seed):
    kinds, layout = (PADS_AND_SUMS, CONTIGUOUS) if seed % 4 == 3 else (CONVOLUTIONAL, CL)
    model, shape = random_network(seed, kinds)
    quantized = cortex_m_programs.quantized(model, torch.randn(shape), layout)
    with any_tiling(seed, finest=0.5):
        tiled = cortex_m_programs.lowered(quantized, fit="min")
    assert tiled.report.fits[0].stretches
    assert_same_bits(tiled.buffer, cortex_m_programs.lowered(quantized).buffer, shape)


@parameterized.expand(
    [
        ("a dilated 1x1", nn.Conv2d(4, 8, 1, (1, 2), dilation=(2, 1)), CL),
        ("a padded 1x1", nn.Conv2d(4, 8, 1, (1, 2), padding=(0, 1)), CL),
        ("a thickly padded depthwise", nn.Conv2d(4, 4, 3, padding=(2, 1), groups=4), CL),
        ("a contiguous pad", nn.ZeroPad2d(1), CONTIGUOUS),
    ]
)
def test_no_band_makes_a_kernel_take_other_code(_, layer, layout):
    shape = (1, 4, 6, 8)
    quantized = cortex_m_programs.quantized(layer, torch.randn(shape), layout)
    whole = cortex_m_programs.lowered(quantized).buffer

    def in_thinnest_bands():
        with any_tiling(0, finest=1, axes=[2 if layout is CL else 1]):
            return cortex_m_programs.lowered(quantized, fit="min")

    tiled = in_thinnest_bands()
    assert tiled.report.fits[0].stretches
    assert_same_bits(tiled.buffer, whole, shape)
    with mock.patch.object(cortex_m, "_choosing_alike", lambda call, cut, choice: cut):
        unchecked = in_thinnest_bands()
    with pytest.raises((AssertionError, RuntimeError)):
        assert_same_bits(unchecked.buffer, whole, shape)


def test_a_constant_result_fails_the_comparison():
    layer = nn.Conv2d(4, 4, 1)
    nn.init.zeros_(layer.weight)
    quantized = cortex_m_programs.quantized(layer, torch.randn(SHAPE))
    buffer = cortex_m_programs.lowered(quantized).buffer
    with pytest.raises(AssertionError, match="does not depend on the input"):
        assert_same_bits(buffer, buffer)


def in_place(lowered):
    method = pte.read_program(lowered.buffer).methods["forward"]
    return {
        call.op.removeprefix("cortex_m::quantized_").removesuffix(".out")
        for call in method.instructions
        for result in [method.tensor(call.args[-1])]
        for operand in (method.values[index] for index in call.args[:-2])
        if isinstance(operand, pte.Tensor) and operand.mem_id and operand.nbytes
        if operand.offset < result.offset + result.nbytes
        and result.offset < operand.offset + operand.nbytes
    }


def test_only_elementwise_kernels_run_in_place():
    assert in_place(ours()) == {"add", "mul"}
    assert in_place(cortex_m_programs.lowered(program(), in_place_kernels=False)) == set()


@parameterized.expand([("its input", 0), ("its result", -1)])
def test_the_checker_finds_scratch_that_lies_on(_, position):
    edited = copy.deepcopy(ours().manager.executorch_program)
    method = next(plan for plan in edited.execution_plan if plan.name == "forward")
    arguments = method.chains[0].instructions[0].instr_args.args
    scratch, victim = (method.values[arguments[at]].val for at in (-3, position))
    assert scratch.sizes[0] > 0 and len(scratch.sizes) == 1
    scratch.allocation_info = victim.allocation_info
    findings = checker.check(bytes(serialize_pte_binary(PTEFile(edited))))
    assert findings and findings[0].instruction == 0


def test_a_layer_that_the_passes_leave_on_raw_integers_is_refused():
    def joined(self, x):
        return torch.cat([self.left(x), self.right(x).relu()], 1)

    model = module(joined, left=nn.Conv2d(4, 4, 1), right=nn.Conv2d(4, 4, 1))
    quantized = cortex_m_programs.quantized(model, torch.randn(1, 4, 5, 5))
    assert "convolution" in instructions(cortex_m_programs.lowered_by_stock(quantized))
    with pytest.raises(UncloneError, match=r"no kernel for aten.convolution at .* raw integers"):
        cortex_m_programs.lowered(quantized)
