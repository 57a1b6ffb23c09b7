"""What a method takes and returns, with the values that the file fixes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from unclone.backends.pte.reader import Method, Program, Tensor, ValueList, refusing_damage

_MOST_SHOWN = 16


@dataclass(frozen=True)
class Port:
    # Such as "float32[1,3]", "int" or "list".
    type: str
    # The sizes are upper bounds.
    dynamic: bool = False
    channels_last: bool = False
    # The caller provides its memory.
    unplanned: bool = False
    # The value of a constant result, unless that is a large tensor.
    value: Any = None


@dataclass(frozen=True)
class Interface:
    inputs: list[Port]
    outputs: list[Port]


@refusing_damage("the program")
def signature_of(program: Program, method: Method) -> Interface:
    is_constant = not method.instructions and not method.inputs
    return Interface(
        [_port(program, method, index, False) for index in method.inputs],
        [_port(program, method, index, is_constant) for index in method.outputs],
    )


def _port(program: Program, method: Method, index: int, is_constant: bool) -> Port:
    value = method.values[index]
    if isinstance(value, ValueList):
        items = [_port(program, method, item, is_constant).value for item in value.items]
        return Port("list", value=items if is_constant else None)
    if not isinstance(value, Tensor):
        name = "list" if isinstance(value, tuple) else type(value).__name__
        return Port(name, value=value if is_constant else None)
    return Port(
        f"{value.dtype}[{','.join(map(str, value.shape))}]",
        value.dynamic,
        list(value.dim_order) != sorted(value.dim_order),
        value.mem_id is None and not value.has_data,
        _elements(program, value) if is_constant else None,
    )


def _elements(program: Program, tensor: Tensor) -> Any:
    count = tensor.nbytes // tensor.itemsize
    is_plain = tensor.dtype in np.sctypeDict and "complex" not in tensor.dtype
    if not tensor.data_index or not is_plain or count > _MOST_SHOWN:
        return None
    flat = np.frombuffer(program.constants[tensor.data_index], tensor.dtype, count)
    lying = flat.reshape([tensor.shape[dim] for dim in tensor.dim_order])
    return lying.transpose(np.argsort(tensor.dim_order).astype(int)).tolist()
