"""A few generated programs, the same in every run. `long_run.py` runs thousands."""

import random
import re
import runpy
import sys
from dataclasses import replace
from functools import partial

import arm_host
import pytest
from fuzzer import oracle
from fuzzer.features import FEATURES, features, is_basic
from fuzzer.generator import generate, programs
from fuzzer.outcome import judge
from fuzzer.program import Input, Method, Output, Program
from fuzzer.reference import Discarded
from hypothesis import HealthCheck, Phase, given, note, reject, settings

from unclone.backends.runtime.loaded_method import CallFailed

# isort: split
import torch

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


@settings(
    max_examples=16,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_generated_programs_match_eager(program):
    note(program.source())
    try:
        program.check()
    except Discarded:
        reject()


@pytest.mark.parametrize("seed", range(4))
def test_generated_convolutions_match_eager_in_any_scheme(seed):
    try:
        generate(random.Random(seed), "winograd").check()
    except Discarded as reason:
        pytest.skip(str(reason))


def test_a_seed_fixes_the_program():
    assert generate(random.Random(1)).source() == generate(random.Random(1)).source()


def test_every_feature_is_generated_and_half_of_the_programs_are_basic():
    found = [features(generate(random.Random(seed))) for seed in range(200)]
    assert set().union(*found) == set(FEATURES)
    assert 0.4 < sum(map(is_basic, found)) / len(found) < 0.6


def assert_told_apart(program, accepted, rejected, symptom, donate=()):
    """`accepted` and `rejected` take a new eager model, and give what stands in for the runtime."""

    def compare_both(defined):
        _, expected = oracle.prepare(defined)

        def compare(make_run):
            torch.manual_seed(0)
            run = make_run(defined["Model"]().requires_grad_(False))
            oracle.compare(run, defined, expected, donate)

        compare(accepted)
        with pytest.raises(oracle.WrongResult, match=symptom):
            compare(rejected)

    program.check(compare_both)


def right(x, y):
    return x.clone(), y.add_(1) * 2


def wrong_output(x, y):
    return x.flip(0), y.add_(1) * 2


def lost_mutation(x, y):
    return x.clone(), (y + 1) * 2


def overwritten_input(x, y):
    results = right(x, y)
    x.add_(1e-6)
    return results


def shared_clone(x, y):
    return x, y.add_(1) * 2


@pytest.mark.parametrize(
    ("run", "donate", "symptom"),
    [
        (wrong_output, [], "output 0 differs"),
        (lost_mutation, ["y"], "mutated input y"),
        (overwritten_input, [], "input x was overwritten"),
        (shared_clone, ["x"], "the clone in output 0 is in x"),
    ],
)
def test_the_oracle_notices(run, donate, symptom):
    program = Program(
        inputs=(Input("x", "values(call, 4)"), Input("y", "values(9 + call, 4)")),
        members={},
        methods=(
            Method(
                "forward", ("y.add_(1)",), (Output("x.clone()", is_clone=True), Output("y * 2"))
            ),
        ),
    )

    def stand_in(function):
        return lambda model: lambda method, *inputs: function(*inputs)

    assert_told_apart(program, stand_in(right), stand_in(run), symptom, donate)


LAYER = Program(
    inputs=(Input("x", "values(call, 6, 8)"),),
    members={"layer": "self.layer = nn.Linear(8, 8)"},
    methods=(Method("forward", (), (Output("self.layer(x).relu()"),)),),
)
HALF_LAYER = replace(
    LAYER,
    inputs=(Input("x", "values(call, 6, 8).half()"),),
    members={"layer": "self.layer = nn.Linear(8, 8).half()"},
    is_half=True,
)


@pytest.mark.parametrize(
    "program",
    [
        HALF_LAYER,
        replace(LAYER, quantization={"is_dynamic": False, "is_per_channel": False}),
        replace(LAYER, quantization={"is_dynamic": True, "is_per_channel": True}),
        replace(LAYER, options={"qlinear": "8da8w"}),
        replace(LAYER, options={"static_int8": 0}),
    ],
    ids=["half", "static", "dynamic", "ours", "our static"],
)
def test_a_coarse_tolerance_allows_rounding_and_no_more(program):
    def in_single_precision(scale):
        return lambda model: lambda method, x: [(model.float()(x.float())[0] * scale).to(x.dtype)]

    assert_told_apart(program, in_single_precision(1), in_single_precision(1.1), "0 differs")


def test_a_program_that_amplifies_rounding_is_discarded():
    amplified = Method("forward", (), (Output("(self.layer(x) * 100).sin()"),))
    with pytest.raises(Discarded, match="too sensitive"):
        replace(HALF_LAYER, methods=(amplified,)).check(oracle.prepare)


def test_a_program_whose_state_amplifies_rounding_is_discarded():
    growing = Method("forward", ("self.total.mul_(1000)",), (Output("self.total.sin()"),))
    members = {"total": 'self.register_buffer("total", values(0, 4))'}
    with pytest.raises(Discarded, match="too sensitive"):
        replace(LAYER, members=members, methods=(growing,)).check(oracle.prepare)


def test_an_outcome_names_the_rules_that_fired():
    twice = Output("self.fc(self.fc(self.conv(x).sigmoid() * x).relu())")
    program = Program(
        inputs=(Input("x", "values(call, n, 4, 6)", (0,)),),
        members={
            "conv": "self.conv = nn.Conv1d(4, 4, 1)",
            "fc": "self.fc = nn.Linear(6, 6, False)",
        },
        methods=(Method("forward", (), (twice,)),),
        sizes=(5, 2, 64, 16),
        quantization={"is_dynamic": False, "is_per_channel": True},
    )
    outcome = judge(program)
    assert outcome.status == "passed", outcome.symptom
    assert outcome.reached >= {
        "one weight packed in two ways",
        "relayout, of a dynamic program",
        "relayout, of a quantized program",
    }


SHARED_STATE = Program(
    inputs=(Input("x", "values(call, 4)"),),
    members={"total": 'self.register_buffer("total", torch.zeros(4))'},
    methods=(
        Method("forward", ("self.total.add_(x)",), (Output("x * 2"),)),
        Method("second", (), (Output("self.total * x"),)),
    ),
)


def test_the_oracle_notices_state_that_methods_do_not_share():
    def shared(model):
        return lambda method, x: getattr(model, method)(x)

    def apart(model):
        models = {"forward": model, "second": type(model)()}
        return lambda method, x: getattr(models[method], method)(x)

    assert_told_apart(SHARED_STATE, shared, apart, "call 1: output 0 differs")


ASSERTING = replace(
    SHARED_STATE,
    inputs=(*SHARED_STATE.inputs, Input("k", "torch.tensor(1)", ruled_out="torch.tensor(0)")),
    methods=(
        Method(
            "forward", ("torch._assert_async(k)", "self.total.add_(x)"), (Output("self.total * 2"),)
        ),
    ),
)


@pytest.mark.parametrize(
    ("fails", "updates", "symptom"),
    [(False, False, "call 0: it takes a value of k"), (True, True, "call 0: output 0 differs")],
)
def test_the_oracle_notices_a_call_that_does_not_fail_or_that_changes_state(
    fails, updates, symptom
):
    def on_a_bad_call(fails, updates):
        def run(model, method, x, k):
            if k:
                return model(x, k)
            model.total.add_(x * updates)
            if fails:
                raise CallFailed
            return [x]

        return lambda model: partial(run, model)

    assert_told_apart(ASSERTING, on_a_bad_call(True, False), on_a_bad_call(fails, updates), symptom)


@pytest.mark.parametrize("host", ["x86", "cortex-a53"])
def test_a_script_checks_its_program(host, tmp_path):
    if host != "x86" and (reason := arm_host.why_unavailable()):
        pytest.skip(reason)
    script = replace(LAYER, options={"backend": "portable"}, host=host).script()
    imported = set(re.findall(r"^(?:from|import) (\w+)", script, flags=re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"executorch", "torch", "unclone"}
    (tmp_path / "script.py").write_text(script)
    runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
