"""Read a flatbuffer in place, with `struct`.

ExecuTorch's generated classes are several times slower, and importing them imports torch.
"""

from __future__ import annotations

import struct
from typing import Any


class Table:
    """One flatbuffer table. Fields are numbered from 0, and a union takes two numbers."""

    __slots__ = ("data", "position", "slots")

    def __init__(self, data: memoryview, pointer: int) -> None:
        self.data = data
        self.position = pointer + struct.unpack_from("<I", data, pointer)[0]
        vtable = self.position - struct.unpack_from("<i", data, self.position)[0]
        if vtable < 0:
            raise IndexError(vtable)
        count = struct.unpack_from("<H", data, vtable)[0] // 2 - 2
        self.slots = struct.unpack_from(f"<{count}H", data, vtable + 4)

    def place_of(self, field: int) -> int:
        offset = self.slots[field] if field < len(self.slots) else 0
        return offset and self.position + offset

    def _extent(self, field: int) -> tuple[int, int]:
        pointer = self.place_of(field)
        if not pointer:
            return 0, 0
        start = pointer + struct.unpack_from("<I", self.data, pointer)[0]
        return start + 4, struct.unpack_from("<I", self.data, start)[0]

    def place_of_items(self, field: int) -> int:
        return self._extent(field)[0]

    def has(self, field: int) -> bool:
        return bool(self.place_of(field))

    def scalar(self, field: int, code: str) -> Any:
        position = self.place_of(field)
        return struct.unpack_from("<" + code, self.data, position)[0] if position else 0

    def table(self, field: int) -> Table:
        if not (pointer := self.place_of(field)):
            raise IndexError(field)
        return Table(self.data, pointer)

    def scalars(self, field: int, code: str) -> tuple[Any, ...]:
        start, count = self._extent(field)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def tables(self, field: int) -> list[Table]:
        start, count = self._extent(field)
        return [Table(self.data, start + 4 * i) for i in range(count)]

    def blob(self, field: int) -> memoryview:
        return cut(self.data, *self._extent(field))

    def string(self, field: int) -> str:
        return str(self.blob(field), "utf-8")


def cut(data: memoryview, start: int, size: int) -> memoryview:
    if size and start + size > len(data):
        raise IndexError(start + size)
    return data[start : start + size]
