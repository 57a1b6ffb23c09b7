"""Conversations whose saved caches Python and `cache.h` must treat alike."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from attention_cases import SLOTS, WIDTH, attending, causal, steps, window
from executorch.exir import ExecutorchBackendConfig
from harness import export, module

from unclone.backends import Runner, lower

# `program` and `saved` were written by unclone 0.1 (commit 7343463), from `counting()` on the
# portable backend, after the first three of `one_at_a_time(4)`.
FORMAT_1 = Path(__file__).with_name("saved_cache_format_1")


def one_at_a_time(count):
    return steps([(at, 1) for at in range(count)])


def counting(name="calls"):
    """With other state beside its cache."""
    model = attending(causal, also=lambda m: getattr(m, name).add_(1))
    model.register_buffer(name, torch.zeros(1))
    return model


def two_caches(slots, step):
    """The second one has `slots` slots, and gets a token in every `step`th of them."""

    def forward(m, x, at):
        m.first[:, :, at], m.second[:, :, at * step] = x, x * 2
        seen = torch.arange(slots) <= at[:, None] * step
        other = F.scaled_dot_product_attention(x, m.second, m.second, seen)
        return F.scaled_dot_product_attention(x, m.first, m.first, causal(m, at)) + other

    caches = {"first": torch.zeros(1, 4, SLOTS, WIDTH), "second": torch.zeros(1, 4, slots, WIDTH)}
    return module(forward, **caches)


def weighted():
    model = attending(causal, also=lambda m: m.weight)
    model.weight = torch.nn.Parameter(torch.full([WIDTH], 1.5), requires_grad=False)
    return model


# name: the model, and how it is lowered
CASES = {
    "float": (lambda: attending(causal), {}),
    "int8": (lambda: attending(causal), {"cache_dtype": "int8"}),
    "rolling": (lambda: attending(window), {"cache_dtype": "int8", "rolling_cache": True}),
    "counting": (counting, {}),
    "bookkeeping": (lambda: counting("calls_unclone_bookkeeping"), {}),
    "recurrent": (lambda: module(lambda m, x, at: m.h.add_(x.sum()) * 1, h=torch.zeros(1)), {}),
    "two_rates": (lambda: two_caches(SLOTS, 2), {}),
    "two_lengths": (lambda: two_caches(2 * SLOTS, 1), {}),
    "weights_apart": (
        weighted,
        {"backend_config": ExecutorchBackendConfig(external_constants=True)},
    ),
}


@functools.cache
def lowered(name):
    make, options = CASES[name]
    program = export(make(), one_at_a_time(1)[0])
    return lower(program, backend="portable", caller_cache=True, **options)


def after(name, count, data_path=None):
    runner = Runner(lowered(name), data_path=data_path)
    for given in one_at_a_time(count):
        runner(*given)
    return runner


def two_data_files(folder):
    """For `weights_apart`: its own, and one with other weights."""
    lowered("weights_apart").manager.write_tensor_data_to_file(str(folder))
    (own,), other = folder.glob("*.ptd"), folder / "other weights"
    old, new = (torch.full([WIDTH], value).numpy().tobytes() for value in (1.5, 2.5))
    other.write_bytes(own.read_bytes().replace(old, new))
    return own, other


# name, tokens seen, tokens to save, why that is refused
REFUSED = [
    ("float", 8, 9, "holds only 8"),
    ("float", 0, 1, "holds only 0"),
    ("counting", 8, 3, "has seen 8, and not all of it can go back"),
    ("counting", 3, 8, "holds only 3"),
    ("recurrent", 8, 3, "no cache of keys and values says how many"),
    ("two_rates", 8, 8, "different lengths"),
    ("two_lengths", 8, 3, "different lengths"),
]
# A rolling cache of these has 64 slots.
CUTS = [
    ("float", 8, 3),
    ("float", 70, 64),
    ("float", 8, 0),
    ("int8", 70, 66),
    ("rolling", 8, 3),
    ("rolling", 100, 90),
    ("bookkeeping", 8, 3),
]
