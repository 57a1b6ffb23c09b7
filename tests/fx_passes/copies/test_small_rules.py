"""For each, a program on which it must fire and one on which it must not."""

import pytest
import torch
from harness import BACKENDS, assert_matches_everywhere, calls, decisions, export, pure
from parameterized import parameterized

from unclone.backends import lower
from unclone.backends.xnnpack.forms.arithmetic import mean_squares_to_linears
from unclone.fx_passes import Record
from unclone.fx_passes.copies.permuted_stretches import cancel_permutes_across
from unclone.fx_passes.copies.repeats import share_repeats
from unclone.fx_passes.core.rewriter import Options
from unclone.fx_passes.passes import run_rules
from unclone.fx_passes.repairs.kernel_limits import unfold_numbers_as_vectors
from unclone.fx_passes.repairs.lone_numbers import keep_narrow_dtypes

pytestmark = pytest.mark.version_independent


def _rotated(x, scale):
    heads = x.transpose(1, 2)
    return (torch.cat([-heads[..., 2:], heads[..., :2]], -1) * scale).transpose(1, 2)


CASES = [
    (
        share_repeats,
        lambda x: x * torch.arange(4) + torch.arange(4),
        lambda x: x * torch.arange(4) + torch.arange(1, 5),
    ),
    (
        cancel_permutes_across,
        lambda x: _rotated(x, 0.5).reshape(2, -1).sin(),
        lambda x: _rotated(x, x.transpose(1, 2).contiguous()).reshape(2, -1).sin(),
    ),
    (
        mean_squares_to_linears,
        lambda x: x.pow(2).mean(-1, keepdim=True),
        lambda x: x.pow(2).mean(1, keepdim=True),
    ),
    (keep_narrow_dtypes, lambda x: x.half().sum() * 2, lambda x: x.sum() * 2),
    (
        unfold_numbers_as_vectors,
        lambda x: x.sum().unfold(0, 1, 1) * 2,
        lambda x: x.unfold(0, 1, 1) * 2,
    ),
]


@parameterized.expand(
    [
        (f"{rule.rewrite.__name__}_{fires}", rule, function, fires)
        for rule, *functions in CASES
        for function, fires in zip(functions, (True, False), strict=True)
    ]
)
def test_rule(_, rule, function, fires):
    (inputs,) = calls((2, 3, 5, 4), count=1)
    program, record = export(pure(function), inputs), Record()
    run_rules(program, [rule], record, Options())
    assert any(decision.action != "kept" for decision in record) == fires
    torch.testing.assert_close(program.module()(*inputs), function(*inputs))


@parameterized.expand(
    [
        ("small", lambda x, y: x * 1e-8, True),
        ("large", lambda x, y: x / 1e5, True),
        ("reciprocal", lambda x, y: 1e5 / x.abs().clamp(min=100), True),
        ("floored", lambda x, y: (x * 8) // -1e5, True),
        ("run_time_number", lambda x, y: x * y, True),
        ("ordinary", lambda x, y: x * 0.25, False),
    ]
)
def test_float16_is_scaled_by_a_number_that_it_cannot_hold(_, function, fires):
    given = [((x * 1000).half(), torch.tensor(3e-8)) for (x,) in calls((4, 8))]
    for backend in BACKENDS:
        lowered = lower(export(pure(function), given[0]), backend=backend)
        assert_matches_everywhere(lowered, pure(function), given, rtol=2e-3, atol=1e-7)
        assert any("round its number" in d.reason for d in decisions(lowered, "rewritten")) == fires
