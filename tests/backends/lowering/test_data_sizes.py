"""Sizes that depend on data: they lower like any other, within a bound."""

import os
import re
import sys
import warnings

import pytest
import torch
from data_size_cases import CASES, ROWS, some_none_all
from executorch.exir import to_edge
from harness import (
    BACKENDS,
    assert_file_matches,
    assert_matches_everywhere,
    calls,
    checked,
    decisions,
    export,
    instructions,
    module,
    pure,
    ramp,
)
from parameterized import parameterized
from quantizable import precisions, relative_error, seeded
from torch import nn

from unclone.backends import (
    Runner,
    SlowKernelWarning,
    UncloneError,
    lower,
    lower_quantized,
    lower_verified,
)
from unclone.backends.pte import read_program
from unclone.backends.verify.reference import ProgramReference
from unclone.fx_passes import RemoveCopies, exportable_libraries, prepare
from unclone.fx_passes.conditions import data_sizes
from unclone.fx_passes.core import shapes

pytestmark = pytest.mark.slow

# What must not be left to a portable kernel.
LAYERS = set(
    """avg_pool2d convolution addmm bmm _softmax native_layer_norm native_group_norm
    max_pool2d_with_indices _native_batch_norm_legit_no_training _native_batch_norm_legit""".split()
)
DELEGATED = (
    "layers_on_selected_images",
    "pool_of_at_most_one_image",
    "norms_along_a_length_from_data",
    "layers_on_a_length_from_data",
    "attention_over_selected_tokens",
)


def _runs():
    """`.ci/test --all` runs each on both backends."""
    for at, name in enumerate(CASES):
        turn = ["xnnpack" if name in DELEGATED else BACKENDS[at % 2]]
        yield from (
            (name, one) for one in (BACKENDS if os.environ.get("UNCLONE_TEST_ALL") else turn)
        )


@parameterized.expand(list(_runs()))
def test_it_matches_eager(name, backend):
    model, all_calls, dynamic = CASES[name]
    with exportable_libraries():
        program = export(model, all_calls[0], dynamic)
    ranges = dict(program.range_constraints)
    lowered = lower(program, backend=backend)
    assert_matches_everywhere(lowered, model, all_calls)
    assert program.range_constraints == ranges
    if name in DELEGATED and backend == "xnnpack":
        assert LAYERS.isdisjoint(instructions(lowered))


def _updated(copy, returns_both=True):
    def forward(x):
        kept = x[x[:, 0] > 0]
        other = copy(kept.T).add_(1)
        return (kept, other) if returns_both else other

    return forward


@parameterized.expand(
    [
        ("squeezed", lambda x: (x[:, 0] > 0).nonzero().squeeze(), "drop its dimension"),
        ("squeezed_by_name", lambda x: x[x[:, 0] > 0].squeeze((1, 0)), "drop its dimension"),
        ("another_squeezed", lambda x: (x[:, 0] > 0).nonzero().squeeze(1), None),
        ("an_index", lambda x: x.index_select(0, (x[:, 0] > 0).nonzero().squeeze()), None),
        ("made_contiguous", _updated(torch.Tensor.contiguous), "give a view"),
        ("flattened", _updated(torch.flatten), "give a view"),
        ("its_source_unread", _updated(torch.Tensor.contiguous, returns_both=False), None),
    ]
)
def test_a_call_fails_where_pytorch_does_something_else_for_one_row(_, forward, message):
    model, (*others, one_row) = pure(forward), ROWS
    lowered = checked(model, others if message else ROWS, backend="portable")
    if message:
        with pytest.raises(UncloneError, match=rf"one row for .*py:\d+: that would {message}"):
            Runner(lowered)(*one_row)


class _Speech(nn.Module):
    def forward(self, lengths, scores):
        return torch.arange(lengths.sum().item()), (scores > 0).nonzero()


def _call(length, positive):
    return torch.tensor([length - 1, 1]), positive - torch.arange(20.0)


def test_a_size_without_a_bound_is_named_with_its_line():
    with pytest.raises(UncloneError, match="--max-data-size item=N") as refusal:
        lower(export(_Speech(), _call(3, 3)))
    line = _Speech.forward.__code__.co_firstlineno + 1
    assert f"item, from aten.item at {__file__}:{line}" in str(refusal.value)
    assert "nonzero" not in str(refusal.value)


@parameterized.expand([(9, 20), ({"item": 9, "nonzero": 5}, 5)])
def test_a_call_may_reach_its_bound_and_fails_beyond(limits, most_positive):
    model = _Speech()
    lowered = lower(export(model, _call(3, 3)), max_data_size=limits)
    assert_matches_everywhere(lowered, model, [_call(9, most_positive), _call(0, 0)])
    assert len([d for d in decisions(lowered, "checked") if "is at most" in d.reason]) == (
        2 if most_positive == 5 else 1
    )
    for beyond in [_call(10, 1), *[_call(1, 6)] * (most_positive == 5)]:
        with pytest.raises(UncloneError, match=r"test_data_sizes.py:\d+, is at most 9"):
            Runner(lowered)(*beyond)
    with pytest.raises(UncloneError, match="a precondition of the file"):
        Runner(lowered.buffer)(*_call(10, 1))


@parameterized.expand(
    [(0, "from 1 to"), ({"item": 2.5}, "from 1 to"), ({"other": 3}, "item, from")]
)
def test_a_bad_bound_is_refused(limits, message):
    with pytest.raises(UncloneError, match=message):
        lower(export(_Speech(), _call(3, 3)), max_data_size=limits)


@parameterized.expand(
    [
        ("a_count", lambda x: (x > 0).sum(), 48),
        ("a_clamp", lambda x: (x * 9).long().clamp(0, 30).max() + 2, 32),
        ("durations", lambda x: (x[0].sigmoid() * 3).ceil().sum().long(), 12),
        ("a_place", lambda x: x[:, 0].max(0).indices * 2, 22),
        ("a_remainder", lambda x: x[0, 0].long() % 7, 6),
        ("any_value", lambda x: x.abs().long().sum(), None),
        ("updated", lambda x: (x > 0).long().add_(x.abs().long()).sum(), None),
        ("a_narrow_sum", lambda x: ((x > 0).to(torch.uint8) * 200 + 100).max(), 255),
    ]
)
def test_the_bound_that_a_program_implies(_, count, most):
    program = export(pure(lambda x: torch.zeros(count(x).item())), ROWS[0])
    if most is None:
        with pytest.raises(UncloneError, match="does not say how large"):
            lower(program, backend="portable")
    else:
        method = read_program(lower(program, backend="portable").buffer).methods["forward"]
        assert list(method.tensor(method.outputs[0]).shape) == [most]


def test_a_tensor_that_nothing_reads_needs_no_bound():
    def forward(self, n, x):
        torch.ones(n.item()).cumsum(0)
        return x * n

    checked(module(forward), [(torch.tensor(n), ramp(3)) for n in (2, 0, 500)])


def test_a_bound_is_found_behind_a_network_that_is_deeper_than_the_stack():
    def forward(x):
        for _ in range(sys.getrecursionlimit() // 2):
            x = x.relu()
        return torch.zeros(x.clamp(max=2).sum().long().item())

    program = export(pure(forward), ROWS[0])
    assert data_sizes.bound(program) == []
    assert shapes.upper_bound(shapes.value(program.graph.output_node().args[0][0]).shape[0]) == 96


def _slice_of_old_state(self, x):
    first = self.state[: (x[:, 0] > 0).sum().item()]
    halves = x.clone()
    halves.chunk(2)[0].mul_(2)
    self.state.copy_(self.state * 0.5 + x)
    return first, self.lstm(self.linear(halves.repeat(1, 8)))[0]


@parameterized.expand([("static", {"quantize": "int8"}), ("dynamic", {"qlinear": "8da8w"})])
def test_a_quantizer_takes_a_slice_of_state_that_is_then_overwritten(_, flags):
    model = seeded(
        lambda: module(
            _slice_of_old_state, state=ramp(12, 4), linear=nn.Linear(32, 32), lstm=nn.LSTM(32, 8)
        )
    )
    lowered = lower_quantized(export(model, ROWS[0]), ROWS * 2, **flags)
    assert precisions(lowered)
    runner = Runner(lowered)
    for inputs in ROWS:
        (first, rest), expected = runner(*inputs), model(*inputs)
        torch.testing.assert_close(first, expected[0])
        assert relative_error(rest, expected[1]) < 0.1


def test_a_pass_takes_a_slice_of_state_that_is_then_overwritten():
    model = module(_slice_of_old_state, state=ramp(12, 4), linear=nn.Identity(), lstm=nn.Identity())
    rewritten = RemoveCopies()(export(model, ROWS[0])).exported_program
    assert_matches_everywhere(lower(rewritten), model, ROWS)


def test_a_quantizer_leaves_the_bound_to_the_user():
    model = seeded(
        lambda: module(
            lambda self, n, x: (torch.arange(n.item()), self.linear(x)), linear=nn.Linear(32, 32)
        )
    )
    samples = [(torch.tensor(n + 2), x) for n, (x,) in enumerate(calls((4, 32), count=8))]
    program = export(model, samples[0])
    with pytest.raises(UncloneError, match="--max-data-size item=N"):
        lower_quantized(program, samples, quantize="int8")
    runner = Runner(lower_quantized(program, samples, quantize="int8", max_data_size={"item": 9}))
    assert torch.equal(runner(*samples[-1])[0], torch.arange(9))
    with pytest.raises(UncloneError, match="is at most 9"):
        runner(torch.tensor(10), samples[0][1])


def test_the_reference_fails_without_printing(capsys):
    model, all_calls, dynamic = CASES["power_of_a_size"]
    reference = ProgramReference({"forward": export(model, all_calls[0], dynamic)})
    with pytest.raises(ZeroDivisionError):
        reference("forward", [torch.ones(2, 0)])
    assert capsys.readouterr().err == ""


def test_a_long_sort_brings_no_size_that_another_pipeline_cannot_take():
    model, all_calls = pure(lambda x: x.round().sort(stable=True)), calls((2, 2100))
    buffer = to_edge(prepare(export(model, all_calls[0]))).to_executorch().buffer
    assert_file_matches(buffer, model, all_calls)
    program = export(model, all_calls[0])
    assert "nonzero" not in instructions(lower(program, backend="vulkan"))
    assert "nonzero" in instructions(lower(program, backend="portable"))


@parameterized.expand([(31, False), (32, True)])
def test_a_long_mask_is_searched_once_and_not_for_each_value(length, by_positions):
    lowered = checked(pure(lambda x: x[x > 0]), some_none_all(length), backend="portable")
    assert ("nonzero" in instructions(lowered)) == by_positions


def test_a_selection_by_a_long_mask_keeps_the_bound_that_it_is_given():
    model = pure(lambda x: x[x > 0])
    lowered = lower(export(model, (torch.ones(99),)), max_data_size={"index": 5})
    assert_matches_everywhere(lowered, model, [(count - torch.arange(99.0),) for count in (5, 0)])
    with pytest.raises(UncloneError, match="is at most 5"):
        Runner(lowered)(6 - torch.arange(99.0))


def test_verification_leaves_out_the_calls_that_pass_the_bound():
    model = pure(lambda x: torch.arange(x.abs().ceil().sum().long().item()))
    program = export(model, (torch.ones(4),), [{0: torch.export.Dim("n", max=99)}])
    result = lower_verified(program, module=model, max_data_size=20).verification
    assert result.compared and any("its bound is 20" in note for note in result.notes)


def test_arithmetic_that_the_runtime_lacks_is_refused_with_its_line():
    def forward(self, x):
        return x * 2 ** x[x > 0].shape[0]

    with pytest.raises(UncloneError, match=r"test_data_sizes.py:\d+: the runtime has no such"):
        lower(export(module(forward), ROWS[0]))


@parameterized.expand(
    [("large", 96, "xnnpack", 1), ("small", 8, "xnnpack", 0), ("asked", 96, "portable", 0)]
)
def test_a_portable_kernel_that_takes_much_of_a_call_is_named(_, side, backend, count):
    def forward(self, x):
        return self.layer(x).relu()

    model = module(forward, layer=nn.Conv2d(16, 16, 3))
    program = export(model, (torch.ones(1, 16, side, side),))
    kept = ["conv2d"] if backend == "xnnpack" else []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lower(program, backend=backend, keep_portable=kept)
        if count:
            lower(program)
    messages = [str(one.message) for one in caught if one.category is SlowKernelWarning]
    assert len(messages) == count
    for message in messages:
        assert re.search(r"aten.convolution at \S+test_data_sizes.py:\d+.*`keep_portable`", message)


def test_a_large_cast_takes_the_plain_kernel_unless_it_is_channels_last():
    model = pure(lambda x, y: (x.long(), y.long()))
    given = torch.randn(2, 4, 32, 32) * 9
    lowered = checked(model, [(given, given.contiguous(memory_format=torch.channels_last))])
    assert sorted(instructions(lowered)) == ["_to_copy", "_to_dim_order_copy"]


def test_a_copy_to_an_order_that_its_sizes_leave_open():
    def forward(m, x, mask):
        return m.layer(m.images[mask > 0]), x.clone(memory_format=torch.channels_last)

    images = nn.Buffer(torch.randn(4, 1, 7, 1).contiguous(memory_format=torch.channels_last))
    model = module(forward, images=images, layer=nn.Conv2d(1, 4, 3, 2, 1))
    all_calls = [(torch.randn(size, 1, 7, 1), torch.randn(4)) for size in (5, 3, 9)]
    checked(model, all_calls, [{0: torch.export.Dim("n", min=3, max=9)}, None])
