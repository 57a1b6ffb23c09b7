"""What a small update of a large tensor costs, beside stock, eager PyTorch and JAX."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from typing import Any

from unclone.backends import Runner, lower

# isort: split
import jax
import torch
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn

from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock
from unclone.backends.testing import assert_matches_eager

SIZES = (250, 1000, 4000)


class Donated(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        old = x[0, 0].clone()
        x[0, 0] += 1
        return old


class Buffer(Donated):
    x: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("x", torch.zeros(size, size))

    def forward(self) -> Tensor:  # type: ignore[override]
        return super().forward(self.x)


class Factorization(nn.Module):
    def forward(self, x: Tensor, y: Tensor, k: Tensor, i: Tensor) -> None:
        v = x[k, i].clone()
        x[k, i] = 0
        x[:, i] -= x @ x[k]
        x[:, i] /= torch.sqrt(v + x[k, i])
        y -= x[:, i] ** 2


class CheckedFactorization(nn.Module):
    """Stock cannot lower an index that may be negative, nor assign through a checked one."""

    def forward(self, x: Tensor, y: Tensor, k: Any, i: Any) -> None:
        k, i = k.item(), i.item()
        for index in (k, i):
            torch._check(index >= 0)
            torch._check(index < len(x))
        row, column = x.select(0, k), x.select(1, i)
        pivot = row.select(0, i)
        v = pivot.clone()
        pivot.zero_()
        column -= x @ row
        column /= torch.sqrt(v + pivot)
        y -= column**2


def _jax_update(x: Any) -> Any:
    return x.at[0, 0].add(1), x[0, 0]


def _jax_factorization(x: Any, y: Any, k: Any, i: Any) -> Any:
    v = x[k, i]
    x = x.at[k, i].set(0)
    x = x.at[:, i].add(-(x @ x[k]))
    x = x.at[:, i].divide(jax.numpy.sqrt(v + x[k, i]))
    return x, y - x[:, i] ** 2


def _donating(function: Any, donated: int, inputs: list[Tensor]) -> Callable[..., None]:
    compiled = jax.jit(function, donate_argnums=tuple(range(donated)))
    held = [jax.numpy.array(tensor.numpy()) for tensor in inputs[:donated]]

    def call(*rest: Any) -> None:
        held[:] = jax.block_until_ready(compiled(*held, *rest))[:donated]

    return call


def _rows(label: str, seconds: dict[str, float], arenas: dict[str, float]) -> list[dict[str, str]]:
    return [
        {
            label: name,
            "ms": f"{taken * 1e3:.4f}",
            "speed over stock": f"{seconds['stock'] / taken:,.1f}×",
            "time over eager": f"{taken / seconds['eager']:,.2f}×",
            "arena / state": f"{arenas[name]:.4f}" if name in arenas else "",
        }
        for name, taken in seconds.items()
    ]


def read_then_update(size: int, backend: str, rounds: int) -> None:
    x, module = torch.zeros(size, size), Buffer(size)
    program = torch.export.export(module, ())
    as_buffer = lower(program, backend=backend)
    donated = lower(torch.export.export(Donated(), (x.clone(),)), backend=backend, donate=["x"])
    assert_matches_eager(as_buffer, copy.deepcopy(module), [()] * 3)
    assert_matches_eager(donated, Donated(), [(torch.rand(size, size),)] * 2)
    files = {
        "unclone, buffer": as_buffer.buffer,
        "unclone, donated": donated.buffer,
        "stock": lower_stock(program, backend=backend).buffer,
    }
    ours, giving, stock = Runner(as_buffer), Runner(donated), Runner(files["stock"])
    on_jax = _donating(_jax_update, 1, [x])
    contenders = {
        "unclone, buffer": lambda _: ours(),
        "unclone, donated": lambda _: giving(x),
        "stock": lambda _: stock(),
        "eager": lambda _: module(),
        "JAX, donated": lambda _: on_jax(),
    }
    arenas = {name: inspect_pte(file).arena / x.nbytes for name, file in files.items()}
    print_table(_rows(f"read then update, {size}×{size}", interleaved(contenders, rounds), arenas))


def factorization(size: int, backend: str, rounds: int) -> None:
    def fresh() -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        small = torch.rand(size, size, generator=generator) / size
        return [small + torch.eye(size), torch.rand(size, generator=generator)]

    def indices(step: int) -> list[Tensor]:
        return [torch.tensor(step % size)] * 2

    module = Factorization()
    example = (*fresh(), torch.tensor(1), torch.tensor(1))
    lowered = lower(torch.export.export(module, example), backend=backend, donate=["x", "y"])
    assert_matches_eager(lowered, module, [(*fresh(), *indices(step)) for step in (3, 7)])
    ours, for_ours, for_eager, for_stock = Runner(lowered), fresh(), fresh(), fresh()
    stock = lower_stock(
        torch.export.export(CheckedFactorization(), example), backend=backend
    ).buffer
    theirs, on_jax = Runner(stock), _donating(_jax_factorization, 2, fresh())
    contenders = {
        "unclone": lambda step: ours(*for_ours, *indices(step)),
        "stock": lambda step: theirs(*for_stock, *indices(step)),
        "eager": lambda step: module(*for_eager, *indices(step)),
        "JAX, donated": lambda step: on_jax(step % size, step % size),
    }
    state = for_ours[0].nbytes
    arenas = {
        "unclone": lowered.report.stats.arena / state,
        "stock": inspect_pte(stock).arena / state,
    }
    print_table(_rows(f"factorization, {size}×{size}", interleaved(contenders, rounds), arenas))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("xnnpack", "portable"), default="xnnpack")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    quiet()
    set_threads(2)
    for size in SIZES:
        read_then_update(size, arguments.backend, arguments.rounds)
    factorization(SIZES[-1], arguments.backend, arguments.rounds)


if __name__ == "__main__":
    main()
