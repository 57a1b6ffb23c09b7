"""Disturbs values by about what another kernel's rounding would.

How far a model's results then move says how far a file's may be from them.
"""

from __future__ import annotations

import torch
from torch import Tensor

# What a plain float32 loop loses over a few thousand terms, as if spread over the terms.
_ACCUMULATION = 2.0**-18
# Enough to move a fair share of 8-bit values by one step.
QUANTIZATION = 2.0**-7
# What a cast to float16 loses.
TO_FLOAT16 = torch.finfo(torch.float16).eps / 2


class Noise:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def _uniform(self, like: Tensor) -> Tensor:
        """From -1 to 1."""
        return torch.rand(like.shape, generator=self._generator, dtype=torch.float64) * 2 - 1

    def disturbed(self, x: Tensor, share: float | None = None) -> Tensor:
        """Each value is off by up to this share, by default what its dtype's arithmetic loses."""
        share = share or max(2 * torch.finfo(x.dtype).eps, _ACCUMULATION)
        return torch.empty_like(x).copy_(x * (1 + share * self._uniform(x)))

    def in_eight_bits(self, x: Tensor) -> Tensor:
        """Each row as dynamic quantization leaves it, for a model that does not quantize itself."""
        span = x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)
        # A few more or fewer steps, so that each run rounds in a way of its own.
        step = (span / (255 + 5 * self._uniform(span))).clamp(min=1e-30)
        return ((x / step).round() * step).to(x.dtype)
