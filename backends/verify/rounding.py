"""Measures how far the original itself moves when its operators round differently.

No fixed tolerance suits a sum that cancels, a quantized network in which one flipped step spreads
through every later layer, or a detector whose boxes have almost equal scores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unclone.backends.verify.closeness import distance, kind_mismatch, mismatch
from unclone.backends.verify.row_order import Reordered, reordered

# A result may stray this many times as far as the original does.
_MARGIN = 4
_NOISY_RUNS = 3

# Runs all calls of the original, with noise from this seed if it gets one.
Rerun = Callable[[int | None], Sequence[Mapping[str, Any]]]


class Rounding:
    def __init__(self, rerun: Rerun, is_quantized: bool) -> None:
        self._rerun = functools.cache(rerun)
        self._cause = "its quantization steps flip" if is_quantized else "it rounds differently"

    def note(self, name: str, rows: Reordered | None) -> str:
        if rows is None:
            return f"Results differ about as much as the original's own do when {self._cause}."
        others = f", and {rows.unpaired:,} other rows" if rows.unpaired else ""
        return (
            f"In a call, {name} has {rows.moved:,} of {rows.rows:,} rows in another order{others}, "
            f"as the original has when {self._cause}. The error is that of the rows that pair up."
        )

    def explains(
        self, number: int, name: str, actual: Any, expected: Any, rows: Reordered | None
    ) -> bool:
        """`rows` pairs the actual rows with the expected, if they are in another order."""
        if not isinstance(expected, Tensor) or kind_mismatch(actual, expected):
            return False
        actual = rows.tensor if rows else actual
        error = distance(actual, expected)
        spread = torch.zeros_like(error)
        is_order_explained = rows is None
        for seed in range(_NOISY_RUNS):
            try:
                # Measured from the program's own results: a module's may differ for a real reason.
                plain, noisy = self._rerun(None)[number][name], self._rerun(seed)[number][name]
            except Exception:
                # The mismatch then stands.
                return False
            if kind_mismatch(noisy, expected) or kind_mismatch(plain, expected):
                continue
            # Rows that change places must not widen what is allowed for their values.
            if own := reordered(noisy, plain):
                noisy = own.tensor
                is_order_explained |= not rows or rows.unpaired <= _MARGIN * (own.unpaired + 1)
            torch.maximum(spread, distance(noisy, plain).nan_to_num_(posinf=0), out=spread)
            fits = error.max() <= _MARGIN * spread.max() and error.norm() <= _MARGIN * spread.norm()
            if is_order_explained and (fits or not mismatch(actual, expected)):
                return True
        return False
