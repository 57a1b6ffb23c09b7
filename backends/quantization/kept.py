"""Keeps costly results in the user's cache folder, so that a later run need not compute them.

An entry's name is a hash of all that its value depends on, this package's own source included.
So nothing is ever stale, and an entry whose checksum is wrong counts as missing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import torch

from unclone.fx_passes.core import versions
from unclone.fx_passes.core.errors import KeptResultsWarning, UncloneError
from unclone.fx_passes.core.values import digest, is_plain

T = TypeVar("T")

FOLDER, GIGABYTES = "UNCLONE_CACHE_DIR", "UNCLONE_CACHE_GB"
_DEFAULT_GIGABYTES = "10"
_PLAIN = (str, bytes, int, float, type(None))
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Only these are ever deleted, since the folder may be one that the user keeps other files in.
_OURS = re.compile(r"[0-9a-f]{64}\.unclone(\.\w+)?")


def fingerprint(described: Any) -> str:
    """Of tensors and plain values, in any nesting."""
    return hashlib.sha256(repr(_spelled_out(described)).encode()).hexdigest()


def _spelled_out(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _spelled_out(one) for key, one in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_spelled_out, value))
    if is_plain(value) and value.layout == torch.strided and not value.is_conj():
        return ("tensor", digest(value))
    # What another object holds is unknown, so it never counts as the same again.
    return value if isinstance(value, _PLAIN) else secrets.token_hex()


@functools.cache
def _own_source() -> str:
    package = Path(__file__).parents[2]
    folders = [package / name for name in ("fx_passes", "backends", "scripts")]
    return fingerprint([file.read_bytes() for one in folders for file in sorted(one.rglob("*.py"))])


class KeptResults:
    """Values are tensors, numbers and text, in lists, tuples and dicts."""

    def __init__(self) -> None:
        given = os.environ.get(GIGABYTES) or _DEFAULT_GIGABYTES
        if not re.fullmatch(r"\d+(\.\d+)?", given):
            raise UncloneError(f"{GIGABYTES} is {given!r}. Give a number, or 0 to keep nothing.")
        self._limit = int(float(given) * 1e9)
        self._folder = Path(os.environ.get(FOLDER) or platformdirs.user_cache_dir("unclone"))
        # The sizes of the entries, from the one that was used longest ago. Read at the first write.
        self._sizes: dict[Path, int] | None = None

    @property
    def is_on(self) -> bool:
        return self._limit > 0

    def get_or_make(self, key: Callable[[], Any], make: Callable[[], T]) -> T:
        """`key` gives all that the value depends on. It is not called if nothing is kept."""
        entry = self.entry(key)
        if (value := self.get(entry)) is None:
            self.put(entry, value := make())
        return value

    def entry(self, key: Callable[[], Any]) -> Path | None:
        if not self.is_on:
            return None
        # Another processor or number of threads sums in another order.
        machine = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        libraries = list(map(versions.installed, ("torch", "numpy")))
        name = fingerprint([_own_source(), libraries, machine, key()])
        return self._folder / f"{name}.unclone"

    def get(self, entry: Path | None) -> Any:
        if entry is None:
            return None
        try:
            with entry.open("rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(entry, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(entry)
        return torch.load(io.BytesIO(data), weights_only=True)

    def put(self, entry: Path | None, value: Any) -> None:
        if entry is None or not self.is_on:
            return
        torch.save(value, saved := io.BytesIO())
        data = saved.getbuffer()
        try:
            if self._make_room(entry, _CHECKSUM_BYTES + len(data)):
                self._write(entry, data)
        except OSError as error:
            self._limit = 0
            message = (
                f"Cannot keep results in {self._folder}: {error.strerror}. The next run will "
                f"compute them again. Set {FOLDER} to another folder, or {GIGABYTES} to 0."
            )
            warnings.warn(message, KeptResultsWarning, stacklevel=2)

    def _make_room(self, entry: Path, size: int) -> bool:
        if size > self._limit:
            return False
        if self._sizes is None:
            # The weights may be private.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = {}
            for path in self._folder.iterdir():
                # Another run may have just deleted it.
                with contextlib.suppress(FileNotFoundError):
                    if _OURS.fullmatch(path.name):
                        found[path] = path.stat()
            by_age = sorted(found, key=lambda path: found[path].st_mtime_ns)
            self._sizes = {path: found[path].st_size for path in by_age}
        self._sizes.pop(entry, None)
        while sum(self._sizes.values()) + size > self._limit:
            del self._sizes[oldest := next(iter(self._sizes))]
            oldest.unlink(missing_ok=True)
        self._sizes[entry] = size
        return True

    def _write(self, entry: Path, data: memoryview) -> None:
        descriptor, staged = tempfile.mkstemp(prefix=f"{entry.name}.", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(entry, data), data])
            os.replace(staged, entry)
        finally:
            Path(staged).unlink(missing_ok=True)


def _checksum(entry: Path, data: bytes | memoryview) -> bytes:
    """It covers the name too, so that no entry can stand for another."""
    hashed = hashlib.sha256(entry.name.encode())
    hashed.update(data)
    return hashed.digest()
