import torch
import torch.nn.functional as F
from harness import checked, decisions, module
from parameterized import parameterized
from torch import nn

TOKENS = [(torch.tensor([3, 255, step]),) for step in range(3)]
SIZE = 256 * 32 * 4


def table(seed):
    return nn.Parameter(torch.randn(256, 32, generator=torch.Generator().manual_seed(seed)))


def nearly(weight):
    changed = weight.detach().clone()
    changed[-1, -1] += 1
    return nn.Parameter(changed)


def tied(m, x):
    return m.after(F.linear(m.before(F.embedding(x, m.table)), m.table))


def apart(m, x):
    return m.after(F.linear(m.before(F.embedding(x, m.table)), m.other))


def model(forward, other):
    layers = {"before": nn.Linear(32, 32), "after": nn.Linear(256, 2)}
    return module(forward, table=table(0), other=other, **layers)


@parameterized.expand(
    [
        ("one tensor", tied, table(1), 1),
        ("equal bytes", apart, table(0), 1),
        ("the last element differs", apart, nearly(table(0)), 2),
    ]
)
def test_equal_bytes_are_stored_once(_, forward, other, copies):
    lowered = checked(model(forward, other), TOKENS)
    assert len(lowered.buffer) // SIZE == copies == lowered.report.stats.file_size // SIZE
    told = [d for d in decisions(lowered, "removed") if "same bytes" in d.reason]
    assert [d.bytes for d in told] == [SIZE] * (forward is tied)
