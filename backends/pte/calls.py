"""Splits each instruction's flat list of arguments into inputs and results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from unclone.backends.pte.delegate_blobs import count_delegate_inputs
from unclone.backends.pte.reader import Instruction, Method, ValueList

POINT_AT = "executorch_prim::et_view.default"
STACK_INTO = "executorch_prim::et_copy_index.tensor"


@dataclass(frozen=True, slots=True)
class Decoded:
    """One instruction. `inputs` and `results` index the method's values."""

    position: int
    instruction: Instruction
    op: str
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    in_place: bool = False  # the result is its first input
    repoints: int | None = None  # a value that afterwards stands for its first input's memory


def decode(method: Method, delegate_inputs: Mapping[int, int] | None = None) -> list[Decoded]:
    """`delegate_inputs` says, for the delegates of which it is known, how many inputs each has."""
    seen = set(method.inputs)
    calls = []
    for position, instruction in enumerate(method.instructions):
        op, args = instruction.op, instruction.args
        if instruction.kind == "delegate":
            count = (delegate_inputs or {}).get(instruction.target)
            if count is None:
                count = count_delegate_inputs(method, instruction, seen)
            call = Decoded(position, instruction, op, args[:count], args[count:])
        elif instruction.kind == "move" or op == POINT_AT:
            call = Decoded(position, instruction, op, args[:1], (), repoints=args[-1])
        elif instruction.kind != "kernel":
            call = Decoded(position, instruction, op, args, ())
        elif op == STACK_INTO:
            call = Decoded(position, instruction, op, args, args[:1], in_place=True)
        else:
            call = _decode_kernel(method, position, instruction)
        seen.update(args, call.results)
        calls.append(call)
    return calls


def _decode_kernel(method: Method, position: int, instruction: Instruction) -> Decoded:
    op, args, last = instruction.op, instruction.args[:-1], instruction.args[-1]
    returned = method.values[last]
    results = returned.items if isinstance(returned, ValueList) else (last,)
    if method.tensors_in(last):
        if args and op.partition(".")[0].endswith("_"):
            return Decoded(position, instruction, op, args, args[:1], True, last)
        # An out variant returns its out arguments, which are tensors or one list of them.
        if args[-len(results) :] == results:
            args = args[: -len(results)]
        elif args and isinstance(returned, ValueList) and method.values[args[-1]] == returned:
            args = args[:-1]
    return Decoded(position, instruction, op, args, results)


def overwrites_unread(call: Decoded) -> bool:
    """Whether an in-place call takes nothing from what its target held."""
    return call.op in ("aten::copy_", STACK_INTO)


def tensors_read(method: Method, call: Decoded) -> list[int]:
    given = call.inputs[overwrites_unread(call) :]
    return [tensor for index in given for tensor in method.tensors_in(index)]


def tensors_written(method: Method, call: Decoded) -> list[int]:
    return [tensor for index in call.results if index >= 0 for tensor in method.tensors_in(index)]
