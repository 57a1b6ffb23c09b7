"""The parts of transformers' VITS that branch on the length of the text, or on its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Original = Callable[..., Any]


# The original pads its embeddings with zeros to one for each distance that the text has. These
# three keep to the window, beyond which all terms are zero.


def relative_embeddings(_: Original, attention: Any, embeddings: Tensor, length: int) -> Tensor:
    return embeddings


def by_key(_: Original, attention: Any, x: Tensor) -> Tensor:
    """From [heads, queries, distances] to [heads, queries, keys]."""
    heads, length, distances = x.shape
    tokens = torch.arange(length)
    places = (tokens - tokens[:, None] + attention.window_size + 1).clamp(0, distances + 1)
    return torch.constant_pad_nd(x, [1, 1]).gather(2, places.expand(heads, -1, -1))


def by_distance(_: Original, attention: Any, x: Tensor) -> Tensor:
    """From [heads, queries, keys] to [heads, queries, distances]."""
    window = attention.window_size
    places = torch.arange(x.shape[1])[:, None] + torch.arange(2 * window + 1)
    return torch.constant_pad_nd(x, [window, window]).gather(2, places.expand(x.shape[0], -1, -1))


def spline(
    original: Original,
    inputs: Tensor,
    widths: Tensor,
    heights: Tensor,
    derivatives: Tensor,
    reverse: bool = False,
    tail_bound: float = 5.0,
    min_bin_width: float = 1e-3,
    min_bin_height: float = 1e-3,
    min_derivative: float = 1e-3,
) -> tuple[Tensor, Tensor]:
    """The original picks the values within the bound. Here all take part, and the others as 0."""
    is_inside = inputs.abs() <= tail_bound
    at_the_ends = math.log(math.expm1(1 - min_derivative))
    results, log_slopes = original.__globals__["_rational_quadratic_spline"](
        inputs.where(is_inside, 0),
        widths,
        heights,
        torch.constant_pad_nd(derivatives, [1, 1], at_the_ends),
        reverse,
        tail_bound,
        min_bin_width,
        min_bin_height,
        min_derivative,
    )
    return results.where(is_inside, inputs), log_slopes.where(is_inside, 0)
