"""The forms that spare a decoder operators in each step."""

import torch
from harness import (
    assert_matches_everywhere,
    calls,
    checked,
    decisions,
    export,
    in_four_bits,
    module,
    pure,
    xnnpack_operators,
)
from parameterized import parameterized
from torch import nn
from torch.export import Dim

from unclone.backends import Runner, lower


def count(lowered, kind):
    return [one.kind for one in xnnpack_operators(lowered)].count(kind)


def siblings(is_stepwise=False, other_bias=True, clamps=False):
    def forward(self, x):
        if is_stepwise:
            self.steps.add_(1)
        return self.first(x).sin(), self.second(x).relu() if clamps else self.second(x)

    torch.manual_seed(0)
    layers = {"first": nn.Linear(32, 48), "second": nn.Linear(32, 16, other_bias)}
    return module(forward, steps=torch.zeros(()), **layers)


@parameterized.expand(
    [
        ("one_row", {}, 1, False, {}, 1),
        ("dynamic_with_state", {"is_stepwise": True}, 3, True, {}, 1),
        ("dynamic_without_state", {}, 3, True, {}, 2),
        ("many_rows", {"is_stepwise": True}, 16, False, {}, 2),
        ("one_bias", {"other_bias": False}, 1, False, {}, 2),
        ("one_activation", {"clamps": True}, 1, False, {}, 2),
        ("exact", {}, 1, False, {"exact": True}, 2),
    ]
)
def test_linears_on_a_few_rows_are_merged(_, settings, rows, is_dynamic, options, layers):
    given = [calls((1, n if is_dynamic else rows, 32))[0] for n in (rows, 1, 20)]
    dynamic = [{1: Dim("tokens", max=20)}] if is_dynamic else None
    lowered = checked(siblings(**settings), given, dynamic, **options)
    assert count(lowered, "FullyConnected") == layers


def test_merged_linears_in_four_bits_give_the_same_bits():
    model, given = siblings(), calls((1, 2, 32))
    in_four_bits(model)
    merged, apart = (lower(export(model, given[0]), exact=exact) for exact in (False, True))
    assert_matches_everywhere(merged, model, given, rtol=0, atol=0.02)
    assert (count(merged, "FullyConnected"), count(apart, "FullyConnected")) == (1, 2)
    torch.testing.assert_close(Runner(merged)(*given[0]), Runner(apart)(*given[0]), rtol=0, atol=0)


@parameterized.expand([("alike", True), ("one_of_them", False)])
def test_another_method_does_not_make_the_file_hold_a_weight_twice(_, reads_both):
    model, given = siblings(), calls((1, 32))
    other = model if reads_both else model.first
    methods = {"forward": export(model, given[0]), "many": export(other, calls((64, 32))[0])}
    lowered = lower(methods)
    assert_matches_everywhere(lowered, model, given)
    assert count(lowered, "FullyConnected") == 2 - reads_both
    row = model.first.weight[0].numpy().tobytes()
    assert lowered.buffer.count(row) == 1


def swapped(x):
    return torch.cat([-x[..., 4:], x[..., :4]], -1)


def rotated(x, cos, sin):
    return x * cos + swapped(x) * sin


def is_rotary(lowered):
    return any("rotary" in one.reason for one in decisions(lowered, "rewritten"))


@parameterized.expand(
    [
        ("one_token", rotated, 1, True),
        ("scaled", lambda *given: rotated(*given) * 0.3, 2, True),
        ("many_tokens", rotated, 512, False),
        (
            "not_swapped",
            lambda x, cos, sin: x * cos + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin,
            1,
            False,
        ),
        ("of_another_tensor", lambda x, cos, sin: x.abs() * cos + swapped(x) * sin, 1, False),
    ]
)
def test_a_rotary_embedding_takes_its_short_form(_, function, tokens, fires):
    given = calls((tokens, 4, 8), (tokens, 1, 8), (tokens, 1, 8), count=2)
    assert is_rotary(checked(pure(function), given)) == fires


def test_rotations_share_their_tables_and_keep_every_bit():
    model = pure(lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)))
    given = calls((2, 4, 8), (2, 2, 8), (2, 1, 8), (2, 1, 8))
    lowered = lower(export(model, given[0]), exact=True)
    assert count(lowered, "Concatenate2") == 2 and count(lowered, "Negate") == 1
    assert_matches_everywhere(lowered, model, given, rtol=0, atol=0)
