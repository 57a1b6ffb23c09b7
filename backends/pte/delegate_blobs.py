"""What the blob of a delegate in a finished .pte says."""

from __future__ import annotations

import functools
import struct
from collections.abc import Container
from typing import Any

from unclone.backends.pte.flatbuffer import Table, cut
from unclone.backends.pte.reader import Instruction, InvalidProgram, Method, Tensor, refusing_damage
from unclone.backends.pte.schemas import FbsSchema


@functools.cache
def _xnnpack_schema() -> FbsSchema:
    return FbsSchema("backends/xnnpack/serialization/schema.fbs")


def _xnnpack_root(data: memoryview) -> Table:
    if data[4:8] == b"XH00":
        data = cut(data, *struct.unpack_from("<II", data, 10))
    if data[4:7] != b"XN0":
        raise InvalidProgram("not an XNNPACK delegate")
    return Table(data, 0)


@refusing_damage("an XNNPACK delegate")
def xnnpack_graph(blob: bytes | memoryview) -> dict[str, Any]:
    """The graph in an XNNPACK delegate's blob, in the form that `flatc --json` gives it."""
    return _xnnpack_schema().read(_xnnpack_root(memoryview(blob)))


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
