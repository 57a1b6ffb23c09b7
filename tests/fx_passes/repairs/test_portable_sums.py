"""Which sums and norms on portable kernels are made more accurate, and which are left alone."""

import pytest
import torch.nn.functional as F
from every_form import every_form
from harness import calls, checked, decisions, pure
from torch.export import Dim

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


def test_what_a_delegate_takes_is_left_alone_and_the_rest_keeps_its_reason():
    def norms(x):
        return F.layer_norm(x, [64]), F.layer_norm(x.double(), [64]), x[None].mean([2, 3], True)

    with every_form():
        lowered = checked(pure(norms), calls((2, 64, 64)))
    assert _rewritten(lowered, "beside a large mean") == ["layer_norm_1"]
    assert not _rewritten(lowered, "so long a sum")
    (portable,) = (d for d in lowered.report.decisions if "float32 and float16 only" in d.reason)
    assert portable.node == "layer_norm_1"
