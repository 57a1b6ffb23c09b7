"""State starts at zero in an arena that nobody cleared. `checked` tries one full of garbage."""

import functools
from unittest import mock

import pytest
import torch
from attention_cases import attending, causal, steps, window
from executorch.exir import ExecutorchBackendConfig, schema, to_edge
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir.banked_memory_planning import Bank, TargetMemoryMap
from executorch.exir.passes import MemoryPlanningPass
from executorch.export import export as export_with
from executorch.runtime import Runtime
from harness import BACKENDS, assert_matches_everywhere, calls, checked, export, module, ramp
from parameterized import parameterized

from unclone.backends import ArenaPlanner, UncloneError, checker, export_recipe, lower, pte
from unclone.backends.memory import initial_state
from unclone.backends.pte.first_call import clearings
from unclone.fx_passes import RemoveCopies, prepare

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Methods share")]

SHAPE = (64, 64)
NBYTES, ONES = 4 * 64 * 64, torch.ones(SHAPE)


def counter(shape=SHAPE):
    return module(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(shape))


def planned_by(planner, **config):
    return ExecutorchBackendConfig(memory_planning_pass=planner, **config)


def clearings_of(buffer, method="forward"):
    return clearings(pte.read_program(buffer).methods[method])


def loader(buffer):
    """Loads methods into one set of arenas, which keeps what earlier ones left there."""
    return Runtime.get().load_program(bytes(buffer))._program.load_method


def assert_counts_from_zero_in_a_used_arena(buffer):
    load = loader(buffer)
    for _ in range(2):
        forward = load("forward")
        assert [forward([ONES])[0].unique().item() for _ in range(3)] == [2, 4, 6]


@parameterized.expand(BACKENDS)
def test_large_state_is_cleared_once_and_costs_neither_file_nor_arena(backend):
    def forward(m, x):
        m.odd.add_(1)
        return m.total.add_(x).sum(0) + m.start.add_(1) + m.odd.sum()

    members = {"total": torch.zeros(4096, 64), "odd": torch.zeros(3, dtype=torch.int8)}
    model, all_calls = module(forward, **members, start=ramp(64)), calls((64,))
    cleared = lower(export(model, all_calls[0]), backend=backend)
    assert_matches_everywhere(cleared, model, all_calls, rtol=1e-3, atol=1e-3)
    stored = lower(export(model, all_calls[0]), backend=backend, store_zero_state=True)
    assert cleared.report.requirements == [] and not clearings_of(stored.buffer)
    assert len(cleared.buffer) < len(stored.buffer) - members["total"].nbytes + 1024
    (ours,), (plain,) = cleared.report.stats.methods, stored.report.stats.methods
    assert ours.arena <= plain.arena + 16
    for figure in ("peak_live", "copies", "bytes_copied"):
        assert getattr(ours, figure) == getattr(plain, figure)


def test_small_state_is_stored():
    assert not clearings_of(checked(counter(1000), calls((1000,))).buffer)


@parameterized.expand(
    [
        (causal, {"cache_dtype": "int8"}),
        (window, {"cache_dtype": "float16", "rolling_cache": True}),
    ]
)
def test_a_cache_with_its_scales_and_table(mask, options):
    # Later slots are read before any is written.
    all_calls = steps([(0, 20), (20, 20), (100, 20)] if mask is causal else [(0, 20), (20, 20)])
    with mock.patch.object(initial_state, "_ZERO_BYTES", 0):
        lowered = lower(export(attending(mask), all_calls[0]), **options)
    assert clearings_of(lowered.buffer)
    assert_matches_everywhere(lowered, attending(mask), all_calls, atol=0.05, rtol=0)


def test_a_method_that_starts_with_a_branch_or_a_loop():
    def forward(m, x):
        step = torch.cond(m.is_on, torch.sin, torch.cos, (x,))
        return m.total.add_(torch._higher_order_ops.map(lambda row: row * 2, step)) + 1

    model = module(forward, total=torch.zeros(SHAPE), is_on=torch.tensor([True]))
    assert len(clearings_of(checked(model, calls(SHAPE), backend="portable").buffer)) == 1


def test_the_recipe_and_the_planner_alone_clear_too():
    recipe = export_recipe(backend="portable")
    edge = to_edge(prepare(export(counter(), (ONES,)))).transform([RemoveCopies()])
    for buffer in (
        export_with(counter(), [(ONES,)], recipe).get_pte_buffer(),
        edge.to_executorch(planned_by(ArenaPlanner())).buffer,
    ):
        assert len(buffer) < NBYTES and checker.check(buffer) == []
        assert_counts_from_zero_in_a_used_arena(buffer)


def test_a_planner_of_the_users():
    config = planned_by(type("Theirs", (MemoryPlanningPass,), {})())
    assert clearings_of(checked(counter(), calls(SHAPE), backend_config=config).buffer)


def test_named_state_is_cleared_by_loading_so_that_the_app_can_then_write_to_it():
    config = ExecutorchBackendConfig(emit_mutable_buffer_names=True)
    lowered = checked(counter(), calls(SHAPE), backend_config=config)
    assert not clearings_of(lowered.buffer) and len(lowered.buffer) < NBYTES / 2
    assert_counts_from_zero_in_a_used_arena(lowered.buffer)


def test_the_flag_counts_against_a_budget_and_a_bank():
    program = export(counter(), (ONES,))
    needed = lower(program, backend="portable").report.stats.arena
    assert lower(program, backend="portable", fit=needed).report.fits[0].arena == needed

    def in_banks(*sizes):
        banks = [Bank(f"bank{at}", size, mem_id=at) for at, size in enumerate(sizes, 1)]
        config = planned_by(ArenaPlanner(memory_map=TargetMemoryMap(banks)))
        return lower(program, backend="portable", backend_config=config)

    assert_counts_from_zero_in_a_used_arena(in_banks(needed - 16, 16).buffer)
    with pytest.raises(UncloneError, match="flag.*16 more bytes"):
        in_banks(needed - 16)


METHODS = {
    "add": lambda m, x: m.total.add_(x) * 1,
    "read": lambda m, x: m.total * x,
    "alone": lambda m, x: m.own.add_(x) * 1,
}


@functools.cache
def with_intents(*names):
    state = {"total": torch.zeros(SHAPE), "own": torch.zeros(SHAPE)}
    programs = {name: export(module(METHODS[name], **state), (ONES,)) for name in names}
    with mock.patch.object(checker, "check", wraps=checker.check) as check:
        lower(programs, backend="portable", share_state=True)
    return check.call_args.args


@parameterized.expand([("all_first",), ("at_the_first_call",)])
def test_shared_state_is_cleared_once_for_all_methods(when):
    names = ("add", "read", "alone")
    load = loader(with_intents(*names)[0])
    for _ in range(2 if when == "all_first" else 1):
        method = functools.cache(load)
        for name in names if when == "all_first" else ():
            method(name)
        order = ("add", "alone", "read", "add", "alone", "read")
        seen = [method(name)([ONES])[0].unique().item() for name in order]
        assert seen == [1, 1, 1, 2, 2, 2]


class Editable:
    def __init__(self, file, name):
        self.file = file
        self.plan = next(plan for plan in file.program.execution_plan if plan.name == name)
        self.instructions = self.plan.chains[0].instructions
        test, fill, *others = (one.instr_args for one in self.instructions[:4])
        reset = next(one for one in others if isinstance(one, schema.KernelCall))
        self.flags, self.own_flag = self.value(test.cond_value_index), self.value(reset.args[-1])
        self.fill, self.cleared = fill, self.value(fill.args[-1])
        self.input = self.value(self.plan.inputs[0])

    def value(self, index):
        return self.plan.values[index].val

    def add(self, value):
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1


def _move(tensor, offset):
    tensor.allocation_info.memory_offset_low += offset


def _fills_with_ones(method):
    method.fill.args[1] = method.add(schema.Int(1))


def _misses_the_start(method):
    _move(method.cleared, 8)


def _clears_the_input(method):
    method.cleared.allocation_info = method.input.allocation_info


def _flag_is_not_set(method):
    method.own_flag.data_buffer_idx = 0


def _flag_is_set_to_false(method):
    method.file.mutable_data[method.own_flag.data_buffer_idx].storage = b"\0"


def _flag_lies_on_the_input(method):
    method.own_flag.allocation_info = method.input.allocation_info


def _resets_its_flag_only_if_it_clears(method):
    method.instructions[2:4] = method.instructions[3:1:-1]
    for jump in (method.instructions[0], method.instructions[3]):
        jump.instr_args.destination_instruction = 4


def _tests_only_its_own_flag(method):
    _resets_its_flag_only_if_it_clears(method)
    method.flags.sizes, method.flags.allocation_info = [1], method.own_flag.allocation_info


def _has_the_other_methods_flag(method):
    _move(method.own_flag, 1)


@parameterized.expand(
    [
        (_fills_with_ones, ["alone"], "does not fill with zeros"),
        (_misses_the_start, ["alone"], "starts as whatever the arena held"),
        (_clears_the_input, ["alone"], "hold an input"),
        (_flag_is_not_set, ["alone"], "loading does not set the flag"),
        (_flag_is_set_to_false, ["alone"], "loading does not set the flag"),
        (_flag_lies_on_the_input, ["alone"], "overwrites the flags"),
        (_resets_its_flag_only_if_it_clears, ["add", "read", "alone"], "nothing resets it"),
        (_tests_only_its_own_flag, ["add", "read", "alone"], "may have written"),
        (_has_the_other_methods_flag, ["add", "read", "alone"], "no method sets all the flags"),
    ]
)
@pytest.mark.version_independent
def test_the_checker_finds_a_faulty_clearing(spoil, names, message):
    buffer, intents = with_intents(*names)
    spoil(Editable(file := deserialize_pte_binary(buffer), names[0]))
    findings = checker.check(bytes(serialize_pte_binary(file)), intents)
    assert any(one.kind == "first-call" and message in one.message for one in findings), findings


def test_a_file_that_does_not_clear_is_never_returned():
    refused = pytest.raises(UncloneError, match="total starts as whatever the arena held")
    with mock.patch("unclone.backends.memory.clearing.clear_marked_state"), refused:
        lower(export(counter(), (ONES,)), backend="portable")
