"""A random program with each draw replaced by fixed numbers, so that its values can be compared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.fx_passes import state

aten = torch.ops.aten
# Integers are hashed, since every runtime computes those alike.
_PRIME = 32_749


def with_fixed_draws(program: ExportedProgram) -> ExportedProgram:
    numbers = itertools.count(1)

    def uniform(size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        hashed = torch.arange(math.prod(size)) * 20_011 + 7_919 * next(numbers)
        hashed = (hashed % _PRIME) * (hashed % 251 + 1) % _PRIME
        # Whole 256ths and a half are exact in any float, and neither 0 nor 1.
        return ((hashed % 128 + 0.5) / 128).reshape(size).to(dtype or torch.float32)

    def normal(size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        return (uniform(size, dtype) - 0.5) * 4

    def bernoulli(x: Tensor, p: float | Tensor | None = None, **_: Any) -> Tensor:
        return (uniform(x.shape) < (x if p is None else p)).to(x.dtype)

    def randint(low: int, high: int, size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
        return ((uniform(size).double() * (high - low)).long() + low).to(dtype or torch.int64)

    def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        kept = uniform(x.shape) >= (0 if train is False else p)
        return x * kept * (1 if train is False or p == 1 else 1 / (1 - p)), kept

    def multinomial(shares: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
        if not replacement:
            return (shares * _unequal(uniform(shares.shape))).topk(count)[1]
        draws = _unequal(uniform([*shares.shape[:-1], count, shares.shape[-1]]))
        return (shares[..., None, :] * draws).argmax(-1)

    table: dict[Any, Any] = {
        aten.rand.default: uniform,
        aten.randn.default: normal,
        aten.rand_like.default: lambda x, dtype=None, **_: uniform(x.shape, dtype or x.dtype),
        aten.randn_like.default: lambda x, dtype=None, **_: normal(x.shape, dtype or x.dtype),
        aten.randint.low: randint,
        aten.randint.default: lambda high, size, **more: randint(0, high, size, **more),
        aten.uniform.default: lambda x, a=0, b=1, **_: uniform(x.shape, x.dtype) * (b - a) + a,
        aten.normal_functional.default: lambda x, mean=0, std=1, **_: (
            normal(x.shape, x.dtype) * std + mean
        ),
        aten.exponential.default: lambda x, rate=1, **_: (
            _unequal(uniform(x.shape)).to(x.dtype) * 2 / rate
        ),
        aten.bernoulli.default: bernoulli,
        aten.bernoulli.p: bernoulli,
        aten.bernoulli.Tensor: bernoulli,
        aten.native_dropout.default: native_dropout,
        aten.dropout.default: lambda x, p, train: native_dropout(x, p, train)[0] if train else x,
        aten.multinomial.default: multinomial,
    }
    return state.decomposed(program, table)


def _unequal(draws: Tensor) -> Tensor:
    """Makes ties along the last dimension unlikely, where the largest draw is going to win."""
    if not draws.dim():
        return draws
    return draws + torch.arange(draws.shape[-1]) / (256 * draws.shape[-1])
