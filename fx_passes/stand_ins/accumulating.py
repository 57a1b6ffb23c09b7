"""Running products and maxima, and scatters that combine what meets in one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.core import compat, shapes
from unclone.fx_passes.stand_ins import ordering


def _shifted(x: Tensor, dim: int, steps: int, fill: float) -> Tensor:
    padding = [0, 0] * (x.dim() - 1 - dim % x.dim()) + [steps, 0]
    return torch.constant_pad_nd(x, padding, fill).narrow(dim, 0, x.shape[dim])


def _doublings(count: shapes.Size) -> list[int]:
    return [1 << power for power in range((shapes.upper_bound(count) - 1).bit_length())]


def _by_doubling(x: Tensor, dim: int, combine: Callable[..., Tensor], neutral: float) -> Tensor:
    """A running result in log2(n) passes, each of which reaches twice as far back."""
    for steps in _doublings(x.shape[dim]):
        x = combine(_shifted(x, dim, steps, neutral), x)
    return x


def _product_by(add_up: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """As a sum of logarithms, in float64. That is one pass, and right for 0 and infinity too.

    Its last few bits are wrong, so it is exact only once it is rounded to a narrower dtype.
    """
    sizes = add_up(x.double().abs().log()).exp()
    return (sizes * (1 - 2 * (add_up((x < 0).long()) & 1))).to(x.dtype)


def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if not x.dim():
        return x.clone()
    if not x.is_floating_point():
        return _by_doubling(x, dim, torch.mul, 1).clone()
    rough = _product_by(lambda terms: terms.cumsum(dim), x)
    if x.dtype != torch.float64:
        return rough
    # Doubling multiplies in another order, so it may overflow where PyTorch does not.
    exact = _by_doubling(x, dim, torch.mul, 1)
    return exact.where((exact - rough).abs() < rough.abs() * 1e-9, rough)


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    if not x.dim():
        return x.clone()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = _by_doubling(wide, dim, torch.logaddexp, -torch.inf).to(x.dtype)
    # XNNPACK's maximum would drop a NaN.
    return sums.masked_fill(x.isnan().cumsum(dim) > 0, torch.nan)


def _reversed_order(x: Tensor) -> Tensor:
    """Its own inverse. Unlike a minus, `~` overflows for no integer."""
    return -x if x.is_floating_point() else ~x


def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values, positions = _reversed_order(x).cummin(dim)
    return _reversed_order(values), positions


def _scatter_largest(base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The kernel writes in order, so of sorted values the largest stays."""
    ordered, positions = source.topk(source.shape[dim], dim, largest=False)
    return base.scatter(dim, index.gather(dim, positions), ordered)


def _scatter_product(ones: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Sorted by place, the running product of each run ends in the whole, which is written last."""
    places, order = ordering.sort(index, dim)
    factors = source.gather(dim, order)
    for steps in _doublings(index.shape[dim]):
        is_same_run = _shifted(places, dim, steps, -1) == places
        factors = factors * _shifted(factors, dim, steps, 1).where(is_same_run, 1)
    return ones.scatter(dim, places, factors)


def scatter_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce == "prod" and base.dtype == torch.bool:
        return NotImplemented
    if not base.dim():
        index, source = index.reshape(-1), source.reshape(-1)
        return scatter_reduce(base[None], 0, index, source, reduce, include_self=include_self)[0]
    if not index.dim():
        index, source = index[None], source.reshape(-1)
    index, source = index.long(), source[tuple(map(slice, index.shape))]
    if reduce == "amin":
        flipped = _reversed_order(base), dim, index, _reversed_order(source)
        return _reversed_order(scatter_reduce(*flipped, "amax", include_self=include_self))
    if reduce == "amax":
        wide = torch.uint8 if base.dtype == torch.bool else base.dtype
        largest = _scatter_largest(base.to(wide), dim, index, source.to(wide))
        if include_self:
            # Not `maximum`, which may drop a NaN on XNNPACK.
            largest = largest.where((largest >= base) | (largest != largest), base)
        return largest.to(base.dtype)

    def add_up(terms: Tensor) -> Tensor:
        return torch.zeros_like(base, dtype=terms.dtype).scatter_add(dim, index, terms)

    start = base if include_self else base.scatter(dim, index, int(reduce == "prod"))
    if reduce == "prod" and (base.dtype == torch.float64 or not base.is_floating_point()):
        return start * _scatter_product(torch.ones_like(base), dim, index, source)
    if reduce == "prod":
        return start * _product_by(add_up, source)
    total = start.scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    counts = (add_up(torch.ones_like(index)) + int(include_self)).clamp(min=1)
    rounding = None if base.is_floating_point() else "floor"
    return total.div(counts, rounding_mode=rounding).to(base.dtype)


def scatter_combining(
    base: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str
) -> Tensor:
    source = source if isinstance(source, Tensor) else base.new_full(index.shape, source)
    return scatter_reduce(base, dim, index, source, "sum" if reduce == "add" else "prod")


def index_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if at == dim % source.dim() else 1 for at in range(source.dim())]
    spread = index.reshape(shape).expand(source.shape)
    return scatter_reduce(base, dim, spread, source, reduce, include_self=include_self)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """`mode` is 0 for sums, 1 for means and 2 for maxima. The other results are for gradients."""
    indices, offsets = indices.long(), offsets.long()
    count = offsets.shape[0] - include_last_offset
    starts = torch.zeros(indices.shape[0] + 1, dtype=torch.int64)
    bags = starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
    rows = torch.embedding(weight, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    if include_last_offset:
        # What lies behind the last offset still belongs to the last bag.
        is_behind = bags == count
        bags = (bags - is_behind.long()).clamp(min=0)
        if mode != 2 and padding_idx < 0 and _has_fast_sums(weight, per_sample_weights):
            rows = rows.masked_fill(is_behind[:, None], 0)
    # One more bag takes the padding.
    bags = bags.masked_fill(indices == padding_idx, count) if padding_idx >= 0 else bags
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    empty, spread = wide.new_zeros(count + 1, wide.shape[1]), bags[:, None].expand(rows.shape)
    reduce = ("sum", "mean", "amax")[mode]
    result = scatter_reduce(empty, 0, spread, wide, reduce, include_self=not mode)[:count]
    return result.to(weight.dtype), *(indices.new_zeros(0) for _ in range(3))


def _has_fast_sums(weight: Tensor, factors: Tensor | None) -> bool:
    """PyTorch's fast kernel stops adding at the last offset, and its others go on to the end."""
    are_dense = weight.stride(1) == 1 and (factors is None or factors.stride(0) == 1)
    return are_dense and weight.dtype != torch.float64


def put(base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = base.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return flat.reshape(base.shape)


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if shapes.equal(x.numel(), 0):
        return x.new_zeros(bins)
    low, high = (x.min(), x.max()) if min == max else (x.new_full((), end) for end in (min, max))
    is_flat = (low == high).to(x.dtype)
    low, high, flat = low - is_flat, high + is_flat, x.flatten()
    is_inside = (flat >= low) & (flat <= high)
    scaled = (flat - low) * bins
    # Where that overflows, as it may in float16, PyTorch counts the value in the first bin.
    places = scaled.where(is_inside & scaled.isfinite(), 0) / (high - low)
    places = places.long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, places, is_inside.long()).to(x.dtype)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The result keeps the bound that `data_sizes.py` has found for it."""
    x = x.long()
    compat.assert_tensor((x >= 0).all(), "no value that is counted is negative")
    length: Any = (torch.constant_pad_nd(x, [0, 1], -1).max() + 1).clamp(min=minlength).item()
    compat.assume(length >= minlength)
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    terms = torch.ones_like(x) if weights is None else weights
    return terms.new_zeros(length).index_put((x,), terms, accumulate=True)


def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if shapes.equal(x.numel(), 0):
        return torch.full((size, x.dim()), fill_value)
    flags = x.flatten() != 0
    # What is zero, or finds no room, goes to one more place.
    places = (flags.cumsum(0) - 1).where(flags, size).clamp(max=size)
    numbers = torch.full((size + 1,), -1).scatter(0, places, torch.arange(flags.shape[0]))[:size]
    numbers = numbers[:, None]
    columns = [numbers // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.dim())]
    return torch.cat(columns or [numbers.new_zeros(size, 0)], 1).masked_fill(
        numbers < 0, fill_value
    )


def multinomial(shares: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    """An index whose share is 0 is never drawn."""
    are_valid = ((shares >= 0) & (shares < torch.inf)).all() & (shares > 0).any(-1).all()
    compat.assert_tensor(are_valid, "each row of shares is finite, not negative and not all zero")
    if replacement or count == 1:
        # A sum of doubles could overflow.
        shares = shares / shares.amax(-1, True) if shares.dtype == torch.float64 else shares
        totals = shares.double().cumsum(-1)
        drawn = torch.rand(*shares.shape[:-1], count, dtype=torch.float64) * totals[..., -1:]
        return ordering.searchsorted(totals, drawn, right=True)
    # A race in which each index arrives after an exponential time, at the rate of its share.
    times = -(1 - torch.rand(shares.shape, dtype=torch.float64)).log()
    return (shares / times.clamp(min=1e-300)).topk(count)[1]
