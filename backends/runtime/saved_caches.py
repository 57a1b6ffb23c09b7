"""Writes and reads the file of a saved cache. docs/guides/caches.md has its formats."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from unclone.backends.runtime.cache_layout import CacheLayout
from unclone.fx_passes.core.errors import UncloneError

FORMAT_VERSION = 2
_MARK, _NUMBER = b"unclone\0", struct.Struct("<q")
_NO_COUNT = -1


def write(path: Path, layout: CacheLayout, tokens: int | None, kept: Iterable[np.ndarray]) -> None:
    count = _NO_COUNT if tokens is None else tokens
    header = _MARK, *map(_NUMBER.pack, (FORMAT_VERSION, layout.file_id, count, layout.data_id))
    parts = (piece for data in kept for piece in (_NUMBER.pack(data.size), data.data))
    checksum = 0
    with _replacing(path) as file:
        for piece in itertools.chain(header, parts):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_NUMBER.pack(checksum))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that only its owner can read. It takes the place of `path` once it is on disk."""
    # Through a link, so that the old conversation does not stay behind it.
    path = Path(os.path.realpath(path))
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if path.exists():
                old = path.stat()
                # The rights of one group must not pass to another.
                hidden = stat.S_IRWXG * (old.st_gid != os.fstat(descriptor).st_gid)
                os.chmod(partial, old.st_mode & 0o777 & ~hidden)
            os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: Path, layout: CacheLayout, memory: Sequence[np.ndarray]) -> int | None:
    """Fill `memory`, which starts as zeros, and return the number of tokens."""
    damaged = UncloneError(f"The saved cache {path} is cut short or damaged.")
    checksum = zlib.crc32(_MARK)

    def fill(data: Any) -> Any:
        nonlocal checksum
        if file.readinto(data) != len(data):
            raise damaged
        checksum = zlib.crc32(data, checksum)
        return data

    def number() -> int:
        return int(_NUMBER.unpack(fill(bytearray(_NUMBER.size)))[0])

    with path.open("rb") as file:
        if not (mark := file.read(len(_MARK))) or not _MARK.startswith(mark):
            raise UncloneError(f"{path} is not a saved cache.")
        version = number()
        if version not in (1, FORMAT_VERSION):
            raise UncloneError(f"{path} has cache format {version}. Update unclone to read it.")
        if number() != layout.file_id:
            raise UncloneError(f"The saved cache {path} belongs to another .pte file.")
        tokens = number()
        if version == 1 and not 0 <= tokens <= _most_tokens(layout, default=tokens):
            raise damaged
        if version > 1 and number() != layout.data_id:
            raise UncloneError(f"The saved cache {path} belongs to the weights of another .ptd.")
        for part, data in zip(layout.parts, memory, strict=True):
            size = part.used_by(tokens) if version == 1 else number()
            if not 0 <= size <= part.nbytes:
                raise damaged
            fill(data[:size])
        if file.read(_NUMBER.size + 1) != (b"" if version == 1 else _NUMBER.pack(checksum)):
            raise damaged
    return None if tokens == _NO_COUNT else tokens


def _most_tokens(layout: CacheLayout, default: int) -> int:
    growing = (part for part in layout.parts if part.page_tokens)
    return max((p.nbytes // p.page_bytes * p.page_tokens for p in growing), default=default)
