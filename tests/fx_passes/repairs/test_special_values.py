"""The repairs for NaNs and random draws, and the calls that need none."""

import pytest
import torch
from harness import calls, checked, decisions, export, instructions, pure

from unclone.backends import Runner, lower

pytestmark = pytest.mark.version_independent


def _signs_and_buckets(x):
    return x.sign(), torch.bucketize(x, torch.tensor([-1, 0, 2], dtype=x.dtype))


def test_nans_are_placed_among_floats_and_not_looked_for_among_integers():
    given = [(x.masked_fill(x > 1, torch.nan), (x * 3).long()) for (x,) in calls((20,))]
    model = pure(lambda x, whole: (*_signs_and_buckets(x), *_signs_and_buckets(whole)))
    lowered = checked(model, given, backend="portable")
    repaired = [d.node for d in decisions(lowered, "rewritten") if "NaN" in d.reason]
    assert repaired == ["sign", "bucketize"]


def test_only_a_uniform_draw_is_clamped():
    model = pure(lambda x: (torch.rand(x.shape) + x, torch.randn(x.shape) + x))
    lowered = lower(export(model, (torch.zeros(500),)), backend="portable")
    uniform, normal = Runner(lowered)(torch.zeros(500))
    assert instructions(lowered).count("clamp") == 1
    assert uniform.max() < 1 < normal.max()


def test_only_a_dropout_that_keeps_a_part_is_scaled():
    def dropouts(x):
        settings = (0.75, True), (0.75, False), (0.0, True), (1.0, True)
        return [torch.native_dropout(x, share, training)[0] for share, training in settings]

    ones = torch.ones(500)
    lowered = lower(export(pure(dropouts), (ones,)), backend="portable", allow_training=True)
    assert [set(one.tolist()) for one in Runner(lowered)(ones)] == [{0, 4}, {1}, {1}, {0}]
    assert sum("does not scale" in d.reason for d in decisions(lowered, "rewritten")) == 1
