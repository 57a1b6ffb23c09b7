"""What a file that was lowered with `caller_cache` says about its state."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from unclone.backends import pte
from unclone.fx_passes.core.errors import UncloneError

# Of the constant methods. A saved cache has its own.
FORMAT_VERSION = 1
FORMAT_METHOD, ID_METHOD, LAYOUT_METHOD = "get_cache_format", "get_cache_id", "get_cache_layout"
ROLES_METHOD, DATA_METHOD = "get_cache_roles", "get_cache_needs_data"
# A tensor's role, unless it is a rolling cache: that has the row of its table of positions.
PLAIN, BOOKKEEPING = -1, -2
# How a module says that a buffer holds nothing of the text, and stays right if that is cut short.
BOOKKEEPING_SUFFIX = "unclone_bookkeeping"


def inputs_method(method: str) -> str:
    return f"get_cache_inputs_{method}"


class CachePart(NamedTuple):
    """One tensor. A page of 0 tokens means that it does not grow with the text."""

    nbytes: int
    page_tokens: int
    page_bytes: int
    role: int
    tensor: pte.Tensor
    methods: frozenset[str]

    @property
    def is_paged(self) -> bool:
        return bool(self.page_tokens) or self.role >= 0

    def used_by(self, tokens: int) -> int:
        if not self.page_tokens:
            return self.nbytes
        return min(math.ceil(tokens / self.page_tokens) * self.page_bytes, self.nbytes)


@dataclass(frozen=True)
class CacheLayout:
    file_id: int
    # Stands for the weights in the `.ptd` file, and is 0 without one.
    data_id: int
    parts: list[CachePart]
    # For each method, the parts that it takes after its other inputs.
    inputs: dict[str, list[int]]


def read_layout(
    methods: Mapping[str, pte.Method], ask: Callable[[str], Any], data_path: str | None = None
) -> CacheLayout | None:
    """`ask` calls a constant method. None for a file that keeps its own state."""
    if LAYOUT_METHOD not in methods:
        return None
    if (version := ask(FORMAT_METHOD)) != FORMAT_VERSION:
        raise UncloneError(f"The file's cache has format {version}. Update unclone to run it.")
    takers = [name for name in methods if inputs_method(name) in methods]
    inputs = {name: ask(inputs_method(name)).tolist() for name in takers}
    tensors = {
        row: methods[name].tensor(index)
        for name, taken in inputs.items()
        for row, index in zip(taken, methods[name].inputs[-len(taken) :], strict=True)
    }
    rows = ask(LAYOUT_METHOD).tolist()
    roles = ask(ROLES_METHOD).tolist() if ROLES_METHOD in methods else [PLAIN] * len(rows)
    parts = []
    for row, (nbytes, page_tokens, page_bytes) in enumerate(rows):
        users = frozenset(name for name, taken in inputs.items() if row in taken)
        parts.append(CachePart(nbytes, page_tokens, page_bytes, roles[row], tensors[row], users))
    return CacheLayout(ask(ID_METHOD), _data_id(data_path) if data_path else 0, parts, inputs)


def _data_id(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return 1 << 32 | checksum
