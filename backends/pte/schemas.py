"""Reads a whole flatbuffer into dicts and lists, by one of ExecuTorch's `.fbs` schemas.

ExecuTorch's `flatc` parses the schema, and describes it in a flatbuffer. The numbers here are those
of the fields and types in that description, as FlatBuffers' `reflection.fbs` declares them.
`flatc --json` would take a process for each buffer, round its floats, and trust a damaged one.
"""

from __future__ import annotations

import importlib.resources
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from unclone.backends.pte.flatbuffer import Table

# `struct`'s code for each scalar type. The first is the tag that says which member a union holds.
_SCALARS = dict(enumerate("B?bBhHiIqQfd", start=1))
_STRING, _TABLE, _UNION = 13, 15, 16


class _SchemaField(NamedTuple):
    number: int
    name: str
    kind: int
    item_kind: int  # of a vector
    declared: int  # which of the schema's tables or enums its type is, or else -1


class FbsSchema:
    def __init__(self, path: str) -> None:
        """`path` is relative to the `executorch` package."""
        described = Table(memoryview(_described_by_flatc(path)), 0)
        self._tables = list(map(_fields, described.tables(0)))
        self._root = _fields(described.table(4))
        # For each value, its name and, in a union, its table.
        self._enums = [
            {one.scalar(1, "q"): (one.string(0), _declared(one.table(3))) for one in enum.tables(1)}
            for enum in described.tables(1)
        ]

    def read(self, root: Table) -> dict[str, Any]:
        """An enum is given by name. So is the member that a union `x` holds, in `x_type`."""
        return self._read(root, self._root)

    def _read(self, table: Table, fields: list[_SchemaField]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for number, name, kind, item_kind, declared in fields:
            if kind in _SCALARS:
                value = table.scalar(number, _SCALARS[kind])
                found[name] = value if declared < 0 else self._enums[declared][value][0]
            elif kind == _UNION:
                if not (tag := table.scalar(number - 1, "B")):
                    raise KeyError(name)
                _, member = self._enums[declared][tag]
                found[name] = self._read(table.table(number), self._tables[member])
            elif not table.has(number):
                continue
            elif kind == _STRING:
                found[name] = table.string(number)
            elif kind == _TABLE:
                found[name] = self._read(table.table(number), self._tables[declared])
            elif item_kind == _TABLE:
                inner = self._tables[declared]
                found[name] = [self._read(item, inner) for item in table.tables(number)]
            else:
                found[name] = list(table.scalars(number, _SCALARS[item_kind]))
        return found


def _described_by_flatc(path: str) -> bytes:
    # As files, since importing ExecuTorch's own serializers imports torch.
    package = importlib.resources.files("executorch")
    flatc, schema = str(package / "data/bin/flatc"), str(package / path)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call(
            [flatc, "--binary", "--schema", "--no-warnings", "-o", folder, schema]
        )
        return Path(folder, Path(path).name).with_suffix(".bfbs").read_bytes()


def _fields(table: Table) -> list[_SchemaField]:
    fields = []
    for field in table.tables(1):
        type_ = field.table(1)
        kinds = type_.scalar(0, "b"), type_.scalar(1, "b")
        fields.append(_SchemaField(field.scalar(2, "H"), field.string(0), *kinds, _declared(type_)))
    return sorted(fields)


def _declared(type_: Table) -> int:
    return int(type_.scalar(2, "i")) if type_.has(2) else -1
