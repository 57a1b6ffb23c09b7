"""What the runtime takes from its method allocator to load a method, beside the arenas.

The sizes are a 64-bit target's, loading without a temporary allocator as `Module` does. No other
set-up needs more. A delegate's own memory and the allocator's overhead are not counted.
"""

from __future__ import annotations

from collections.abc import Iterable

from unclone.backends.pte.reader import Instruction, Method, Tensor, Value, ValueList

POINTER = 8
VALUE = 16
# Its kernel, and the span of its arguments.
INSTRUCTION = 3 * POINTER
_TENSOR_META = 3 * POINTER
_TENSOR_IMPL = 64
_BOXED_LIST = 3 * POINTER


def _aligned(size: int) -> int:
    return -(-size // POINTER) * POINTER


def tensor_bytes(rank: int, dynamic: bool = False) -> int:
    """Bytes for one tensor. Its strides are allocated, and if dynamic its sizes and dim order."""
    copied = _aligned(4 * rank) + _aligned(rank) if dynamic else 0
    return VALUE + _TENSOR_IMPL + _aligned(4 * rank) + copied


def list_bytes(length: int) -> int:
    """Bytes for a list of integers or tensors. Its items are values, and are counted apart."""
    return VALUE + _BOXED_LIST + 2 * POINTER * length


def _value_bytes(value: Value) -> int:
    if isinstance(value, Tensor):
        return tensor_bytes(len(value.shape), value.dynamic)
    if isinstance(value, ValueList):
        return list_bytes(len(value.items))
    return VALUE + 2 * POINTER * isinstance(value, (str, tuple))


def kernel_call_bytes(arguments: int, ranks: Iterable[int]) -> int:
    """Bytes for one kernel call, with the description of its arguments that the runtime keeps."""
    return INSTRUCTION + (POINTER + _TENSOR_META) * arguments + _aligned(sum(ranks))


def _instruction_bytes(instruction: Instruction, method: Method) -> int:
    if instruction.kind != "kernel":
        return INSTRUCTION + POINTER * len(instruction.args) * (instruction.kind == "delegate")
    given = [method.values[index] for index in instruction.args]
    return kernel_call_bytes(len(given), (len(v.shape) for v in given if isinstance(v, Tensor)))


def method_memory(method: Method) -> int:
    calls = (_instruction_bytes(instruction, method) for instruction in method.instructions)
    return sum(map(_value_bytes, method.values)) + sum(calls)
