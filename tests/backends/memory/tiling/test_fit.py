import functools
import re
from unittest import mock

import arm_host
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, naive
from executorch.exir.passes import MemoryPlanningPass
from harness import CL, assert_matches_everywhere, calls, checked, decisions, export, module, pure
from parameterized import parameterized
from torch import nn
from with_torchao import quantize

from unclone.backends import ArenaPlanner, Runner, UncloneError, lower, pte
from unclone.backends.memory.tiling import search

IMAGES = calls((1, 2, 45, 20), count=2)


def bottleneck():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 24, 3, padding=1), nn.ReLU6()]
    layers += [nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.ReLU6(), nn.Conv2d(24, 2, 1)]
    return module(lambda self, x: x + self.layers(x), layers=nn.Sequential(*layers))


@functools.cache
def fitted(fit):
    return lower(export(bottleneck(), IMAGES[0]), backend="portable", fit=fit)


def arena(lowered):
    return lowered.report.stats.arena


def test_a_tighter_budget_is_met_at_a_higher_price():
    whole = fitted(None)
    budgets = [arena(whole) * 2 // 3, arena(whole) // 3]
    loose, tight = map(fitted, budgets)
    assert arena(tight) <= budgets[1] < arena(loose) <= budgets[0]
    assert whole.report.stats.instructions < loose.report.stats.instructions
    assert loose.report.stats.instructions < tight.report.stats.instructions
    assert_matches_everywhere(tight, bottleneck(), IMAGES)


def test_a_program_that_fits_is_unchanged():
    lowered = fitted(arena(fitted(None)))
    assert lowered.buffer == fitted(None).buffer
    assert [fit.stretches for fit in lowered.report.fits] == [[]]
    assert fitted(None).report.fits == []


def test_below_the_smallest_the_error_gives_it_and_its_tensors():
    smallest = arena(fitted("min"))
    assert arena(fitted(smallest)) == smallest
    wanted = rf"(?s)smallest arena reached is {smallest:,} bytes.*aten\.\w+ at .*: [\d,]+ bytes"
    with pytest.raises(UncloneError, match=wanted):
        fitted(smallest - 1)


def test_the_report_gives_the_price():
    whole, tiled = fitted(None).report.stats, fitted("min").report.stats
    (fit,) = fitted("min").report.fits
    assert (fit.arena_before, fit.arena) == (whole.arena, tiled.arena)
    assert fit.added_instructions == tiled.instructions - whole.instructions
    assert fit.added_method_memory == pytest.approx(tiled.method_memory - whole.method_memory, 0.02)
    assert fit.added_method_memory < fit.arena_before - fit.arena
    assert (fit.stretches[0].first, fit.stretches[0].shape) == ("layers.0", [1, 24, 45, 20])
    kept = decisions(fitted("min"), "kept")
    assert {copy.reason for copy in kept} == {"tiling moves rows into or out of a piece"}
    assert sum(copy.bytes for copy in kept) == tiled.bytes_copied


@parameterized.expand([(None,), ("min",)])
@pytest.mark.skipif(bool(arm_host.why_unavailable()), reason=str(arm_host.why_unavailable()))
def test_the_method_memory_is_what_cpp_takes(fit):
    measured = arm_host.method_memory(fitted(fit).buffer)
    assert fitted(fit).report.stats.method_memory == pytest.approx(measured, abs=200)


def test_no_tiling_costs_more_than_it_saves():
    small = calls((1, 2, 4, 2))
    program = export(bottleneck(), small[0])
    lowered = lower(program, backend="portable", fit="min")
    assert lowered.report.fits[0].stretches == []
    with pytest.raises(UncloneError, match="does not fit"):
        lower(program, backend="portable", fit=arena(lowered) - 16)


@parameterized.expand([("of one size", 1), ("that shrink", 0)])
@pytest.mark.version_independent
def test_the_search_grows_in_step_with_a_chain_of_blocks(_, padding):
    def operators_estimated(blocks):
        layers = (nn.Conv2d(4, 4, 3, 1, (padding, 1), groups=4) for _ in range(blocks))
        program = export(nn.Sequential(*layers).eval(), calls((1, 4, 96, 16))[0])
        with mock.patch.object(search, "Estimate", wraps=search.Estimate) as estimate:
            lower(program, backend="portable", fit="min")
        return sum(len(call.args[0].tiled) for call in estimate.call_args_list)

    assert 0 < operators_estimated(16) <= 2.75 * operators_estimated(8)


def depthwise(self, x):
    return self.mix(self.spread(x).relu()).mean((2, 3))


def feed_forward(self, x):
    return x + self.down(F.gelu(self.up(self.norm(x))))


LAYERS = {
    "spread": nn.Conv2d(2, 64, 1),
    "mix": nn.Conv2d(64, 64, 7, padding=3, groups=64),
    "norm": nn.LayerNorm(8),
    "up": nn.Linear(8, 256),
    "down": nn.Linear(256, 8),
}
TOKENS = (1, 1, 160, 8)


@parameterized.expand(
    [
        ("channels", depthwise, [(1, 2, 14, 14)], 1),
        ("tokens", feed_forward, [(1, 160, 8)], 0),
        ("queries", lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v), [TOKENS] * 3, 1),
    ]
)
def test_what_is_cut(_, forward, shapes, dim):
    model = module(forward, **LAYERS)
    (fit,) = checked(model, calls(*shapes, count=2), backend="portable", fit="min").report.fits
    assert [stretch.dim for stretch in fit.stretches] == [dim]
    assert fit.arena < fit.arena_before / 3


def test_channels_last_bands_are_placed_in_their_whole():
    images = [(x.to(memory_format=CL),) for (x,) in calls((1, 2, 48, 20), count=2)]
    layers = nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU(), nn.Conv2d(32, 2, 1))
    lowered = checked(layers.eval(), images, backend="portable", fit="min")
    assert lowered.report.fits[0].stretches
    assert lowered.report.stats.copies == 0


@parameterized.expand(
    [
        (
            "a dynamic size",
            bottleneck(),
            [{2: torch.export.Dim("rows", min=4, max=45)}],
            "portable",
        ),
        ("a delegate", bottleneck(), None, "xnnpack"),
        (
            "no rule",
            pure(lambda x: x.repeat(1, 12, 1, 1).flip(1, 2, 3).amax((1, 2, 3))),
            None,
            "portable",
        ),
    ]
)
def test_what_is_not_cut(_, model, dynamic, backend):
    lowered = lower(export(model, IMAGES[0], dynamic), backend=backend, fit="min")
    assert lowered.report.fits[0].stretches == []


def test_a_quantized_program_keeps_every_bit():
    model = quantize(export(bottleneck(), IMAGES[0]), IMAGES, is_per_channel=True)
    program = torch.export.export(model, IMAGES[0])
    whole, tiled = (lower(program, backend="portable", fit=fit) for fit in (None, "min"))
    assert arena(tiled) < arena(whole) / 2
    for inputs in IMAGES:
        assert torch.equal(Runner(tiled)(*inputs), Runner(whole)(*inputs))


def test_state_is_updated_once_after_all_bands_have_read_it():
    def forward(self, x):
        y = self.layers(x + self.total)
        self.total.add_(x)
        return y

    model = module(forward, layers=bottleneck(), total=torch.ones(IMAGES[0][0].shape))
    assert checked(model, IMAGES * 2, backend="portable", fit="min").report.fits[0].stretches


def test_with_a_memory_map_the_pieces_go_to_the_fast_memory():
    banks = TargetMemoryMap([Bank("fast", 48 << 10, mem_id=1), Bank("slow", 32 << 10, mem_id=2)])
    config = ExecutorchBackendConfig(memory_planning_pass=ArenaPlanner(memory_map=banks))
    options = {"backend": "portable", "backend_config": config}
    with pytest.raises(UncloneError, match="bytes short"):
        lower(export(bottleneck(), IMAGES[0]), **options)
    lowered = checked(bottleneck(), IMAGES, fit=80 << 10, **options)
    values = pte.read_program(lowered.buffer).methods["forward"].values
    planned = [value for value in values if isinstance(value, pte.Tensor) and value.mem_id]
    assert {tensor.mem_id for tensor in planned if tensor.shape[1:2] == (24,)} == {1}


@parameterized.expand([(0,), (-1,), (1.5,), (True,), ("smallest",), ("64KiB",)])
def test_a_bad_budget_is_refused(fit):
    with pytest.raises(UncloneError, match=re.escape(repr(fit))):
        lower(export(pure(torch.sin), IMAGES[0]), fit=fit)


def test_another_planner_is_refused():
    theirs = MemoryPlanningPass(MemoryPlanningAlgorithmSuite([naive]))
    config = ExecutorchBackendConfig(memory_planning_pass=theirs)
    with pytest.raises(UncloneError, match="`fit` needs unclone's planner"):
        lower(export(pure(torch.sin), IMAGES[0]), fit="min", backend_config=config)
