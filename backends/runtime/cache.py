"""The state of a file that was lowered with `caller_cache`: one conversation's memory."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import struct
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unclone.backends import pte
from unclone.fx_passes.core.errors import UncloneError

# Of the constant methods and of a saved cache alike.
FORMAT_VERSION = 1
FORMAT_METHOD, ID_METHOD, LAYOUT_METHOD = "get_cache_format", "get_cache_id", "get_cache_layout"

# A saved cache starts with its mark, the format's version, the file's id and the number of tokens.
_MARK, _HEADER = b"unclone\0", struct.Struct("<8sqqq")
# Each tensor starts on a multiple of this, and XNNPACK may read a little past its end.
_ALIGNMENT = 64


def inputs_method(method: str) -> str:
    return f"get_cache_inputs_{method}"


class CachePart(NamedTuple):
    """One tensor. A page of 0 tokens means that all of it is always in use."""

    nbytes: int
    page_tokens: int
    page_bytes: int

    def used_by(self, tokens: int) -> int:
        if not self.page_tokens:
            return self.nbytes
        return math.ceil(tokens / self.page_tokens) * self.page_bytes


@dataclass(frozen=True)
class CacheLayout:
    file_id: int
    parts: list[CachePart]
    # For each method, the parts that it takes after its other inputs.
    inputs: dict[str, list[int]]

    @property
    def most_tokens(self) -> float:
        growing = (part for part in self.parts if part.page_tokens)
        return max((p.nbytes // p.page_bytes * p.page_tokens for p in growing), default=math.inf)


def read_layout(methods: Collection[str], ask: Callable[[str], Any]) -> CacheLayout | None:
    """`ask` calls a constant method. None for a file that keeps its own state."""
    if LAYOUT_METHOD not in methods:
        return None
    if (version := ask(FORMAT_METHOD)) != FORMAT_VERSION:
        raise UncloneError(f"The file's cache has format {version}. Update unclone to run it.")
    takers = [name for name in methods if inputs_method(name) in methods]
    return CacheLayout(
        ask(ID_METHOD),
        [CachePart(*row) for row in ask(LAYOUT_METHOD).tolist()],
        {name: ask(inputs_method(name)).tolist() for name in takers},
    )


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
        if layout.file_id != self._layout.file_id:
            raise UncloneError("This cache belongs to another file. Get one from `new_cache`.")
        if method.name not in self._tensors:
            parts = layout.inputs[method.name]
            wanted = map(method.tensor, method.inputs[-len(parts) :])
            self._tensors[method.name] = list(map(_typed, (self._bytes[p] for p in parts), wanted))
        return self._tensors[method.name]

    def _used(self, tokens: int) -> list[Any]:
        pairs = zip(self._bytes, self._layout.parts, strict=True)
        return [data[: part.used_by(tokens)].numpy() for data, part in pairs]

    def save(self, path: str | os.PathLike[str], tokens: int) -> None:
        """Write what the first `tokens` tokens need. A failure leaves `path` as it was."""
        if not isinstance(tokens, int) or not 0 <= tokens <= self._layout.most_tokens:
            raise UncloneError(f"Cannot save {tokens!r} tokens of {self._layout.most_tokens}.")
        header = _HEADER.pack(_MARK, FORMAT_VERSION, self._layout.file_id, tokens)
        try:
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
                with (partial := Path(folder, "cache")).open("wb") as file:
                    file.writelines([header, *self._used(tokens)])
                partial.replace(path)
        except OSError as error:
            raise UncloneError(f"Cannot write {path}: {error.strerror}.") from error

    def _read(self, path: str | os.PathLike[str]) -> int:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if not header or not _MARK.startswith(header[: len(_MARK)]):
                raise UncloneError(f"{path} is not a saved cache.")
            damaged = UncloneError(f"The saved cache {path} is cut short or damaged.")
            if len(header) < _HEADER.size:
                raise damaged
            _, version, file_id, tokens = _HEADER.unpack(header)
            if version != FORMAT_VERSION:
                raise UncloneError(f"{path} has cache format {version}. Update unclone to read it.")
            if file_id != self._layout.file_id:
                raise UncloneError(f"The saved cache {path} belongs to another .pte file.")
            if not 0 <= tokens <= self._layout.most_tokens:
                raise damaged
            if any(file.readinto(data) != data.size for data in self._used(tokens)) or file.read(1):
                raise damaged
        return int(tokens)

    @classmethod
    def load(cls, layout: CacheLayout, path: str | os.PathLike[str]) -> tuple[Cache, int]:
        cache = cls(layout)
        try:
            return cache, cache._read(path)
        except OSError as error:
            raise UncloneError(f"Cannot read {path}: {error.strerror}.") from error


def _typed(data: Tensor, wanted: pte.Tensor) -> Tensor:
    order = list(wanted.dim_order)
    stored = data.view(getattr(torch, wanted.dtype)).view([wanted.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])
