"""An operator that stands for attention over the filled part of a cache, until planning.

ExecuTorch traces a program some twenty times on its way there, and loops and run-time sizes are
slow and brittle to trace. So they are written out last, and no `.pte` holds this operator.

    query   [tokens, heads, group, width], float32 and already scaled
    keys    [heads, slots, width], or in pages as [pages, heads, page, width]; so are the values
    last    [tokens], the last slot that a token sees, and `first` the first
    window  the most slots that a token sees, or 0 if that is not known
    bias    [tokens, heads or 1, group or 1, slots]. If given, it closes all slots after `last`.
    key_scales, value_scales    for pages in int8, a factor for each row: [pages, heads, 1, page]
    slots   how many the model has. If the pages have fewer, slot `s` lies at `s` modulo that.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

KIND = "unclone::attend"
_ARGUMENTS = (
    "Tensor query, Tensor keys, Tensor values, Tensor last, Tensor? first, int window, "
    "Tensor? bias, Tensor? key_scales, Tensor? value_scales, int slots"
)


def by_heads(cache: Tensor) -> Tensor:
    """Keys or values as [heads, slots, width]."""
    if cache.dim() == 3:
        return cache
    return cache.transpose(0, 1).reshape(cache.shape[1], -1, cache.shape[3])


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    last: Tensor,
    first: Tensor | None,
    window: int,
    bias: Tensor | None,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    slots: int,
) -> Tensor:
    numbers = torch.arange(slots)
    keys, values = (
        by_heads(cache.float() * (1 if scales is None else scales.mT))
        for cache, scales in ((keys, key_scales), (values, value_scales))
    )
    keys, values = keys[:, numbers % keys.shape[1]], values[:, numbers % values.shape[1]]
    closed = (numbers > last[:, None]) | (numbers < (0 if first is None else first[:, None]))
    scores = torch.einsum("thgw,hsw->thgs", query, keys) + (0 if bias is None else bias)
    weights = scores.masked_fill(closed[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("thgs,hsw->thgw", weights, values).contiguous()


def _fake(query: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return query.new_empty([*query.shape[:-1], values.shape[-1]])


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("unclone", "FRAGMENT")
    library.define(f"attend({_ARGUMENTS}) -> Tensor")
    library.define(f"attend.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)")
    library.impl("attend", _attend, "CPU")
    torch.library.register_fake(KIND, _fake, lib=library)
    return library


def operator() -> Any:
    """Registered on first use, so that importing the package changes nothing in torch."""
    _library()
    return torch.ops.unclone.attend.default
