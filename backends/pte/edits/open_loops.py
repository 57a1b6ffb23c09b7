"""Makes a `scan` that stands for a `while_loop` go on until its last carry says that it is done.

`control_flow/open_loops.py` writes such a `scan`. Only arguments change, so nothing moves:

    as emitted                      edited
    counter = counter + 1           counter = counter + counter     it stays 0
    done = counter == turns         done = counter == turns
    jump back unless done           jump back unless the last carry
    counter = counter - turns       counter = counter - counter
"""

from __future__ import annotations

from collections.abc import Iterator

from unclone.backends.pte.edits import loop_counters
from unclone.backends.pte.flatbuffer import Table
from unclone.backends.pte.reader import Tensor, read_instructions, read_values

CLOCK = (1,) * 8 + (3,)


def open_loops(program: bytes) -> bytes:
    """Edit a whole file, or the part before its segments."""
    return loop_counters.edited(program, _edits(memoryview(program)))


def _edits(data: memoryview) -> Iterator[tuple[int, int]]:
    for method, chain in loop_counters.chains(data):
        listed, entries = read_instructions(method), chain.tables(loop_counters.INSTRUCTIONS)
        loops = list(loop_counters.loops_as_emitted(listed))
        values = read_values(method) if loops else ()
        for size, jump in loops:
            if (
                not isinstance(clock := values[listed[size].args[0]], Tensor)
                or clock.shape != CLOCK
            ):
                continue
            counter, head = listed[jump - 2].args[0], listed[jump].target
            for at in (jump - 2, jump + 1):
                yield _call(entries[at]).place_of_items(loop_counters.ARGUMENTS) + 4, counter
            # Each carry gets its first value just before the loop.
            yield _call(entries[jump]).place_of(0), listed[head - 1].args[0]


def _call(instruction: Table) -> Table:
    return instruction.table(loop_counters.CALL)
