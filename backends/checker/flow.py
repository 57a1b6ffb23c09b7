"""Recover calls, branches and loops from a method's flat list of instructions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from unclone.backends.checker import operators
from unclone.backends.checker.intent import delegate_name
from unclone.backends.pte import Method
from unclone.backends.pte.calls import Decoded, decode
from unclone.backends.pte.first_call import start_of_every_call


class UnknownFlow(Exception):
    """A jump that is not part of a cond, map or scan as ExecuTorch emits them."""

    def __init__(self, position: int) -> None:
        self.position = position


@dataclass(frozen=True, slots=True)
class Branch:
    position: int
    predicate: int
    if_true: Block
    if_false: Block


@dataclass(frozen=True, slots=True)
class Loop:
    position: int  # of the jump back
    counter: int
    # None for a loop that goes on until its last carry is true.
    turns: int | None
    carries: tuple[int, ...]
    stacks: tuple[int, ...]
    body: Block


Block = tuple[Decoded | Branch | Loop, ...]

_ADD, _EQUALS, _SUBTRACT = (f"executorch_prim::{name}.Scalar" for name in ("add", "eq", "sub"))
_SIZE = "aten::sym_size.int"
_LOOP_END = (_ADD, _EQUALS, "jump_false", _SUBTRACT)
_END_OF_LOOP_THAT_CLEARS_FIRST = (_ADD, _SIZE, _EQUALS, "jump_false")


def decode_calls(method: Method, delegate_inputs: Mapping[str, int]) -> list[Decoded]:
    """One entry for each instruction. A delegate goes by a name that stands for its blob."""
    names = [delegate_name(delegate.backend, delegate.blob) for delegate in method.delegates]
    known = {i: delegate_inputs[name] for i, name in enumerate(names) if name in delegate_inputs}
    return [
        replace(call, op=names[call.instruction.target])
        if call.instruction.kind == "delegate"
        else call
        for call in decode(method, known)
    ]


def loops_that_reset_last(calls: list[Decoded]) -> list[int]:
    """The position of each one's jump back. A `while_loop`'s counter never leaves 0."""
    return [
        jump
        for jump, back in enumerate(calls)
        if back.instruction.kind == "jump" and back.instruction.target <= jump
        if tuple(call.op for call in calls[jump - 2 : jump + 2]) == _LOOP_END
        if len(set(calls[jump - 2].instruction.args)) > 1
    ]


def _with_loops_as_emitted(calls: list[Decoded]) -> list[Decoded]:
    """Each loop that clears its counter first, in the equal form that clears it last.

    Such a loop reads its sequence's length after each turn, so no turn may change that tensor.
    """
    calls = list(calls)
    for jump, back in enumerate(calls):
        ending, head = calls[jump - 3 : jump + 1], back.instruction.target
        if tuple(call.op for call in ending) != _END_OF_LOOP_THAT_CLEARS_FIRST or head > jump:
            continue
        _, size, test, _ = ending
        counter, turns = test.inputs[:2]
        start = head - 1
        while start > 0 and calls[start].op == operators.COPY_INTO:
            start -= 1
        clear = calls[start]
        changed = {i for call in calls[start : jump - 2] for i in (*call.results, call.repoints)}
        is_cleared = (clear.op, clear.instruction.args) == (_SUBTRACT, (counter,) * 3)
        if not is_cleared or size.results != (turns,) or changed & {*size.inputs, turns}:
            raise UnknownFlow(jump)
        reset = replace(clear.instruction, args=(counter, turns, counter))
        calls[start] = size
        calls[jump - 2 : jump + 1] = test, back, replace(clear, instruction=reset)
    return calls


def structure(method: Method, calls: list[Decoded]) -> Block:
    """Nest the calls. Recursion goes only as deep as the source's own control flow."""
    calls = _with_loops_as_emitted(calls)
    variable = {*method.inputs}
    for call in calls:
        variable.update(call.results, () if call.repoints is None else (call.repoints,))
    instructions = [call.instruction for call in calls]
    jumps_back = {
        instruction.target: position
        for position, instruction in enumerate(instructions)
        if instruction.kind == "jump" and instruction.target <= position
    }

    def is_literal(index: int, value: object) -> bool:
        held = method.values[index]
        return index not in variable and type(held) is type(value) and held == value

    def branch(position: int, stop: int) -> tuple[Branch, int]:
        middle = instructions[position].target
        if not position + 1 < middle <= stop:
            raise UnknownFlow(position)
        skip = instructions[middle - 1]
        always = skip.kind == "jump" and is_literal(skip.args[0], False)
        if not always or not middle <= skip.target <= stop:
            raise UnknownFlow(position)
        sides = block(position + 1, middle - 1), block(middle, skip.target)
        return Branch(position, instructions[position].args[0], *sides), skip.target

    def loop(head: int, jump: int, stop: int) -> Loop:
        ending = instructions[max(head, jump - 2) : min(stop, jump + 2)]
        if tuple(instruction.op for instruction in ending) != _LOOP_END:
            raise UnknownFlow(jump)
        step, test, back, reset = (instruction.args for instruction in ending)
        counter, turns = test[:2]
        counts = step[::2] == (counter, counter) and is_literal(step[1], 1) and back == test[2:]
        counts &= reset == (counter, turns, counter)
        first = head
        while first and instructions[first - 1].op == operators.COPY_INTO:
            first -= 1
        last = jump - 2
        while last > head and instructions[last - 1].op == operators.STACK_INTO:
            last -= 1
        carries = tuple(instruction.args[0] for instruction in instructions[first:head])
        stacks = tuple(instruction.args[0] for instruction in instructions[last : jump - 2])
        is_open = step == reset == (counter,) * 3 and back == carries[-1:] and not stacks
        if not (counts or is_open) or method.values[counter] != 0:
            raise UnknownFlow(jump)
        length = turns if counts else None
        return Loop(calls[jump].position, counter, length, carries, stacks, block(head, jump - 2))

    def block(position: int, stop: int) -> Block:
        items: list[Decoded | Branch | Loop] = []
        item: Decoded | Branch | Loop
        while position < stop:
            if (jump := jumps_back.pop(position, None)) is not None:
                item, position = loop(position, jump, stop), jump + 2
            elif instructions[position].kind == "jump":
                item, position = branch(position, stop)
            else:
                item, position = calls[position], position + 1
            items.append(item)
        return tuple(items)

    return block(start_of_every_call(method), len(instructions))
