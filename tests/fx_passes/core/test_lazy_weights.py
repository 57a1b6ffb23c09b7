"""A lazy weight gives what the same matrix in memory gives, and is never made whole for a layer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized
from torch.nn import functional as F

from unclone.fx_passes.core import lazy_weights
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.lazy_weights import LazyWeight, in_memory
from unclone.fx_passes.core.values import digest

PIECE = 24
TOKENS = torch.tensor([[3, 0], [3, 10]])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lazy_weights, "PIECE_ELEMENTS", PIECE)


def pair(rows=11, width=6):
    """A matrix, the same as a lazy weight, and the sizes that are read of that."""
    whole, reads = torch.randn(rows, width, generator=torch.Generator().manual_seed(0)), []

    def read(at):
        reads.append(whole[at].numel())
        return whole[at].clone()

    return whole, LazyWeight((rows, width), torch.float32, lambda: read), reads


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).sin().view(shape)


LAYERS = [
    ("linear", lambda w: F.linear(ramp(2, 3, 6), w)),
    ("with a bias", lambda w: F.linear(ramp(2, 3, 6), w, ramp(11))),
    ("of a vector", lambda w: F.linear(ramp(6), w)),
    ("of no rows", lambda w: F.linear(ramp(0, 6), w)),
    ("stored by inputs", lambda w: torch.addmm(ramp(6), ramp(4, 11), w)),
    ("transposed twice", lambda w: ramp(4, 11) @ w.t().transpose(-1, 0)),
    ("transposed with itself", lambda w: ramp(4, 11) @ w.transpose(1, -1)),
    ("embedding", lambda w: F.embedding(TOKENS, w)),
    ("some rows", lambda w: w[2:9:3]),
]
OTHERS = [
    ("scaled", lambda w: torch.addmm(ramp(6), ramp(4, 11), w, beta=0.5, alpha=2)),
    ("on the left", lambda w: w @ ramp(6, 2)),
    ("with itself", lambda w: w @ w.T),
    ("columns", lambda w: w.t()[1:4]),
    ("a table of columns", lambda w: F.embedding(TOKENS % 6, w.t())),
    ("elementwise", lambda w: w.t() * 2 + 1),
    ("narrowed", lambda w: w.half()),
    ("joined", lambda w: torch.cat([w, w], 1)),
]


@parameterized.expand(LAYERS)
def test_a_layer_reads_it_in_pieces(_, use):
    whole, lazy, reads = pair()
    torch.testing.assert_close(use(lazy), use(whole))
    assert max(reads) <= PIECE


@parameterized.expand(OTHERS)
def test_anything_else_gets_the_same_values(_, use):
    whole, lazy, _ = pair()
    torch.testing.assert_close(use(lazy), use(whole))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 5), st.booleans())
def test_any_shape_gives_the_products_and_their_gradients(rows, width, count, is_transposed):
    found = []
    for weight in pair(rows, width)[:2]:
        weight = weight.t() if is_transposed else weight
        x = ramp(count, weight.shape[0]).requires_grad_()
        result = x @ weight
        found.append((result, *torch.autograd.grad(result.sin().sum(), x), in_memory(weight)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_its_digest_is_that_of_its_values():
    whole, lazy, reads = pair()
    assert digest(lazy) == digest(whole) != digest(whole + 1) and max(reads) <= PIECE
    assert digest(lazy.t()) == digest(whole.t())


@parameterized.expand([(-1,), (11,)])
def test_a_token_outside_the_table_fails(token):
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([token]), pair()[1])


def test_an_update_is_refused_and_not_lost():
    with pytest.raises(UncloneError, match="changes a large weight in place"):
        pair()[1].t().mul_(2)
