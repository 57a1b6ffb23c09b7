import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from harness import assert_file_matches, calls, checked, export, module, ramp, through_edge
from parameterized import parameterized
from torch import nn

from unclone.backends import Runner, lower
from unclone.backends.stock import lower_stock
from unclone.fx_passes import FoldConstants, RemoveCopies

pytestmark = pytest.mark.version_independent

WEIGHT = nn.Parameter(ramp(64, 64).sin())


def updated(self, x):
    self.table.add_(1)
    return x @ self.table.t()


@parameterized.expand(
    [
        ("transposed_weight", lambda s, x: x @ s.weight.t(), "permute", 0),
        ("position_table", lambda s, x: x + s.weight[torch.arange(2) * 3], "index", 0),
        ("mask", lambda s, x: x @ s.weight * (torch.arange(64) < 9), "lt", 0),
        (
            "every_piece_of_a_weight",
            lambda s, x: sum(x @ w.t() for w in s.weight.chunk(2)),
            "permute",
            0,
        ),
        ("tied_weight", lambda s, x: x @ s.weight.t() @ s.weight, "permute", 1),
        ("grows_the_file", lambda s, x: x @ s.weight.repeat(1, 2), "repeat", 1),
        ("state", updated, "permute", 1),
        ("buffer_of_unknown_methods", lambda s, x: x @ s.table.t(), "permute", 1),
        ("returned", lambda s, x: (x + 1, s.weight.t()), "permute", 1),
    ]
)
def test_folding(_, forward, kind, left):
    model = module(forward, weight=WEIGHT, table=torch.zeros(64, 64))
    found = through_edge(model, calls((2, 64)), FoldConstants(), rtol=1e-4, atol=1e-3)
    assert found[kind] == left


def test_buffers_fold_on_request():
    model = module(lambda s, x: x @ s.table.t(), table=ramp(8, 8))
    assert through_edge(model, calls((2, 8)), FoldConstants(constant_buffers=True)) == {"mm": 1}


def test_random_values_are_not_folded():
    edge = to_edge(export(module(lambda s, x: x + torch.rand(4)), calls((4,))[0]))
    fold = FoldConstants()
    edge.transform([fold])
    assert list(fold.record) == []


def test_the_file_grows_by_at_most_two_percent():
    def forward(self, x):
        tables = [torch.arange(64.0 * rows).view(rows, 64).sin() for rows in range(1, 9)]
        return sum((x @ self.weight)[:, None].mul(table).sum(1) for table in tables)

    model, all_calls = module(forward, weight=nn.Parameter(ramp(64, 64).sin())), calls((2, 64))
    stock = lower_stock(export(model, all_calls[0]), backend="portable")
    assert len(checked(model, all_calls, backend="portable").buffer) <= 1.02 * len(stock.buffer)


@parameterized.expand([("strict", True), ("non_strict", False)])
def test_a_decomposed_linear_survives_the_stock_partitioner(_, strict):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Flatten(0, 1), nn.Linear(8, 8)).eval()
    all_calls = calls((2, 3, 8))
    edge = to_edge(torch.export.export(layers, all_calls[0], strict=strict))
    lowered = edge.transform([RemoveCopies()]).to_backend(XnnpackPartitioner())
    assert_file_matches(lowered.to_executorch().buffer, layers.requires_grad_(False), all_calls)


def test_a_lowered_program_draws_anew_at_each_call():
    model = module(lambda s, x: x + torch.rand(4))
    runner = Runner(lower(export(model, calls((4,))[0]), backend="portable"))
    assert not torch.equal(runner(torch.zeros(4)), runner(torch.zeros(4)))
