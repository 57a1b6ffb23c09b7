"""How a cache of keys or values is to be stored, and how it then is."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# Large pages make a call read more unfilled slots, and small pages cost more operators.
BEST_PAGE = 64


@dataclass(frozen=True)
class CacheOptions:
    """The arguments of `lower` that concern caches."""

    dtype: torch.dtype | None = None
    rolls: bool = False
    is_callers: bool = False


@dataclass(frozen=True)
class Layout:
    """A cache as the model has it, and the number of slots in each of its pages."""

    heads: int
    slots: int
    width: int
    slots_first: bool
    page: int = BEST_PAGE

    def paged(self, slots: int) -> list[int]:
        return [slots // self.page, self.heads, self.page, self.width]

    def in_pages(self, tensor: Tensor) -> Tensor:
        pages, heads, page, width = self.paged(self.slots)
        if self.slots_first:
            return tensor.reshape(pages, page, heads, width).transpose(1, 2).contiguous()
        return tensor.reshape(heads, pages, page, width).transpose(0, 1).contiguous()

    def from_pages(self, tensor: Tensor) -> Tensor:
        pages = tensor.reshape(self.paged(self.slots))
        return pages.transpose(*(1, 2) if self.slots_first else (0, 1)).reshape(tensor.shape)


@dataclass(frozen=True)
class PagedCache:
    # Of the buffer, or of the input.
    name: str
    is_input: bool
    layout: Layout
    dtype: torch.dtype
    # Fewer than the layout's, if the cache rolls.
    kept_slots: int
    # The buffers that hold its pages: its rows, and in int8 their scales.
    parts: tuple[str, ...]
    # If it rolls, the buffer that says which positions it holds.
    table: str | None
    # The attentions that see its values rounded: method, node of the exported program, argument.
    rounded_for: tuple[tuple[str, str, int], ...]

    @property
    def rolls(self) -> bool:
        return self.kept_slots < self.layout.slots
