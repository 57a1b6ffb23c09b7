import functools

import pytest
import torch
from parameterized import parameterized
from torch import nn

from unclone.backends import lower
from unclone.backends.testing import Call, assert_matches_eager, assert_within_budget

pytestmark = pytest.mark.version_independent


class Accumulator(nn.Module):
    def __init__(self, decay=1.0, step=1):
        super().__init__()
        self.decay, self.step = decay, step
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, *, count):
        count.add_(self.step)
        self.total.mul_(self.decay).add_(x)
        return {"total": self.total * 2, "input": x.clone()}


CLONE_LINE = Accumulator.forward.__code__.co_firstlineno + 3


@functools.cache
def lowered():
    program = torch.export.export(Accumulator(), (torch.ones(8),), {"count": torch.zeros(1)})
    return lower(program, backend="portable")


def calls():
    return [Call(torch.full((8,), float(n)), count=torch.zeros(1)) for n in (1, 2, 3)]


def test_matches_without_touching_the_given_inputs():
    given = calls()
    assert_matches_eager(lowered(), Accumulator(), given)
    assert given[0].kwargs["count"] == 0


@parameterized.expand(
    [
        ("state", {"decay": 0.9}, r"In call 2, output\['total'\] differs in 8 of 8"),
        ("mutated_input", {"step": 2}, r"In call 1, kwargs\['count'\] afterwards differs"),
    ]
)
def test_names_what_differs(_, change, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_eager(lowered(), Accumulator(**change), calls())


def test_a_donated_input_may_be_overwritten():
    program = torch.export.export(nn.Tanh(), (torch.ones(8),))
    donating = lower(program, backend="portable", donate=[0], strict_donation=True)
    assert_matches_eager(donating, nn.Tanh(), [(torch.ones(8),)])


def test_takes_tolerances():
    assert_matches_eager(lowered(), Accumulator(decay=0.99), calls(), rtol=0.05)
    with pytest.raises(AssertionError):
        assert_matches_eager(lowered(), Accumulator(decay=1 + 1e-6), calls(), rtol=0, atol=0)


@parameterized.expand([([], ValueError), ([torch.ones(8)], TypeError)])
def test_does_not_pass_on_calls_that_are_none(given, error):
    with pytest.raises(error):
        assert_matches_eager(lowered(), Accumulator(), given)


@parameterized.expand([("copies", "copies"), ("copied_bytes", "bytes_copied"), ("arena", "arena")])
def test_budget_is_inclusive_and_lists_source_lines(limit, figure):
    used = getattr(lowered().report.stats, figure)
    assert_within_budget(lowered(), **{limit: used})
    with pytest.raises(AssertionError, match=rf"(?s)over the budget.*test_testing.py:{CLONE_LINE}"):
        assert_within_budget(lowered(), **{limit: used - 1})
