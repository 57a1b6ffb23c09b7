"""What makes up a .pte's size, and which of its stored tensors are equal."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unclone.backends.pte.reader import Program, Tensor, read_program, refusing_damage

_SMALLEST_DUPLICATE = 256
REST = "instructions, tensor descriptions and padding"


@dataclass(frozen=True)
class StoredBytes:
    part: str
    name: str
    bytes: int
    # An earlier entry with the same bytes, by its name.
    duplicate_of: str | None = None


@dataclass(frozen=True)
class Contents:
    # Bytes by part. They add up to the file's size.
    parts: dict[str, int]
    # Largest first.
    stored: list[StoredBytes]


def contents_of(buffer: bytes) -> Contents:
    parts: dict[str, int] = defaultdict(int)
    stored, seen = [], set()
    names: dict[bytes, str] = {}
    with refusing_damage("the program"):
        pieces = list(_pieces(read_program(buffer)))
    for part, name, data in pieces:
        # Methods share what the file stores, and a tied weight has two names for one range.
        if not data or (place := np.frombuffer(data, np.uint8).ctypes.data) in seen:
            continue
        seen.add(place)
        first = names.setdefault(hashlib.sha256(data).digest(), name)
        is_duplicate = first is not name and len(data) >= _SMALLEST_DUPLICATE
        stored.append(StoredBytes(part, name, len(data), first if is_duplicate else None))
        parts[part] += len(data)
    parts[REST] = len(buffer) - sum(parts.values())
    return Contents(dict(parts), sorted(stored, key=lambda entry: -entry.bytes))


def _pieces(program: Program) -> Iterator[tuple[str, str, memoryview]]:
    """The part, name and bytes of everything that the file stores."""
    for method in program.methods.values():
        for index, value in enumerate(method.values):
            if not isinstance(value, Tensor) or not value.data_index or value.external:
                continue
            name = value.name or f"{value.dtype}{list(value.shape)}, value {index} of {method.name}"
            if value.mem_id is None:
                part, stored = "constants of portable kernels", program.constants
            else:
                part, stored = "first values of state", program.first_values
            yield part, name, stored[value.data_index][: value.nbytes]
    for key, data in program.delegate_weights.items():
        yield "weights of delegates", f"delegate weight {key[:12]}", data
    for method in program.methods.values():
        for number, one in enumerate(method.delegates):
            yield "graphs of delegates", f"{one.backend} {number} of {method.name}", one.blob
