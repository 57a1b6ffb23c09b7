"""A call that the model or its export rules out fails, and changes no more state than eager's."""

import copy
import functools
import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from arm_host import ArmModule, arm_runners, why_unavailable
from attention_cases import attending, causal, steps
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.runtime import Runtime
from harness import BACKENDS, checked, decisions, export, instructions, module, pure, ramp
from parameterized import parameterized
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

from unclone.backends import ArenaPlanner, Runner, UncloneError, lower, lower_quantized
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.fx_passes import prepare
from unclone.fx_passes.conditions import size_conditions

INFERRED = Dim.DYNAMIC(min=2, max=12)
FAILS = (UncloneError, RuntimeError)


def _takes_only(lowered, model, good, bad):
    """Call the runtime itself, as an app does. A `Runner` would check some sizes first."""
    buffer = bytes(lowered.buffer)
    program = Runtime.get().load_program(buffer)
    hosts = [program.load_method("forward").execute]
    if not why_unavailable():
        hosts.append(functools.partial(ArmModule(buffer).call, "forward"))
    for call in hosts:
        for shapes in bad:
            with pytest.raises(RuntimeError):
                call([ramp(*shape) for shape in shapes])
        for shapes in good:
            inputs = [ramp(*shape) for shape in shapes]
            torch.testing.assert_close(call(inputs)[0], model(*inputs))


def _padded_if_odd(x):
    return (F.pad(x, (0, 1)) if x.shape[1] % 2 else x) * 2


N, M = Dim("n", min=1, max=8), Dim("m", min=1, max=8)
# The model, its dynamic sizes, the shapes that it takes (first the example's), and others.
SIZES = {
    "parity": (_padded_if_odd, [{1: INFERRED}], [[(2, 5)], [(2, 11)]], [[(2, 4)], [(2, 12)]]),
    "threshold": (
        lambda x: x + 1 if x.shape[0] > 4 else x,
        [{0: INFERRED}],
        [[(6, 2)], [(5, 2)]],
        [[(4, 2)]],
    ),
    "between_inputs": (
        lambda x, y: x.sum() + y.sum() * (2 if x.shape[0] * 0.5 < y.shape[0] else 3),
        [{0: INFERRED}, {0: INFERRED}],
        [[(6,), (4,)], [(11,), (6,)]],
        [[(8,), (4,)]],
    ),
    "negative_remainder": (
        lambda x: x + 1 if (x.shape[0] - 7) % 3 == 1 else x,
        [{0: INFERRED}],
        [[(8,)], [(2,)], [(5,)]],
        [[(3,)], [(6,)]],
    ),
    "declared_least": (lambda x: x[3] * 2, [{0: Dim("n", min=5, max=8)}], [[(5, 2)]], [[(4, 2)]]),
    "fixed_size": (lambda x: x / x.shape[1], [{0: N}], [[(3, 4)], [(8, 4)]], [[(3, 2)], [(2, 8)]]),
    "one_of_two_maxima": (
        lambda x: x[:, :8] * 2,
        [{0: N, 1: M}],
        [[(3, 4)], [(8, 8)], [(1, 1)]],
        [[(2, 9)], [(9, 2)]],
    ),
    "tied": (
        lambda x, y: x * y.shape[0],
        [{0: N}, {0: N}],
        [[(3,), (3,)], [(1,), (1,)]],
        [[(3,), (4,)]],
    ),
    "derived": (
        lambda x, y: x.sum() + y.sum(),
        [{0: 2 * N}, {0: 3 * N + 1}],
        [[(4,), (7,)], [(6,), (10,)]],
        [[(5,), (7,)], [(4,), (8,)]],
    ),
}


@parameterized.expand([(name, backend) for name in SIZES for backend in BACKENDS])
def test_sizes_that_export_rules_out_fail_the_call(name, backend):
    function, dynamic, good, bad = SIZES[name]
    model = pure(function)
    program = export(model, tuple(ramp(*shape) for shape in good[0]), dynamic)
    _takes_only(lower(program, backend=backend), model, good, bad)


def _odd_program(model=None, **options):
    shapes = torch.export.ShapesCollection()
    shapes[x := ramp(2, 5)] = {1: INFERRED}
    return torch.export.export(
        model or pure(_padded_if_odd), (x,), dynamic_shapes=shapes, **options
    )


def _called_by_keyword():
    model, shapes = nn.Sequential(pure(_padded_if_odd)).eval(), {"input": {1: INFERRED}}
    return torch.export.export(model, (), {"input": ramp(2, 5)}, dynamic_shapes=shapes)


def _saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def _three_lines(program):
    config = ExecutorchBackendConfig(memory_planning_pass=ArenaPlanner())
    return to_edge(prepare(program)).to_executorch(config)


ROUTES = {
    "strict": lambda: lower(_odd_program(module(lambda self, x: _padded_if_odd(x)), strict=True)),
    "called_input": lambda: lower(_odd_program(nn.Sequential(pure(_padded_if_odd)))),
    "saved": lambda: lower(_saved_and_loaded(_odd_program())),
    "decomposed": lambda: lower(_odd_program().run_decompositions()),
    "prepared": lambda: lower(prepare(_saved_and_loaded(_odd_program()))),
    "three_lines": lambda: _three_lines(_odd_program()),
    "three_lines_input": lambda: _three_lines(_odd_program(nn.Sequential(pure(_padded_if_odd)))),
    "three_lines_keyword": lambda: _three_lines(_called_by_keyword()),
}


@parameterized.expand(list(ROUTES))
def test_a_guard_survives_each_route(route):
    _takes_only(ROUTES[route](), _padded_if_odd, *SIZES["parity"][2:])


def test_a_guard_finds_its_input_among_dicts_and_keywords():
    model = module(lambda self, first, *, pair: _padded_if_odd(pair["b"]) + first + pair["a"])
    one, x = torch.ones(1), ramp(2, 5)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {1: INFERRED}
    given = {"pair": {"a": one.clone(), "b": x}}
    lowered = lower(torch.export.export(model, (one,), given, dynamic_shapes=shapes))
    assert "pair_b.shape[1] % 2 != 0" in decisions(lowered, "checked")[0].reason
    with pytest.raises(UncloneError):
        Runner(lowered.buffer)(one, one, ramp(2, 4))


def test_fixed_sizes_cost_no_instruction():
    assert instructions(checked(pure(torch.sin), [(ramp(3, 4),)], backend="portable")) == ["sin"]


@parameterized.expand(
    [
        "inputs[0].size()[0] ** 2 > 30",
        "math.floor(0.3 * torch.sym_float(inputs[0].size()[0])) == 1",
        "not (inputs[0].size()[0] > 3 and inputs[0].size()[0] < 6 or inputs[0].size()[0] == 9)",
        "max(1, 4 - inputs[0].size()[0], 2) == abs(inputs[0].size()[0] - 5)",
        "inputs[0].size()[0] == 0 or 12 % inputs[0].size()[0] == 0",
        "(3 - inputs[0].size()[0]) % 4 == (1 if inputs[0].size()[0] > 2 else 2)",
    ]
)
def test_conditions_mean_what_they_do_in_python(condition):
    for size in range(12):
        scope = {"inputs": [torch.empty(size)], "math": math, "torch": torch}
        assert size_conditions.holds(condition, [(size,)]) == eval(condition, scope)


def test_a_guard_that_the_runtime_cannot_check_is_refused():
    model = pure(lambda x: x + 1 if torch.sym_sqrt(x.shape[0]) > 2 else x)
    with pytest.raises(UncloneError, match="the runtime cannot check that"):
        lower(export(model, (ramp(6),), [{0: INFERRED}]))


def _asserts_before_the_update(self, x, at):
    torch._assert_async(at[0] < 3, "the index is small")
    return self.state.add_(x) * 1


def _asserts_without_a_message(self, x, at):
    torch._assert_async(7 - at)
    return self.state.add_(x) * 1


def _asserts_of_the_new_state(self, x, at):
    new = self.state + x * at
    torch._assert_async((new - self.state * 0).max() < 10_000 - 9_980 * at[0].eq(7), "it is small")
    self.state.copy_(new)
    return x * 1


def _asserts_long_after_its_result_is_ready(self, x, at):
    new = (x * x).sigmoid()
    torch._assert_async(~(~((new.sum() > -1) & (at < 3))).any(), "the index is small")
    return new


def _checks_a_number(self, x, at):
    number = at.item()
    torch._check((number != 7) & ((number < 3) | (number > 9)))
    return self.state.add_(x) + number


def _checks_a_number_that_it_does_not_use(self, x, at):
    torch._check(at.item() < 3)
    return self.state.add_(x) * at


def _checks_an_index(self, x, at):
    index = at.item()
    torch._check(index >= 0)
    torch._check(index < 3)
    return self.state.add_(x).repeat(3, 1)[index]


def _checks_an_index_in_a_branch(self, x, at):
    def checking(x, at):
        index = at[0].item()
        torch._check(index >= 0)
        torch._check(index < 3)
        return x.repeat(3, 1)[index].clone()

    return self.state.add_(torch.cond(at[0] > 1, checking, lambda x, at: x[0] * 3, (x, at))) * 1


def _asserts_in_a_branch(self, x, at):
    def checking(x, at):
        torch._assert_async(at[0] < 3, "the index is small")
        return x * 2

    return self.state.add_(torch.cond(at[0] > 1, checking, lambda x, at: x * 3, (x, at))) * 1


def _looks_up_before_the_update(self, x, at):
    new = self.state + x
    found = new.sin().index_select(0, at)
    self.state.copy_(new)
    return found


def _looks_up_beside_the_update(self, x, at):
    found = x.repeat(1, 9).sin().index_select(0, at)
    return found, self.state.add_(1) * 1


def _fails_in_a_later_turn(self, x, at):
    def turn(carry, row):
        return carry + x.index_select(0, row[None]), row.clone()

    last, _ = scan(turn, self.state.clone(), torch.cat([at * 0, at * 0, at]))
    self.state.copy_(last)
    return x * 1


FAILING = [
    _asserts_before_the_update,
    _asserts_without_a_message,
    _asserts_of_the_new_state,
    _asserts_long_after_its_result_is_ready,
    _checks_a_number,
    _checks_a_number_that_it_does_not_use,
    _checks_an_index,
    _checks_an_index_in_a_branch,
    _asserts_in_a_branch,
    _looks_up_before_the_update,
    _looks_up_beside_the_update,
    _fails_in_a_later_turn,
]


def _also_returning_state(forward):
    def with_state(self, x, at):
        before = self.state.clone()
        return before, forward(self, x, at)

    return with_state


@parameterized.expand([(f.__name__, f, backend) for f in FAILING for backend in BACKENDS])
def test_a_failed_call_leaves_the_state_as_it_was(_, forward, backend):
    model = module(_also_returning_state(forward), state=ramp(3, 4))
    x, good, bad = ramp(3, 4), torch.tensor([2]), torch.tensor([7])
    lowered = lower(export(model, (x, good)), backend=backend)
    for runner in itertools.chain([Runner(lowered)], (one for _, one in arm_runners(lowered))):
        eager = copy.deepcopy(model)
        torch.testing.assert_close(runner(x, good), eager(x, good))
        for failing in (runner, eager):
            with pytest.raises((*FAILS, IndexError)):
                failing(x, bad)
        torch.testing.assert_close(runner(x, good), eager(x, good))


def test_updates_that_the_model_makes_before_a_lookup_stay_in_place():
    def forward(self, x, at):
        self.keys.index_copy_(0, at, x)
        found = self.keys.index_select(0, at - 1)
        self.values.index_copy_(0, at, found)
        torch._assert_async(self.values.sum() < 1e9, "the values are small")
        return found

    model = module(forward, keys=ramp(64, 4), values=ramp(64, 4))
    found = instructions(checked(model, [(ramp(1, 4), torch.tensor([at])) for at in (3, 4)]))
    assert found.count("index_put_") == 2
    assert "copy_" not in found


@pytest.mark.long
def test_a_guard_survives_quantization():
    model = module(
        lambda self, x: self.layer(x[:-1] if x.shape[0] % 2 else x), layer=nn.Linear(32, 8)
    )
    program = export(model, (ramp(5, 32),), [{0: INFERRED}])
    for settings in ({"quantize": "int8"}, {"qlinear": "8da8w"}):
        lowered = lower_quantized(program, [(ramp(5, 32),), (ramp(7, 32),)], **settings)
        assert Runner(lowered.buffer)(ramp(7, 32)).shape == (6, 8)
        with pytest.raises(CallFailed):
            Runner(lowered.buffer)(ramp(6, 32))


def test_a_check_of_two_rows_is_kept_beside_nms():
    """torchvision claims that of its own result, where it is untrue."""

    def forward(boxes, scores):
        good = scores[scores > 0]
        torch._check(good.shape[0] >= 2)
        return good.sum(), torchvision.ops.nms(boxes, scores, 0.5)

    boxes, scores = torch.tensor([[0.0, 0, 4, 4]] * 3), torch.tensor([3.0, 2, 1])
    lowered = checked(pure(forward), [(boxes, scores)])
    with pytest.raises(UncloneError):
        Runner(lowered)(boxes, scores - 2.5)


def _signal(spectra, window):
    return torch.istft(torch.view_as_complex(spectra), 8, 4, window=window)


@pytest.mark.slow
@pytest.mark.long
def test_windows_that_leave_gaps_fail_the_call():
    spectra, hann = ramp(5, 6, 2), torch.hann_window(8)
    runner = Runner(checked(pure(_signal), [(spectra, hann)], backend="portable"))
    gaps = (torch.arange(8) % 4 != 1) * hann
    for failing in (runner, _signal):
        with pytest.raises(FAILS):
            failing(spectra, gaps)


@parameterized.expand([("holds", 0), ("never_holds", 5)])
def test_an_assertion_on_constants_is_settled_at_export(_, least):
    def forward(self, x):
        torch._assert_async((self.table > least).all(), "the table is large")
        return x.sin()

    program = export(module(forward, table=ramp(3)), (ramp(2),))
    if least:
        with pytest.raises(UncloneError, match="Every call would fail.*the table is large"):
            lower(program, backend="portable")
    else:
        assert instructions(lower(program, backend="portable")) == ["sin"]


@parameterized.expand(BACKENDS)
def test_a_value_that_overflows_a_float16_cache_fails_the_call(backend):
    model, (first, second) = attending(causal), steps([(0, 1), (1, 1)])
    lowered = lower(export(model, first), backend=backend, cache_dtype="float16")
    for runner in itertools.chain([Runner(lowered)], (one for _, one in arm_runners(lowered))):
        with pytest.raises(FAILS):
            runner(second[0] * 1e6, second[1])
        # The next text would attend to an infinity that the failed call had left in its page.
        expected = copy.deepcopy(model)(*first)
        torch.testing.assert_close(runner(*first), expected, rtol=2e-3, atol=2e-3)
