"""Transposes inside a delegate cancel, and nothing else changes."""

import random

import pytest
import torch
from harness import calls, checked, decisions, export, module, pure, xnnpack_nodes
from parameterized import parameterized
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from unclone.backends import lower, pte
from unclone.backends.pte.delegate_blobs import xnnpack_graph
from unclone.backends.pte.xnnpack_operators import XnnGraph
from unclone.backends.stock import lower_stock
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.delegates.writing import serialize
from unclone.backends.xnnpack.relayout import sizes
from unclone.backends.xnnpack.relayout.search import relayout
from unclone.backends.xnnpack.relayout.sizes import shapes_of


def transposes(lowered):
    return sum(listed.count("XNNStaticTranspose") for listed in xnnpack_nodes(lowered))


def blobs(lowered):
    return [bytes(d.blob) for d in pte.read_program(lowered.buffer).methods["forward"].delegates]


def _audio():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3), nn.GELU(), nn.Conv1d(8, 8, 3), nn.Tanh(), nn.Conv1d(8, 4, 3)
    )


def _mixer():
    def forward(self, x):
        x = self.first(x)
        mixed = self.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.first(x + mixed * self.scale)

    # With few channels, broadcasting over NHWC costs more than transposing.
    members = {"first": nn.Conv2d(32, 32, 3, padding=1), "linear": nn.Linear(32, 32)}
    return module(forward, scale=nn.Parameter(torch.randn(32, 1, 1)), **members)


@parameterized.expand(
    [
        ("conv1d", _audio, [(1, 4, 30)] * 2, None),
        (
            "dynamic_conv1d",
            _audio,
            [(2, 4, 30), (2, 4, 11), (2, 4, 40)],
            {2: Dim("n", min=9, max=40)},
        ),
        ("linear_between_convolutions", _mixer, [(1, 32, 6, 5)] * 2, None),
        (
            "two_dynamic_sizes",
            _mixer,
            [(1, 32, 6, 5), (1, 32, 3, 8)],
            {2: Dim("h", max=8), 3: Dim("w", max=8)},
        ),
    ]
)
def test_only_the_ends_are_transposed(_, make, shapes, dynamic):
    model, given = make().eval(), [calls(shape)[0] for shape in shapes]
    assert transposes(checked(model, given, dynamic and [dynamic])) == 2
    assert transposes(lower_stock(export(model, given[0], dynamic and [dynamic]))) > 2


def test_a_delegate_that_gains_nothing_keeps_its_bytes():
    (blob,) = blobs(lower_stock(export(nn.Conv2d(3, 4, 3), calls((1, 3, 8, 8))[0])))
    graph = XnnGraph(blob)
    assert not relayout(graph, shapes_of(graph, [[False] * 4]), Costs())


def test_a_graph_is_written_back_as_it_was_read():
    model = pure(
        lambda x: F.pad(torch.cat([x, x.relu()], 1), (1, 0), value=-torch.inf).clamp(max=2)
    )
    (blob,) = blobs(lower(export(model, calls((2, 3))[0])))
    assert xnnpack_graph(serialize(XnnGraph(blob), blob)) == xnnpack_graph(blob)


def _factors(rng, count):
    found = []
    for _ in range(rng.randint(0, 4)):
        found.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= found[-1]
    return rng.sample([*found, count], len(found) + 1)


def _step(rng, x, other):
    """A move, or an operator that works in any layout or in one."""
    dim = rng.randrange(x.dim())
    size, inner = x.shape[dim], x.dim() - dim - 1
    start = rng.randrange(size)
    steps = [
        *[lambda: x.permute(rng.sample(range(x.dim()), x.dim()))] * 6,
        *[lambda: x.reshape(_factors(rng, x.numel()))] * 4,
        *[x.tanh, lambda: x - other * 0.5, lambda: x.narrow(dim, start, 1) * x] * 2,
        lambda: x + torch.arange(float(size)).view(-1, *[1] * inner),
        lambda: x.narrow(dim, start, rng.randint(1, size - start)),
        lambda: torch.cat([x, other.sigmoid()], dim),
        lambda: F.pad(x, [0, 0] * inner + [1, rng.randint(0, 2)], value=0.5),
        lambda: x.softmax(-1),
    ]
    return rng.choice(steps)().contiguous()


def _chain(rng, x):
    values = [x]
    for _ in range(rng.randint(4, 9)):
        x = values[-1] if rng.random() < 0.8 else rng.choice(values)
        values.append(_step(rng, x, rng.choice([v for v in values if v.shape == x.shape])))
    return values[-1] * 2, rng.choice(values).sin()


@parameterized.expand([(0,), (1,)])
@pytest.mark.long
def test_random_chains_match_eager(seed):
    model = pure(lambda *xs: [_chain(random.Random(f"{seed}:{n}"), x) for n, x in enumerate(xs)])
    given = calls(*[(2, 3, 4, 6), (4, 1, 12), (6, 8)] * 4, count=2)
    assert transposes(checked(model, given)) < transposes(lower_stock(export(model, given[0])))


def _product_of_slices(self, x):
    y = self.layers(x)
    return y[:, :2] * y[:, 1:3]


@parameterized.expand([("static", None), ("dynamic", [{2: Dim("n", min=9, max=40)}])])
def test_slices_of_channels_need_no_transposes(_, dynamic):
    given = [calls((2, 4, n if dynamic else 30))[0] for n in (30, 11, 40)]
    assert transposes(checked(module(_product_of_slices, layers=_audio()), given, dynamic)) == 2


def test_an_operator_of_unknown_sizes_stops_only_what_follows_it(monkeypatch):
    model = module(lambda self, x: self.layers(x).softmax(-1).transpose(1, 2) * 2, layers=_audio())
    given = calls((1, 4, 30))
    monkeypatch.setattr(sizes, "_SAME_SHAPE", ())
    lowered = checked(model, given)
    assert transposes(lowered) == 3
    (declined,) = decisions(lowered, "declined")
    assert declined.node == "softmax"
