"""A cache that the caller owns: it is read where it lies, and can be saved and resumed."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_cases import SLOTS, WIDTH, attending, causal, dynamic, one_by_one, steps, window
from cache_cases import counting
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from harness import BACKENDS, checked, export, instructions, module, pure
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, checker, lower, lower_verified, pte
from unclone.backends.profiling.measure import profile

pytestmark = pytest.mark.slow

PAGE_BYTES = 64 * 2 * WIDTH * 4


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def lowered_once(backend="xnnpack"):
    return checked(counting(), steps(), dynamic(), caller_cache=True, backend=backend)


@parameterized.expand(BACKENDS)
def test_it_is_neither_copied_nor_returned(backend):
    lowered = lowered_once(backend)
    method = pte.read_program(lowered.buffer).methods["forward"]
    assert [method.tensor(index).mem_id for index in method.inputs[2:]] == [None] * 3
    assert len(method.outputs) == 1
    assert instructions(lowered).count("index_put_") == 2
    # Each of the three kinds of call gets the filled part of both as a view.
    assert instructions(lowered).count("empty") == 6
    assert [one.kind for one in lowered.report.requirements] == ["callers_cache"]
    layout = Runner(lowered.buffer).run("get_cache_layout").tolist()
    assert layout == [[4, 0, 0], *[[3 * PAGE_BYTES, 64, PAGE_BYTES]] * 2]


def test_two_conversations_and_one_that_is_resumed_from_the_file_alone():
    runner, models = Runner(lowered_once()), [counting(), counting()]
    caches = [runner.cache, runner.new_cache()]
    for turn, given in enumerate(steps([(0, 70), (0, 3), (70, 1), (3, 9)])):
        runner.cache = caches[turn % 2]
        torch.testing.assert_close(runner(*given), models[turn % 2](*given))
    caches[0].save("saved", 71)
    assert 0 < Path("saved").stat().st_size - 2 * 2 * PAGE_BYTES < 100

    other, (given,) = Runner(lowered_once().buffer), steps([(71, 5)])
    other.cache, tokens = other.load_cache("saved")
    runner.cache = caches[0]
    assert tokens == 71 and torch.equal(resumed := other(*given), runner(*given))
    torch.testing.assert_close(resumed, models[0](*given))


def test_a_narrow_rolling_cache_is_saved_with_its_table():
    options = {"cache_dtype": "int8", "rolling_cache": True, "caller_cache": True}
    *calls, last = steps([(at, 20) for at in range(0, 160, 20)])
    lowered = lower(export(attending(window), last), **options)
    runner, other = Runner(lowered), Runner(lowered)
    for given in calls:
        runner(*given)
    runner.cache.save("saved", 140)
    with pytest.raises(UncloneError, match="rolling cache"):
        other(*last)
    other.cache, _ = other.load_cache("saved")
    assert torch.equal(other(*last), runner(*last))


def _with_an_input(m, x, at, keys):
    keys[:, :, at] = x
    return F.scaled_dot_product_attention(x, keys, keys, causal(m, at))


class TestDonatedInputs:
    CALLS = [(*given, torch.randn(1, 4, SLOTS, WIDTH)) for given in one_by_one()]

    @parameterized.expand(BACKENDS)
    def test_it_is_read_in_pages_where_it_lies(self, backend):
        options = {"donate": ["keys"], "caller_cache": True, "backend": backend}
        lowered = checked(module(_with_an_input), self.CALLS, **options)
        assert "slice_copy" not in instructions(lowered)
        (x, at, _), keys = self.CALLS[3], torch.zeros(1, 4, SLOTS, WIDTH)
        Runner(lowered)(x, at, keys)
        # Position 64 is the first slot of the second page.
        assert torch.equal(keys.view(lowered.report.caches[0].shape)[1, :, 0], x[0, :, 0])

    @pytest.mark.version_independent
    def test_it_is_verified(self):
        program = export(module(_with_an_input), self.CALLS[0])
        assert lower_verified(program, donate=["keys"], caller_cache=True).verification.compared

    @pytest.mark.version_independent
    def test_methods_may_not_disagree_on_its_order(self):
        given = self.CALLS[0]
        programs = {
            "a": export(module(_with_an_input), given),
            "b": export(pure(torch.neg), given[2:]),
        }
        with pytest.raises(UncloneError, match="different orders"):
            lower(programs, donate=["a.keys"], caller_cache=True)


@pytest.mark.version_independent
class TestRefusals:
    def test_state_that_does_not_start_at_zero(self):
        with pytest.raises(UncloneError, match="'keys' does not start at zero"):
            lower(export(attending(causal, start=torch.ones), one_by_one()[0]), caller_cache=True)

    def test_no_state(self):
        program = export(pure(torch.sin), (torch.ones(2),))
        with pytest.raises(UncloneError, match="has no effect"):
            lower(program, caller_cache=True)
        with pytest.raises(UncloneError, match="keeps its own state"):
            Runner(lower(program)).new_cache()


@pytest.mark.version_independent
def test_it_can_be_profiled_with_the_models_own_inputs():
    (method,) = profile(lowered_once(), {"forward": copy.deepcopy(steps()[0])}).methods
    assert method.seconds > 0


@pytest.mark.version_independent
def test_the_checker_notices_a_cache_whose_update_the_caller_would_not_see():
    intents = {}

    def keep_intents(buffer, given):
        intents.update(given)
        return []

    with mock.patch.object(checker, "check", keep_intents):
        lowered = lower(export(counting(), one_by_one()[0]), caller_cache=True, backend="portable")
    assert checker.check(lowered.buffer, intents) == []

    def findings(edit):
        file = deserialize_pte_binary(lowered.buffer)
        edit(next(plan for plan in file.program.execution_plan if plan.name == "forward"))
        return {one.kind for one in checker.check(bytes(serialize_pte_binary(file)), intents)}

    def copied_in(plan):
        place = schema.AllocationDetails(1, plan.non_const_buffer_sizes[1], 0)
        plan.values[plan.inputs[2]].val.allocation_info = place
        plan.non_const_buffer_sizes[1] += 64

    def update_left_out(plan):
        calls = plan.chains[0].instructions
        put = [operator.name for operator in plan.operators].index("aten::index_put_")
        calls.remove(next(one for one in calls if getattr(one.instr_args, "op_index", -1) == put))

    assert findings(copied_in) == {"signature"}
    assert findings(update_left_out)
