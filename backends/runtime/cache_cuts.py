"""Cuts a conversation's state at a token, so that what is saved holds nothing of later ones.

State starts at zero, so a cache's last slot that is not zero says how far the text has come.
`docs/cpp/cache.h` does the same in C++.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from unclone.backends.runtime.cache_layout import PLAIN, CachePart
from unclone.fx_passes.core.errors import UncloneError

_WHOLE = "Leave `tokens` out to save all of it."


class CacheCut:
    """`memory` has the bytes of each part. Without `tokens`, nothing is left out."""

    def __init__(
        self, parts: Sequence[CachePart], memory: Sequence[np.ndarray], tokens: int | None
    ) -> None:
        self._parts, self._memory = parts, memory
        self._tables = {part.role for part in parts if part.role >= 0}
        # Clearing an int8 cache zeroes only its scales, so those say what it holds.
        self._ends = {
            row: self._end(row)
            for row, part in enumerate(parts)
            if part.is_paged and part.tensor.dtype != "int8"
        }
        self._limit = max(self._ends.values(), default=0) if tokens is None else tokens
        if tokens is not None and (obstacle := self._why_not(tokens)):
            raise UncloneError(f"Cannot save {tokens} tokens: {obstacle}")

    def kept(self) -> Iterator[np.ndarray]:
        """The first bytes of each part. The others are zeros."""
        for row, (part, data) in enumerate(zip(self._parts, self._memory, strict=True)):
            if part.is_paged:
                pages = self._slots(row)
                if part.page_tokens:
                    pages = pages[: part.used_by(self._limit) // part.page_bytes]
                is_kept = self._positions(row)[: len(pages)] < self._limit
                yield (pages * is_kept[:, None, :, None]).reshape(-1)
            elif row in self._tables:
                entries = data.view(np.int64)
                # An entry of 0 would say that the slot still has the first position that it had.
                is_gone = (entries > 0) & (entries + np.arange(entries.size) >= self._limit)
                yield np.where(is_gone, -entries.size, entries).view(np.uint8)
            else:
                yield data

    def _why_not(self, tokens: int) -> str | None:
        parts = self._parts
        if not self._ends:
            return f"no cache of keys and values says how many this state has seen. {_WHOLE}"
        growing = {row: end for row, end in self._ends.items() if parts[row].page_tokens}
        have_same_methods = len({parts[row].methods for row in self._ends}) == 1
        # A rolling cache may still hold the end of an earlier, longer text.
        reached = max((growing if growing and have_same_methods else self._ends).values())
        if tokens >= reached:
            return f"the cache holds only {reached}." if tokens > reached else None
        others = (p for row, p in enumerate(parts) if not p.is_paged and row not in self._tables)
        if any(part.role == PLAIN for part in others):
            return f"the state has seen {reached}, and not all of it can go back. Save {reached}."
        lengths = {(end, self._positions(row).size) for row, end in growing.items()}
        if len(lengths) > 1 or not have_same_methods:
            return f"the caches have different lengths, so one count cannot cut them. {_WHOLE}"
        return None

    def _positions(self, row: int) -> np.ndarray:
        """The position in each slot, by page."""
        part = self._parts[row]
        pages = part.tensor.shape[0]
        if part.page_tokens:
            return np.arange(pages * part.page_tokens).reshape(pages, -1)
        entries = self._memory[part.role].view(np.int64)
        return (entries + np.arange(entries.size)).reshape(pages, -1)

    def _slots(self, row: int) -> np.ndarray:
        """The bytes by page, head and slot."""
        (pages, page), heads = self._positions(row).shape, self._parts[row].tensor.shape[1]
        return self._memory[row].reshape(pages, heads, page, -1)

    def _end(self, row: int) -> int:
        slots, positions = self._slots(row), self._positions(row)
        pages = np.flatnonzero(slots.reshape(len(slots), -1).max(axis=1))
        if self._parts[row].page_tokens:
            pages = pages[-1:]
        return int(positions[pages][slots[pages].any(axis=(1, 3))].max(initial=-1)) + 1
