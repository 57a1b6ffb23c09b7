"""Sorting, and what follows from it. The runtime's one kernel for order is `topk`."""

from __future__ import annotations

import torch
from torch import Tensor

from unclone.fx_passes.core import shapes

# From this length on, finding the ties costs less than sorting everything again.
_LONG_ROW = 2048


def _along_rows(x: Tensor, dim: int) -> Tensor:
    return x.reshape(1) if not x.dim() else x.movedim(dim, -1).contiguous()


def _as_given(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    return rows.reshape(()) if not x.dim() else rows.movedim(-1, dim).contiguous()


def _one_earlier(rows: Tensor) -> Tensor:
    """With a zero in front. Tracing can follow this even where the rows may be empty."""
    return torch.constant_pad_nd(rows, [1, 0]).narrow(-1, 0, rows.shape[-1])


def _starts_of_runs(rows: Tensor) -> Tensor:
    """Where a value differs from the one before it. NaNs count as equal."""
    before = _one_earlier(rows)
    differs = rows != before
    return differs & ~(rows.isnan() & before.isnan()) if rows.is_floating_point() else differs


def sort(
    x: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = None,
    may_select: bool = False,
) -> tuple[Tensor, Tensor]:
    """Always stable, as PyTorch's is on a processor.

    `topk` leaves equal values in any order, so a second one puts those right. `may_select` lets it
    take just the ties, whose number depends on data. ExecuTorch's own pipeline fails on that.
    """
    rows = _along_rows(x.to(torch.uint8) if x.dtype == torch.bool else x, dim)
    count = rows.shape[-1]
    values, positions = rows.topk(count, largest=descending)
    if may_select and x.is_floating_point() and shapes.upper_bound(count) >= _LONG_ROW:
        positions = _with_few_ties_in_order(values, positions, descending)
    else:
        positions = _in_order_within(_starts_of_runs(values), positions, count)
    return _as_given(values.to(x.dtype), x, dim), _as_given(positions, x, dim)


def _in_order_within(starts: Tensor, positions: Tensor, limit: int) -> Tensor:
    """Sorts each run of positions, all of which are less than `limit`."""
    firsts = starts.cumsum(-1) * limit
    return (firsts + positions).topk(positions.shape[-1], largest=False)[0] - firsts


def _with_few_ties_in_order(values: Tensor, positions: Tensor, descending: bool) -> Tensor:
    """Sorts again only what may be equal to a neighbour, or lies beside a NaN."""
    count, flat, places = values.shape[-1], values.flatten(), positions.flatten()
    before, after = (torch.constant_pad_nd(flat, pad) for pad in ([1, 0], [0, 1]))
    is_clear = (before - after if descending else after - before) > 0
    both = (is_clear.narrow(0, start, flat.shape[0]) for start in (0, 1))
    tied = (~torch.logical_and(*both)).nonzero().squeeze(1)
    rows = tied // torch.sym_max(count, 1)  # type: ignore[operator]
    starts = _starts_of_runs(flat[tied]) | _starts_of_runs(rows)
    in_order = _in_order_within(starts, places[tied], count)
    return places.index_put((tied,), in_order).view(positions.shape)


def _picked(
    ordered: tuple[Tensor, Tensor], place: Tensor, x: Tensor, dim: int, keepdim: bool
) -> tuple[Tensor, Tensor]:
    values, positions = (_as_given(one.gather(-1, place), x, dim) for one in ordered)
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    ordered = sort(_along_rows(x, dim))
    return _picked(ordered, torch.full_like(ordered[1][..., :1], k - 1), x, dim, keepdim)


def _median(x: Tensor, dim: int, keepdim: bool, skips_nans: bool) -> tuple[Tensor, Tensor]:
    ordered = sort(rows := _along_rows(x, dim))
    # NaNs sort last, so the first of them lies behind all numbers.
    numbers = (rows == rows).sum(-1, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    place = middle if skips_nans else middle.where(numbers == rows.shape[-1], numbers)
    return _picked(ordered, place, x, dim, keepdim)


def median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(x, dim, keepdim, skips_nans=False)


def nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(x, dim, keepdim, skips_nans=True)


def median(x: Tensor) -> Tensor:
    return (
        nanmedian(x).masked_fill(x.isnan().any(), torch.nan)
        if x.is_floating_point()
        else nanmedian(x)
    )


def nanmedian(x: Tensor) -> Tensor:
    """With one more NaN, which is the result if there is no number."""
    flat = (
        torch.constant_pad_nd(x.flatten(), [0, 1], torch.nan)
        if x.is_floating_point()
        else x.flatten()
    )
    return nanmedian_along(flat, 0)[0]


def searchsorted(
    ordered: Tensor,
    wanted: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for all values at once."""
    dtype = torch.result_type(ordered, wanted)
    given = wanted if isinstance(wanted, Tensor) else torch.full((), wanted, dtype=dtype)
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    ordered, count = ordered.to(dtype), ordered.shape[-1]
    values = (given.flatten() if ordered.dim() == 1 else given).to(dtype)
    low = torch.zeros_like(values, dtype=torch.int64)
    high = low + count
    # One element more, for the searches that have ended behind the last.
    ordered = torch.cat([ordered, ordered.new_zeros(*ordered.shape[:-1], 1)], -1)
    for _ in range(shapes.upper_bound(count).bit_length()):
        middle = (low + high) // 2
        found = ordered.gather(-1, middle)
        is_behind = found > values if right or side == "right" else found >= values
        goes_up = ~is_behind & (low < high)
        low, high = (middle + 1).where(goes_up, low), high.where(goes_up, middle)
    return low.reshape(given.shape).to(torch.int32 if out_int32 else torch.int64)


def places_of(flags: Tensor) -> Tensor:
    """Where a vector is true.

    Torch bounds that count only for three flags or more. A bound of 2 would also fix it, since
    torchvision's operators declare theirs to be at least that.
    """
    if shapes.upper_bound(flags.shape[0]) < 3:
        flags = torch.constant_pad_nd(flags, [0, 3])
    return flags.nonzero().squeeze(1)


def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None and x.dim() > 1:
        return NotImplemented
    flat = x.flatten()
    is_first = torch.arange(flat.shape[0]) == 0
    starts = is_first | (flat != _one_earlier(flat))
    firsts, runs = places_of(starts), starts.cumsum(0) - 1
    counts = torch.zeros_like(runs).scatter_add(0, runs, torch.ones_like(runs))
    nothing = runs.new_zeros(0)
    return (
        flat[firsts],
        runs.reshape(x.shape) if return_inverse else nothing,
        counts[torch.arange(firsts.shape[0])] if return_counts else nothing,
    )


def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered, positions = sort(x.flatten())
    values, runs, counts = unique_consecutive(ordered, return_inverse, return_counts)
    if return_inverse:
        runs = torch.zeros_like(runs).scatter(0, positions, runs).reshape(x.shape)
    return values, runs, counts
