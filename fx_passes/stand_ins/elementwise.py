"""Small operators for which PyTorch has no decomposition that the runtime could run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.core import compat


def _floats(*operands: Any) -> list[Tensor]:
    dtype = torch.result_type(operands[0], operands[-1])
    dtype = dtype if dtype.is_floating_point else torch.float32
    return [x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in operands]


def signbit(x: Tensor) -> Tensor:
    """The sign of a NaN cannot be read, and counts as clear."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def copysign(x: Tensor, other: Tensor | float) -> Tensor:
    x, sign = _floats(x, other)
    size = (x * -1).where(signbit(x), x)
    return (size * -1).where(signbit(sign), size)


def fmax(x: Tensor, other: Tensor) -> Tensor:
    return x.where((x >= other) | (other != other), other)


def fmin(x: Tensor, other: Tensor) -> Tensor:
    return x.where((x <= other) | (other != other), other)


def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    wide, factor = x.to(torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    rounded = (wide / factor).round() * factor if decimals < 0 else (wide * factor).round() / factor
    return rounded.to(x.dtype)


def exp2(x: Tensor) -> Tensor:
    return torch.pow(2, *_floats(x))


def erfc(x: Tensor) -> Tensor:
    """Far out, `1 - erf` would be only rounding. There, a continued fraction converges quickly."""
    (x,) = _floats(x)
    wide = x.double()
    fraction = far = wide.clamp(min=4)
    for depth in range(12, 0, -1):
        fraction = far + depth / 2 / fraction
    tail = (-far * far).exp() / (fraction * math.sqrt(math.pi))
    return tail.where(wide > 4, 1 - wide.erf()).to(x.dtype)


def hypot(x: Tensor, other: Tensor) -> Tensor:
    """Scaled by the larger side, so that no square overflows."""
    one, two = (side.abs() for side in _floats(x, other))
    large = one.maximum(two)
    ratio = (one.minimum(two) / large).where(large != 0, 0)
    # XNNPACK's maximum may drop a NaN, which the products with 0 bring back.
    size = large * (1 + ratio * ratio).sqrt() + (one * 0 + two * 0)
    return size.masked_fill(one.isinf() | two.isinf(), torch.inf)


def angle(x: Tensor) -> Tensor:
    (x,) = _floats(x)
    return ((x < 0) * math.pi).to(x.dtype).where(x == x, x)


def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(
        x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha
    )


def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.nn.functional.linear(right, weight.flatten(0, 1)).unflatten(
        -1, weight.shape[:2]
    )
    result = (halfway * left.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Tensor:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


def rand_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.rand(x.shape, dtype=dtype or x.dtype)


def randn_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randn(x.shape, dtype=dtype or x.dtype)


def randint(low: int, high: int, size: Sequence[int], *, dtype: Any = None, **_: Any) -> Tensor:
    def below(count: int) -> Tensor:
        return (torch.rand(size, dtype=torch.float64) * count).long()

    # A double has too few bits for a wide range, so the low ones get a draw of their own.
    count = high - low
    low_bits = max(count.bit_length() - 32, 0) if isinstance(count, int) else 0
    steps = below(count >> low_bits if low_bits else count)
    steps = steps * (1 << low_bits) + below(1 << low_bits) if low_bits else steps
    return (steps + low).to(dtype or torch.int64)


def exponential(x: Tensor, lambd: float = 1, **_: Any) -> Tensor:
    times = -(1 - torch.rand(x.shape, dtype=torch.float64)).log() / lambd
    return times.clamp(min=torch.finfo(x.dtype).tiny).to(x.dtype)


def bernoulli(x: Tensor, p: float | None = None, **_: Any) -> Tensor:
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


def normal(
    mean: Tensor | float, std: Tensor | float = 1.0, size: Any = None, **more: Any
) -> Tensor:
    tensors = [one for one in (mean, std) if isinstance(one, Tensor)]
    if isinstance(std, Tensor):
        compat.assert_tensor((std >= 0).all(), "no standard deviation is negative")
    shape = torch.broadcast_shapes(*(one.shape for one in tensors)) if tensors else size
    return torch.randn(shape, dtype=tensors[0].dtype if tensors else more.get("dtype")) * std + mean


def normal_like(x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return normal(mean, std, x.shape, dtype=x.dtype)


def uniform(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    """As in PyTorch, a number that rounds up to `high` becomes `low`."""
    drawn = (torch.rand(x.shape, dtype=torch.float64) * (high - low) + low).to(x.dtype)
    return drawn.masked_fill(drawn == x.new_full((), high), low)


def shift(kernel: Callable[..., Tensor], x: Tensor | int, bits: Tensor | int) -> Tensor:
    """`<<` and `>>`. Unlike PyTorch, the kernels do not say what a shift by too many bits gives."""
    dtype = torch.result_type(x, bits)
    x, bits = (one if isinstance(one, Tensor) else torch.full((), one) for one in (x, bits))
    x, bits, width = x.to(dtype), bits.to(dtype), torch.iinfo(dtype).bits
    fits = (bits >= 0) & (bits < width)
    shifted = kernel(x, bits.where(fits, width - 1))
    keeps_the_sign = kernel is torch.bitwise_right_shift and dtype.is_signed
    return shifted if keeps_the_sign else shifted * fits
