"""Which sums and norms on portable kernels are made more accurate, and which are left alone."""

import pytest
import torch
import torch.nn.functional as F
from every_form import every_form
from harness import calls, checked, decisions, export, pure
from torch.export import Dim

from unclone.backends import Runner, lower

pytestmark = pytest.mark.version_independent


def _rewritten(lowered, cause):
    return [d.node for d in decisions(lowered, "rewritten") if cause in d.reason]


def test_a_sum_is_widened_only_beyond_the_limit_and_only_from_narrow_floats():
    def sums(x, rows):
        beyond = x.sum(1), x[:, :17].cumsum(1), x.var(1), rows.mean(0)
        within = x[:, 1:].sum(1), x[:, :16].cumsum(1), x.sum(0), rows.mean(1)
        return *beyond, *within, x.double().cumsum(1), (x > 0).long().cumsum(1)

    given = [calls((2, 2049), (count, 3))[0] for count in (5, 2049)]
    dynamic = [None, {0: Dim("count", min=2, max=2049)}]
    lowered = checked(pure(sums), given, dynamic, backend="portable")
    assert _rewritten(lowered, "so long a sum") == ["sum_1", "cumsum", "var", "mean"]


def test_a_long_softmax_counts_terms_that_are_too_small_to_add_one_by_one():
    x = F.pad(torch.full((1, 50_000), -17.0), (1, 0))
    lowered = lower(export(pure(lambda x: (x.softmax(1), x.softmax(0))), (x,)), backend="portable")
    assert _rewritten(lowered, "so long a sum") == ["softmax"]
    exact = x.double().softmax(1).float()
    torch.testing.assert_close(Runner(lowered)(x)[0], exact, rtol=1e-5, atol=0)


def test_only_a_norm_in_float64_is_spelled_out():
    model = pure(lambda x: (F.layer_norm(x, [8]), F.layer_norm(x.double(), [8])))
    lowered = checked(model, calls((3, 8)), backend="portable")
    assert _rewritten(lowered, "float64 in float32") == ["layer_norm_1"]


def test_what_a_delegate_takes_is_left_alone_and_the_rest_keeps_its_reason():
    def norms(x):
        return F.layer_norm(x, [64]), F.layer_norm(x.bfloat16(), [64]), x[None].mean([2, 3], True)

    with every_form():
        lowered = checked(pure(norms), calls((2, 64, 64)))
    assert _rewritten(lowered, "beside a large mean") == ["layer_norm_1"]
    assert not _rewritten(lowered, "so long a sum")
    (portable,) = (d for d in lowered.report.decisions if "float32 and float16 only" in d.reason)
    assert portable.node == "layer_norm_1"
