"""What the blob of a delegate in a finished .pte says."""

from __future__ import annotations

import functools
import importlib.resources
import re
import struct
from collections.abc import Container
from typing import Any

from unclone.backends.pte.flatbuffer import Table, cut
from unclone.backends.pte.reader import Instruction, InvalidProgram, Method, Tensor, refusing_damage

_SCALAR_CODES = {"short": "h", "ushort": "H", "int": "i", "uint": "I", "uint64": "Q", "float": "f"}


@functools.cache
def _xnnpack_schema() -> dict[str, tuple[str, list[list[str]]]]:
    """The installed schema's declarations: name -> (keyword, members split into words)."""
    # Not through the XNNPACK package itself, whose import takes seconds.
    path = importlib.resources.files("executorch") / "backends/xnnpack/serialization/schema.fbs"
    text = re.sub(r"//.*", "", path.read_text())
    return {
        name: (keyword, [re.findall(r"[\w\[]+", m) for m in re.split("[,;]", body) if m.strip()])
        for keyword, name, body in re.findall(
            r"(table|union|enum)\s+(\w+)[^{]*\{(.*?)\}", re.sub(r"\(\w+,.*?\)", "", text), re.S
        )
    }


def _decode(table: Table, type_name: str) -> dict[str, Any]:
    schema, field = _xnnpack_schema(), 0
    result: dict[str, Any] = {}
    for name, kind, *_ in schema[type_name][1]:
        keyword, members = schema.get(kind, ("", []))
        if keyword == "union":
            member = members[table.scalar(field, "B") - 1]
            field += 1
            result[f"{name}_type"] = member[0]
            result[name] = _decode(table.table(field), member[-1])
        elif keyword == "enum":
            result[name] = members[table.scalar(field, "h")][0]
        elif kind in _SCALAR_CODES:
            result[name] = table.scalar(field, _SCALAR_CODES[kind])
        elif table.has(field):
            if kind == "string":
                result[name] = table.string(field)
            elif keyword == "table":
                result[name] = _decode(table.table(field), kind)
            elif kind[1:] in schema:
                result[name] = [_decode(item, kind[1:]) for item in table.tables(field)]
            else:
                result[name] = list(table.scalars(field, _SCALAR_CODES.get(kind[1:], "B")))
        field += 1
    return result


def _xnnpack_root(data: memoryview) -> Table:
    if data[4:8] == b"XH00":
        data = cut(data, *struct.unpack_from("<II", data, 10))
    if data[4:7] != b"XN0":
        raise InvalidProgram("not an XNNPACK delegate")
    return Table(data, 0)


@refusing_damage("an XNNPACK delegate")
def xnnpack_graph(blob: bytes | memoryview) -> dict[str, Any]:
    """The graph in an XNNPACK delegate's blob, in the form that `flatc --json` gives it."""
    return _decode(_xnnpack_root(memoryview(blob)), "XNNGraph")


def count_delegate_inputs(method: Method, call: Instruction, seen: Container[int]) -> int:
    """Where a delegate's outputs start among its arguments, which the instruction does not say.

    XNNPACK's graph tells. For other backends, the outputs are taken to be the last arguments that
    are neither constants nor in `seen`, the inputs and the arguments of earlier instructions.
    """
    if call.op == "XnnpackBackend":
        with refusing_damage("an XNNPACK delegate"):
            outputs = _xnnpack_root(method.delegates[call.target].blob).scalars(5, "I")
        return max(0, len(call.args) - len(set(outputs)))
    count = len(call.args) - 1
    while count > 1 and call.args[count - 1] not in seen:
        value = method.values[call.args[count - 1]]
        if not isinstance(value, Tensor) or value.has_data or value.name:
            break
        count -= 1
    return max(0, count)
