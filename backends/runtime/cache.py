"""The state of a file that was lowered with `caller_cache`: one conversation's memory."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unclone.backends import pte
from unclone.backends.runtime import saved_caches
from unclone.backends.runtime.cache_cuts import CacheCut
from unclone.backends.runtime.cache_layout import CacheLayout
from unclone.fx_passes.core.errors import UncloneError

# Each tensor starts on a multiple of this, and XNNPACK may read a little past its end.
_ALIGNMENT = 64


class Cache:
    """One conversation's state. Get it from `Runner.new_cache` or `Runner.load_cache`.

    It takes memory only as far as it is filled.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        spans = [math.ceil(part.nbytes / _ALIGNMENT + 1) * _ALIGNMENT for part in layout.parts]
        memory = mmap.mmap(-1, sum(spans), access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            # A huge page would make 2 MB of each tensor resident at its first token.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_NOHUGEPAGE)
        pieces = torch.frombuffer(memory, dtype=torch.uint8).split(spans)
        self._bytes = [one[: part.nbytes] for one, part in zip(pieces, layout.parts, strict=True)]
        self._tensors: dict[str, list[Tensor]] = {}

    def tensors(self, layout: CacheLayout, method: pte.Method) -> list[Tensor]:
        """What `method` takes behind its other inputs."""
        if (layout.file_id, layout.data_id) != (self._layout.file_id, self._layout.data_id):
            raise UncloneError("This cache belongs to another file. Get one from `new_cache`.")
        if method.name not in self._tensors:
            parts = layout.inputs[method.name]
            wanted = map(method.tensor, method.inputs[-len(parts) :])
            self._tensors[method.name] = list(map(_typed, (self._bytes[p] for p in parts), wanted))
        return self._tensors[method.name]

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [data.numpy() for data in self._bytes]

    def save(self, path: str | os.PathLike[str], tokens: int | None = None) -> None:
        """Write the first `tokens` tokens and nothing of later ones, or else all that it holds.

        A count to which the state cannot go back is refused. A failure leaves `path` as it was.
        """
        if tokens is not None and (type(tokens) is not int or tokens < 0):
            raise UncloneError(f"Cannot save {tokens!r} tokens. Give a whole number of 0 or more.")
        cut = CacheCut(self._layout.parts, self._arrays, tokens)
        try:
            saved_caches.write(Path(path), self._layout, tokens, cut.kept())
        except OSError as error:
            raise UncloneError(f"Cannot write {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, layout: CacheLayout, path: str | os.PathLike[str]) -> tuple[Cache, int | None]:
        cache = cls(layout)
        try:
            return cache, saved_caches.read(Path(path), layout, cache._arrays)
        except OSError as error:
            raise UncloneError(f"Cannot read {path}: {error.strerror}.") from error


def _typed(data: Tensor, wanted: pte.Tensor) -> Tensor:
    order = list(wanted.dim_order)
    stored = data.view(getattr(torch, wanted.dtype)).view([wanted.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])
