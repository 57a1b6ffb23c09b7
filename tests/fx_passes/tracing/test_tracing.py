"""The quick traces give what the ordinary ones do, and really do less."""

import random
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.exir.pass_base import ExportPass
from fuzzer import oracle
from fuzzer.generator import generate
from fuzzer.reference import Discarded
from harness import assert_matches_everywhere, calls, checked, export, in_four_bits, module, pure
from ordinary_tracing import ordinary_tracing, work_in
from parameterized import parameterized
from torch import nn
from torch.export import Dim, ExportedProgram

from unclone.backends import Runner, lower
from unclone.backends.xnnpack.partitioning.quick_compilation import PATTERNS_HAVE
from unclone.fx_passes.core import compat, ops
from unclone.fx_passes.tracing import fake_values
from unclone.fx_passes.tracing.decomposing import decomposed
from unclone.fx_passes.tracing.passes import in_place

pytestmark = pytest.mark.slow
ROWS = calls((3, 32))


def _both_ways(defined):
    exported, _ = oracle.prepare(defined)
    quick = oracle.lower_with(exported, **defined["OPTIONS"])
    with ordinary_tracing():
        return quick, oracle.lower_with(exported, **defined["OPTIONS"])


@parameterized.expand([(seed,) for seed in range(12)])
def test_a_generated_program_gets_the_same_operators_either_way(seed):
    rng = random.Random(seed)
    while True:
        try:
            quick, ordinary = generate(rng).check(_both_ways)
        except Discarded:
            continue
        assert work_in(quick) == work_in(ordinary)
        return


def _convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish(True), nn.Conv2d(8, 8, 1)
    return (
        nn.Sequential(*layers, nn.ReLU(True), nn.Flatten(2), nn.Linear(36, 4)),
        (1, 3, 8, 8),
        None,
    )


def _encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return layer, (1, 5, 8), [{1: Dim("tokens", max=9)}]


def _four_bits():
    in_four_bits(model := nn.Sequential(nn.Linear(32, 32), nn.Softplus(), nn.Linear(32, 32)))
    return model, (1, 3, 32), None


@parameterized.expand([(_convolutions,), (_encoder,), (_four_bits,)])
@pytest.mark.quick
def test_a_plain_model_is_never_traced_again_and_gets_the_same_file(make):
    model, shape, dynamic = make()
    program = export(model.eval(), calls(shape)[0], dynamic)
    with (
        mock.patch.object(ExportedProgram, "run_decompositions", side_effect=AssertionError),
        mock.patch.object(ExportPass, "call_submodule", side_effect=AssertionError),
    ):
        quick = lower(program)
    with ordinary_tracing():
        ordinary = lower(program)
    # Only the numbers by which a profile names the operators may differ.
    assert work_in(quick) == work_in(ordinary) and len(quick.buffer) == len(ordinary.buffer)
    assert torch.equal(*(Runner(one)(*calls(shape)[0]) for one in (quick, ordinary)))


def test_nor_is_one_with_a_size_that_reshape_works_out():
    model = pure(lambda x: torch.cat([x, x[:, :1]], 1).transpose(1, 2).reshape(2, -1).sin())
    given = [(torch.randn(1, tokens, 8),) for tokens in (5, 2, 9)]
    program = export(model, given[0], [{1: Dim("tokens", max=9)}])
    with mock.patch.object(ExportedProgram, "run_decompositions", side_effect=AssertionError):
        lowered = lower(program)
    assert_matches_everywhere(lowered, model, given)


def test_equal_layers_have_their_values_worked_out_once():
    def dispatches(count):
        layers = [layer for _ in range(count) for layer in (nn.Linear(32, 32), nn.GELU())]
        program = export(nn.Sequential(*layers).eval(), ROWS[0])
        usual = compat.FakeTensorMode.dispatch
        with mock.patch.object(
            compat.FakeTensorMode, "dispatch", autospec=True, side_effect=usual
        ) as calls:
            in_place(ExportPass)()(program.graph_module)
        return calls.call_count

    assert dispatches(2) == dispatches(8) > 0


def _writes_to_a_fresh_tensor(x):
    y = x.sin()
    y += x
    return y.relu_() * 2


def _writes_behind_a_view(x):
    y = x.sin()
    rows = y.view(-1)
    y += x
    return rows * 2


def _writes_through_a_view(x):
    y = x.sin()
    y[1:].mul_(3)
    return y


def _writes_to_what_may_be_its_input(x):
    return x.contiguous().add_(1) * 2


def _writes_a_narrower_dtype(x):
    return x.half().add_(x).float()


@parameterized.expand(
    [
        (_writes_to_a_fresh_tensor, False),
        (_writes_behind_a_view, True),
        (_writes_through_a_view, True),
        (_writes_to_what_may_be_its_input, True),
        (_writes_a_narrower_dtype, True),
    ]
)
def test_only_a_write_that_nothing_else_sees_is_undone_without_torch(function, needs_torch):
    program, usual = export(pure(function), ROWS[0]), ExportedProgram.run_decompositions
    with mock.patch.object(
        ExportedProgram, "run_decompositions", autospec=True, side_effect=usual
    ) as run:
        result = decomposed(program, {})
    assert run.called == needs_torch
    ((x,), (y,)) = calls((3, 32), count=1) + calls((3, 32), count=1)
    torch.testing.assert_close(result.module()(x), function(y))


def _adds_to_its_state(self, x):
    before = self.total * 1
    return before, self.total.add_(x).view(-1) * 2, self.total


def _swaps_its_states(self, x):
    held = self.total.clone()
    self.total.copy_(self.other + x)
    self.other.copy_(held[0].long())
    return self.total - self.other


def _keeps_its_input(self, x):
    earlier = self.total + 1
    self.total.copy_(x)
    self.other.copy_(self.total)
    self.total.mul_(2)
    return earlier + self.other


def _updates_behind_a_view(self, x):
    row = self.total[0]
    self.total.add_(x)
    return row * 2


def _updates_through_a_view(self, x):
    self.total[1].add_(x[0])
    return self.total * 2


@parameterized.expand(
    [
        (_adds_to_its_state, False),
        (_swaps_its_states, False),
        (_keeps_its_input, False),
        (_updates_behind_a_view, True),
        (_updates_through_a_view, True),
    ]
)
def test_so_is_an_update_of_a_whole_buffer(forward, needs_torch):
    def make():
        return module(forward, total=torch.ones(3, 32), other=torch.full((3, 32), 2.5))

    usual = ExportedProgram.run_decompositions
    with mock.patch.object(
        ExportedProgram, "run_decompositions", autospec=True, side_effect=usual
    ) as run:
        quick = checked(make(), ROWS)
    assert run.called == needs_torch
    with ordinary_tracing():
        assert work_in(quick) == work_in(lower(export(make(), ROWS[0])))


def test_a_decomposition_that_gives_its_operand_back_does_not_expose_it_to_a_write():
    def forward(x):
        y = x.sin()
        return y.abs().add_(1) + y

    table = {torch.ops.aten.abs.default: lambda x: x}
    (x,) = given = (torch.ones(3),)
    result = decomposed(export(pure(forward), given), table)
    torch.testing.assert_close(result.module()(x), forward(x))


def test_equal_numbers_of_two_types_are_told_apart():
    checked(pure(lambda x: (x.long() + 1, x.long() + 1.0, (x > 0) + True, (x > 0) + 1)), ROWS)


def test_two_tensors_of_one_shape_get_their_own_sizes_from_their_data():
    def forward(x):
        one, other = x[0] > 0, x[1] > 0
        return one.nonzero() * 2, other.nonzero() * 3

    checked(pure(forward), ROWS, backend="portable")


def test_a_pass_that_relies_on_more_of_the_trace_is_left_as_it_is():
    class Counting(ExportPass):
        def placeholder(self, *args):
            return super().placeholder(*args)

    assert in_place(Counting) is Counting and in_place(ExportPass) is not ExportPass


def test_a_graph_with_a_branch_is_not_plain():
    model = module(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert not fake_values.is_plain(export(model, ROWS[0]).graph_module)


@pytest.mark.long
def test_a_pass_that_is_skipped_could_have_matched_nothing():
    patterns = {
        "ConvertToSDPAPass": sdpa.get_graphs(),
        "ConvertToUpsampleBilinear2d": bilinear_2d.get_graphs_dict(),
    }
    assert patterns.keys() == PATTERNS_HAVE.keys()
    for name, modules in patterns.items():
        assert all(PATTERNS_HAVE[name] in map(ops.kind, one.graph.nodes) for one in modules)
