"""Small decoders: attention over a cache, under several masks, with calls for it."""

import torch
import torch.nn.functional as F
from harness import decisions, module
from torch.export import Dim

SLOTS, WIDTH = 192, 4
# Starts and counts: one token, a few, several blocks, a page's edge, the end, and a reset.
STEPS = [(0, 3), (3, 1), (4, 70), (74, 1), (127, 2), (191, 1), (0, 1), (1, 5)]
LOWER_TRIANGLE = torch.ones(SLOTS, SLOTS, dtype=torch.bool).tril()


def slots():
    return torch.arange(SLOTS)


def causal(m, at):
    return slots() <= at[:, None]


def window(m, at):
    return (slots() <= at[:, None]) & (at[:, None] - slots() < 40)


def shut_by_infinity(m, at):
    return torch.where(slots() > at[:, None] - 2, -torch.inf, 0.0)


def from_table(m, at):
    return m.table[at]


def with_holes(m, at):
    return (slots() <= at[:, None]) & (slots() % 3 != 1)


def by_head(m, at):
    slopes = -torch.arange(4.0).view(4, 1, 1) / 16 * (at[:, None] - slots())
    return slopes.masked_fill(slots() > at[:, None], torch.finfo(torch.float32).min)


def attending(mask, slots_first=False, also=None, dtype=torch.float32, start=torch.zeros):
    def forward(m, x, at):
        keys, values = (c.transpose(1, 2) if slots_first else c for c in (m.keys, m.values))
        if slots_first:
            m.keys.index_copy_(1, at, x[:, :2].transpose(1, 2))
            m.values.index_copy_(1, at, x[:, 2:].transpose(1, 2))
        else:
            keys[:, :, at], values[:, :, at] = x[:, :2], x[:, 2:]
        result = F.scaled_dot_product_attention(x, keys, values, mask(m, at), enable_gqa=True)
        return result + also(m) if also else result

    shape = (1, SLOTS, 2, WIDTH) if slots_first else (1, 2, SLOTS, WIDTH)
    caches = {name: start(shape).to(dtype) for name in ("keys", "values")}
    return module(forward, **caches, **{"table": LOWER_TRIANGLE} if mask is from_table else {})


def steps(listed=STEPS, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(1, 4, n, WIDTH, generator=generator).to(dtype), torch.arange(at, at + n))
        for at, n in listed
    ]


def dynamic():
    tokens = Dim("tokens", min=1, max=80)
    return [{2: tokens}, {0: tokens}]


def reasons(lowered):
    return " ".join(decision.reason for decision in decisions(lowered, "rewritten"))


def one_by_one(dtype=torch.float32):
    return steps([(0, 1), (1, 1), (63, 1), (64, 1), (191, 1), (2, 1)], dtype)
