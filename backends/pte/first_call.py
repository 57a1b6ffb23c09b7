"""Finds the instructions at a method's start that clear its state, at the first call only."""

from __future__ import annotations

from typing import NamedTuple

from unclone.backends.pte.reader import Instruction, Method

_FILL = "aten::full.out"


class ClearingJump(NamedTuple):
    """`if flags: fills`. It is no `cond` of the model's, whose branches would have results."""

    position: int
    flags: int
    fills: tuple[Instruction, ...]
    # The position after it.
    end: int
    # The last fill resets a flag. Among several flags, it follows the branch.
    is_reset_always: bool


def clearings(method: Method) -> list[ClearingJump]:
    listed, found, position = method.instructions, [], 0
    while position < len(listed) and listed[position].kind == "jump":
        end = listed[position].target
        if end < position + 3 or not method.tensors_in(listed[position].args[0]):
            break
        *fills, skip = listed[position + 1 : end]
        if (skip.kind, skip.target) != ("jump", end) or any(one.op != _FILL for one in fills):
            break
        (flags,) = listed[position].args
        if method.tensor(flags).nbytes > 1 and end < len(listed) and listed[end].op == _FILL:
            fills, end = [*fills, listed[end]], end + 1
        found.append(
            ClearingJump(position, flags, tuple(fills), end, is_reset_always=skip.target < end)
        )
        position = end
    return found


def start_of_every_call(method: Method) -> int:
    return max((clearing.end for clearing in clearings(method)), default=0)
