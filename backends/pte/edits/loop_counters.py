"""Has each loop of a `.pte` clear its counter when it starts.

ExecuTorch clears it after the last turn. So a call that fails inside a loop leaves it set, and the
next call silently skips the first turns. The emitter has no setting for this, and so the finished
instructions are edited. No tensor's instruction moves, so jumps and debug handles stay as they are.

    as emitted                      edited
    turns = size(x)                 counter = counter - counter
    ...                             ...
    counter = counter + 1           counter = counter + 1
    done = counter == turns         turns = size(x)
    jump back unless done           done = counter == turns
    counter = counter - turns       jump back unless done
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence

from unclone.backends.pte.flatbuffer import Table
from unclone.backends.pte.reader import Instruction, read_instructions

ADD, EQUALS, SUBTRACT = (f"executorch_prim::{name}.Scalar" for name in ("add", "eq", "sub"))
SIZE, JUMP = "aten::sym_size.int", "jump_false"
# Fields of the program, of a method, of a chain, of an instruction, and of a kernel's call.
_METHODS, _CHAINS, INSTRUCTIONS, CALL, ARGUMENTS = 1, 5, 2, 1, 1


def clear_counters_first(program: bytes) -> bytes:
    """Edit the loops of a whole file, or of the part before its segments. The length stays."""
    return edited(program, _edits(memoryview(program)))


def edited(program: bytes, changes: Iterable[tuple[int, int]]) -> bytes:
    """`changes` are places in the file, and the 32-bit number that each gets."""
    if not (edits := list(changes)):
        return program
    end = max(place for place, _ in edits) + 4
    head = bytearray(program[:end])
    for place, value in edits:
        struct.pack_into("<I", head, place, value)
    return b"".join([head, memoryview(program)[end:]])


def chains(data: memoryview) -> Iterator[tuple[Table, Table]]:
    """Each method with its instructions. ExecuTorch emits, and runs, one chain of them."""
    for method in Table(data, 0).tables(_METHODS):
        yield from ((method, chain) for chain in method.tables(_CHAINS)[:1])


def _edits(data: memoryview) -> Iterator[tuple[int, int]]:
    for method, chain in chains(data):
        entries, first = chain.tables(INSTRUCTIONS), chain.place_of_items(INSTRUCTIONS)
        listed = read_instructions(method)
        for size, jump in loops_as_emitted(listed):
            test, clear = jump - 1, jump + 1
            for new, old in ((size, clear), (test, size), (jump, test), (clear, jump)):
                yield first + 4 * new, entries[old].position - (first + 4 * new)
            arguments = entries[clear].table(CALL).place_of_items(ARGUMENTS)
            yield arguments + 4, listed[clear].args[0]


def loops_as_emitted(listed: Sequence[Instruction]) -> Iterator[tuple[int, int]]:
    """The position of each loop's `size`, and of its jump back."""
    sizes = {one.args[-1]: at for at, one in enumerate(listed) if one.op == SIZE and one.args}
    for at, jump in enumerate(listed):
        ending = listed[at - 2 : at + 2]
        if jump.target <= at and [one.op for one in ending] == [ADD, EQUALS, JUMP, SUBTRACT]:
            match ending[1].args, ending[3].args:
                case (counter, turns, _), cleared if cleared == (counter, turns, counter):
                    if sizes.get(turns, at) < jump.target:
                        yield sizes[turns], at
