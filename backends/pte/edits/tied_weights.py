"""Stores once a weight that both a delegate and a portable kernel read, such as a tied embedding.

The runtime loads a delegate's weight from whatever range of the file its segment names. So that
range is laid on the program's own constant, and the second copy is cut out.
"""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict

from unclone.backends.pte.flatbuffer import Table

# Fields of the program, of a segment, and of the extended header.
_SEGMENTS, _CONSTANTS, _NAMED_DATA = 4, 5, 7
_OFFSET, _SIZE = 0, 1
_HEADER_LENGTH, _SEGMENT_BASE, _SEGMENT_BYTES = 12, 24, 32
SMALLEST = 4096
_SAMPLE, _CHUNK = 256, 1 << 20


def store_once(buffer: bytes) -> tuple[bytes, list[int]]:
    """The file without such copies, and the size of each."""
    data = memoryview(buffer)
    root = Table(data, 0)
    if data[8:12] != b"eh00" or not root.has(_CONSTANTS):
        return buffer, []
    (base,) = struct.unpack_from("<Q", data, _SEGMENT_BASE)
    segments = root.tables(_SEGMENTS)
    starts = [segment.scalar(_OFFSET, "Q") for segment in segments]
    twins = _twins(root, segments, starts, data[base:])
    if not twins:
        return buffer, []
    # Each segment takes its padding along, so those that move up stay aligned.
    head, pieces, end = bytearray(data[:base]), [], 0
    for index, (start, stop) in enumerate(itertools.pairwise([*starts, len(data) - base])):
        if (offset := twins.get(index, end)) != start:
            struct.pack_into("<Q", head, segments[index].place_of(_OFFSET), offset)
        if index not in twins:
            pieces.append(data[base + start : base + stop])
            end += stop - start
    if struct.unpack_from("<I", data, _HEADER_LENGTH)[0] >= _SEGMENT_BYTES:
        struct.pack_into("<Q", head, _SEGMENT_BYTES, end)
    return b"".join([head, *pieces]), [segments[index].scalar(_SIZE, "Q") for index in twins]


def _twins(
    root: Table, segments: list[Table], starts: list[int], data: memoryview
) -> dict[int, int]:
    """For each delegate weight's segment that repeats a constant, where that constant is."""
    constants = root.table(_CONSTANTS)
    # Nothing may move in front of the constants.
    if constants.scalar(0, "I") or starts[:1] != [0] or starts != sorted(starts):
        return {}
    stored = data[: segments[0].scalar(_SIZE, "Q")]
    by_beginning: dict[bytes, list[int]] = defaultdict(list)
    for offset in constants.scalars(1, "Q"):
        by_beginning[bytes(stored[offset : offset + _SAMPLE])].append(offset)
    twins = {}
    for index in {entry.scalar(1, "I") for entry in root.tables(_NAMED_DATA)}:
        weight = data[starts[index] : starts[index] + segments[index].scalar(_SIZE, "Q")]
        if len(weight) < SMALLEST:
            continue
        for offset in by_beginning[bytes(weight[:_SAMPLE])]:
            if _are_equal(weight, stored[offset : offset + len(weight)]):
                twins[index] = offset
    return twins


def _are_equal(one: memoryview, other: memoryview) -> bool:
    # Views compare element by element, and whole copies would cost their size in memory.
    chunks = (slice(start, start + _CHUNK) for start in range(0, len(one), _CHUNK))
    return len(one) == len(other) and all(bytes(one[c]) == bytes(other[c]) for c in chunks)
