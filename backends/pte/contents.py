"""What makes up a .pte's size, and which of its stored tensors are equal."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from unclone.backends.pte.flatbuffer import Table
from unclone.backends.pte.reader import Tensor, read_program, refusing_damage, segments_of

# Fields of the program.
_CONSTANTS, _FIRST_VALUES, _NAMED_DATA = 5, 6, 7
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
        pieces = list(_pieces(buffer))
    for part, name, place, data in pieces:
        # A tied weight has two names for one range.
        if place in seen:
            continue
        seen.add(place)
        first = names.setdefault(hashlib.sha256(data).digest(), name)
        is_duplicate = first is not name and len(data) >= _SMALLEST_DUPLICATE
        stored.append(StoredBytes(part, name, len(data), first if is_duplicate else None))
        parts[part] += len(data)
    parts[REST] = len(buffer) - sum(parts.values())
    return Contents(dict(parts), sorted(stored, key=lambda entry: -entry.bytes))


def _pieces(buffer: bytes) -> Iterator[tuple[str, str, object, memoryview]]:
    """The part, name, place and bytes of everything that the file stores."""
    program, root = read_program(buffer), Table(memoryview(buffer), 0)
    segments = segments_of(memoryview(buffer))
    holders = {
        False: [root.table(_CONSTANTS)] if root.has(_CONSTANTS) else [],
        True: root.tables(_FIRST_VALUES),
    }
    offsets = {
        is_state: held[0].scalars(1, "Q") if held else () for is_state, held in holders.items()
    }
    for method in program.methods.values():
        for index, value in enumerate(method.values):
            if not isinstance(value, Tensor) or not value.data_index or value.external:
                continue
            name = value.name or f"{value.dtype}{list(value.shape)}, value {index} of {method.name}"
            is_state = value.mem_id is not None
            part = "first values of state" if is_state else "constants of portable kernels"
            if len(offsets[is_state]) > 1:
                start, segment = segments[holders[is_state][0].scalar(0, "I")]
                offset = offsets[is_state][value.data_index]
                yield part, name, start + offset, segment[offset : offset + value.nbytes]
            else:
                data = program.constants[value.data_index][: value.nbytes]
                yield part, name, (part, value.data_index), data
    for entry in root.tables(_NAMED_DATA):
        start, data = segments[entry.scalar(1, "I")]
        yield "weights of delegates", f"delegate weight {entry.string(0)[:12]}", start, data
    for method, plan in zip(program.methods.values(), root.tables(1), strict=False):
        for number, entry in enumerate(plan.tables(7)):
            place = entry.table(1).scalar(0, "b"), entry.table(1).scalar(1, "I")
            name = f"{method.delegates[number].backend} {number} of {method.name}"
            yield "graphs of delegates", name, place, method.delegates[number].blob
