"""When an XNNPACK delegate's output may lie on its input.

Each row is a function whose first result is placed on its first argument. The rows share no
values, so they are lowered together, into one delegate.
"""

from collections import namedtuple

import pytest
import torch
from editable_plans import Case, floats, ramp
from parameterized import parameterized
from torch.nn.functional import linear

pytestmark = pytest.mark.version_independent

SQUARE = (8, 8)
ANOTHER_OUTPUT, NOT_ELEMENTWISE, RESIZED = "another output", "not elementwise", "number of elements"
ROWS, STARTS = {}, {}
Row = namedtuple("Row", "function inputs arity rejected")


def row(*shapes, rejected=None, **options):
    """`rejected` is part of the reason to be given; `options` convert the inputs."""

    def inputs(step):
        return [tensor.to(**options) for tensor in floats(*shapes)(step)]

    return lambda function: ROWS.setdefault(
        function.__name__, Row(function, inputs, len(shapes), rejected)
    )


@row(SQUARE, SQUARE)
def decay(self, s, v):
    return [s * 0.5 + v]


@row(SQUARE, (8,), (8, 1))
def other_operands_broadcast(self, s, scale, v):
    return [s * scale + v]


@row(SQUARE, SQUARE)
def several_readers(self, s, v):
    return [(s * s.sigmoid() + (v - s)).clamp(-0.5, 0.5)]


@row(SQUARE, SQUARE)
def other_operand_from_a_product(self, s, x):
    return [s * 0.5 + linear(x, self.weight)]


@row(SQUARE, SQUARE, dtype=torch.half)
def half_precision(self, s, v):
    return [s.abs() + v]


@row(SQUARE, SQUARE)
def independent_outputs(self, s, x):
    v = linear(x, self.weight)
    return [s + v, v, v.softmax(-1)]


@row(SQUARE, SQUARE, (64,))
def other_operands_rearranged(self, s, x, y):
    return [s * x.t() + y.view(SQUARE)]


@row(SQUARE, (64, 1))
def rearranged_without_moving(self, s, v):
    return [s.view(1, 64).t() + v]


@row(SQUARE)
def copy_beside_other_readers(self, s):
    return [s.clone(), linear(s, self.weight)]


@row((1, 4, 3, 3), (1, 4, 3, 3), rejected=ANOTHER_OUTPUT, memory_format=torch.channels_last)
def mean_square_of_old_state(self, s, x):
    squares, new = s * s, s + x
    return [new, squares.mean([2, 3], keepdim=True) * new]


@row((4, 16), (16, 4), rejected=ANOTHER_OUTPUT, dtype=torch.half)
def half_state_overtaken(self, s, x):
    squares, new = s * s, x.t().contiguous()
    return [new, squares + new]


@row((1, 4, 3, 3), rejected=NOT_ELEMENTWISE, memory_format=torch.channels_last)
def mean_may_absorb_the_writer(self, s):
    new = s * s
    return [new, new.mean([2, 3], keepdim=True)]


@row(SQUARE, SQUARE, rejected=ANOTHER_OUTPUT)
def elementwise_consumer_may_absorb_the_writer(self, s, v):
    new = s * s
    return [new, new + v]


@row(SQUARE, SQUARE, rejected=ANOTHER_OUTPUT)
def writer_may_absorb_another_output(self, s, v):
    squares = s * s
    return [squares + v, squares]


@row(SQUARE, SQUARE, rejected=ANOTHER_OUTPUT)
def unordered_reader(self, s, v):
    before = s.sigmoid()
    return [s + v, before]


@row(SQUARE, SQUARE, rejected=ANOTHER_OUTPUT)
def copy_of_another_input(self, s, v):
    return [v.clone(), s.sigmoid()]


@row(SQUARE, SQUARE, rejected=ANOTHER_OUTPUT)
def old_value_copied_out(self, s, v):
    return [s + v, s.clone()]


@row(SQUARE, rejected=NOT_ELEMENTWISE)
def product_before_the_writer(self, s):
    return [s + linear(s, self.weight)]


@row(SQUARE, SQUARE, rejected=NOT_ELEMENTWISE)
def transposed_before_the_writer(self, s, v):
    return [s.t() + v]


@row(SQUARE, rejected=NOT_ELEMENTWISE)
def transposed_copy(self, s):
    return [s.t().contiguous()]


@row((8, 1), SQUARE, rejected=RESIZED)
def broadcast_then_reduced(self, s, v):
    return [linear(s + v, self.ones)]


def _all_rows(self, *args):
    results, start = [], 0
    for name, (function, _, arity, _) in ROWS.items():
        STARTS[name] = start, len(results)
        results += function(self, *args[start : start + arity])
        start += arity
    return results


def _all_inputs(step):
    return tuple(tensor for entry in ROWS.values() for tensor in entry.inputs(step))


WEIGHTS = {"weight": ramp(8, 8).sin() / 8, "ones": torch.ones(1, 8)}
ALL_ROWS = Case(_all_rows, _all_inputs, WEIGHTS, xnnpack=True)


def placed(*names):
    plan = ALL_ROWS.plan()
    for name in names:
        argument, result = STARTS[name]
        plan.place(plan.outputs[result], on=plan.inputs[argument])
    return plan


ACCEPTED = [name for name in ROWS if ROWS[name].rejected is None]


@parameterized.expand(ACCEPTED)
def test_accepted(name):
    plan = placed(name)
    assert plan.findings() == []
    assert plan.findings_from_file() == []


@parameterized.expand([name for name in ROWS if name not in ACCEPTED])
def test_rejected(name):
    plan = placed(name)
    for findings in (plan.findings(), plan.findings_from_file()):
        assert [finding.kind for finding in findings] == ["overlap"]
        assert findings[0].instruction == plan.position("delegate")
        assert ROWS[name].rejected in str(findings[0])


def test_rows_are_one_delegate_call():
    assert len(placed().instructions) == 1


def test_accepted_rows_run_right():
    assert placed(*ACCEPTED).matches_eager()
