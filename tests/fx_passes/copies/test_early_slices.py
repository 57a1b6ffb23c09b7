import pytest
import torch
import torch.nn.functional as F
from harness import calls, export, module
from parameterized import parameterized
from torch import nn

from unclone.fx_passes import prepare
from unclone.fx_passes.core import ops, shapes

pytestmark = pytest.mark.version_independent

TOKENS = 6


def block(m, x):
    return x + m.second(F.gelu(m.norm(m.first(x))))


def attention(m, x, **options):
    heads = m.first(x).view(2, -1, 2, 2).transpose(1, 2)
    others = x.view(2, -1, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, others, others, **options).transpose(1, 2)


def returned_whole(m, x):
    y = m.first(x)
    return m.second(y)[:, -1], y


# name, forward, the rows that each linear computes
CASES = [
    ("last token", lambda m, x: block(m, x)[:, -1:], [1, 1]),
    ("first token", lambda m, x: block(m, x)[:, 0], [1, 1]),
    ("two tokens", lambda m, x: block(m, x)[:, 1:3], [2, 2]),
    ("queries", lambda m, x: attention(m, x)[:, 0], [1]),
    ("padded keys", lambda m, x: attention(m, x, attn_mask=x[:, None, None, :, 0] > 0)[:, 0], [1]),
    ("causal queries", lambda m, x: attention(m, x, is_causal=True)[:, -1], [TOKENS]),
    ("another reader", returned_whole, [TOKENS, 1]),
    ("softmax over tokens", lambda m, x: m.second(m.first(x).softmax(1))[:, 0], [TOKENS, 1]),
    ("mean over tokens", lambda m, x: (m.first(x) - m.second(x).mean(1, True))[:, 0], [TOKENS, 1]),
    ("columns", lambda m, x: block(m, x)[..., :1], [TOKENS, TOKENS]),
    ("most tokens", lambda m, x: block(m, x)[:, 1:], [TOKENS, TOKENS]),
]


@parameterized.expand(CASES)
def test_only_the_taken_rows_are_computed(_, forward, rows):
    layers = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4), "norm": nn.LayerNorm(4)}
    model, all_calls = module(forward, **layers), calls((2, TOKENS, 4))
    program = prepare(export(model, all_calls[0]))
    linears = [node for node in program.graph.nodes if ops.kind(node) == "linear"]
    assert [shapes.value(node).shape[1] for node in linears] == rows
    for given in all_calls:
        torch.testing.assert_close(program.module()(*given), model(*given))
