"""A few generated programs, the same in every run. `long_run.py` runs thousands."""

import random

import fuzz_oracle
import pytest
from fuzz_generator import generate, programs
from fuzz_program import Input, Output, Program
from hypothesis import HealthCheck, Phase, given, note, reject, settings


@settings(
    max_examples=20,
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
    except fuzz_oracle.Discarded:
        reject()


def test_a_seed_fixes_the_program():
    assert generate(random.Random(1)).source() == generate(random.Random(1)).source()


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
        statements=("y.add_(1)",),
        outputs=(Output("x.clone()", is_clone=True), Output("y * 2")),
        donated=(),
        donates_by_position=False,
        options={},
    )

    def compare_both(defined):
        _, expected = fuzz_oracle.prepare(defined)
        fuzz_oracle.compare(right, defined, expected, donate)
        with pytest.raises(AssertionError, match=symptom):
            fuzz_oracle.compare(run, defined, expected, donate)

    program.check(compare_both)
