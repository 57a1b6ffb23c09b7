"""Window functions. Those of a fixed length are then folded into constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor


def _window(shape: Callable[[Tensor], Tensor], length: int, periodic: bool, dtype: Any) -> Tensor:
    """`shape` takes places from 0 to 1. A window of one sample is 1, as the middle of each is."""
    places, last = torch.arange(length, dtype=torch.float64), torch.full((), length - 1)
    values = shape(places / (last + periodic)).masked_fill(last == 0, 1)
    return values.to(dtype or torch.get_default_dtype())


def _waves(places: Tensor, count: int) -> Tensor:
    return (places * (2 * math.pi * count)).cos()


def hamming(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **more: Any
) -> Tensor:
    return _window(lambda at: alpha - beta * _waves(at, 1), length, periodic, more.get("dtype"))


def blackman(length: int, periodic: bool = True, *, dtype: Any = None, **_: Any) -> Tensor:
    def shape(places: Tensor) -> Tensor:
        return 0.42 - 0.5 * _waves(places, 1) + 0.08 * _waves(places, 2)

    return _window(shape, length, periodic, dtype)


def bartlett(length: int, periodic: bool = True, *, dtype: Any = None, **_: Any) -> Tensor:
    return _window(lambda places: 1 - (2 * places - 1).abs(), length, periodic, dtype)


def kaiser(
    length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None, **_: Any
) -> Tensor:
    """The runtime has no Bessel function, so the length must be fixed."""
    if not isinstance(length, int):
        return NotImplemented
    values = numpy.kaiser(length + (periodic and length > 1), beta)[:length]
    return torch.from_numpy(values).to(dtype or torch.get_default_dtype())
