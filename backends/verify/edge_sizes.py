"""Sizes at which an exported program is most likely wrong: 0, 1, and each side of a guard."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch.export import ExportedProgram

from unclone.backends.runtime.samples import Sizes, broken_conditions, size_ranges
from unclone.backends.verify.largest_sizes import affordable
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core.size_bounds import TRACED_LEAST

_MOST_GUARDS = 4
_NEAREST = 16


def around_guards(program: ExportedProgram) -> tuple[list[Sizes], list[Sizes]]:
    """For each guard: sizes that just meet it, and their neighbours that break it."""
    if not size_conditions.beyond_declared(program):
        return [], []
    ranges = size_ranges(program)
    usual = {symbol: sizes[1] for symbol, sizes in ranges.items()}
    pairs: dict[str, tuple[Sizes, Sizes]] = {}
    for symbol, (least, start, most) in sorted(ranges.items(), key=str):
        for end in (least, most):
            tried = (usual | {symbol: size} for size in _outwards(start, end))
            met = usual
            for sizes in tried:
                if broken := broken_conditions(program, sizes):
                    met, sizes = _boundary(program, symbol, met, sizes)
                    pairs.setdefault(broken[0], (met, sizes))
                    break
                met = sizes
    chosen = list(pairs.values())[:_MOST_GUARDS]
    meeting = affordable(program, [met for met, _ in chosen if met != usual])
    return meeting, [breaking for _, breaking in chosen]


def _outwards(start: int, end: int) -> Iterator[int]:
    """One by one at first, which finds a remainder, and then in doubling steps."""
    sign, distance = 1 if end > start else -1, 0
    while distance < abs(end - start):
        distance = min(distance + 1 if distance < _NEAREST else 2 * distance, abs(end - start))
        yield start + sign * distance


def _boundary(
    program: ExportedProgram, symbol: object, met: Sizes, broken: Sizes
) -> tuple[Sizes, Sizes]:
    while abs(met[symbol] - broken[symbol]) > 1:
        middle = met | {symbol: (met[symbol] + broken[symbol]) // 2}
        met, broken = (met, middle) if broken_conditions(program, middle) else (middle, broken)
    return met, broken


def below_the_traced(program: ExportedProgram) -> Iterator[tuple[Sizes, list[str]]]:
    """Sizes of 1 and 0 that the user may not have meant, each with conditions that rule it out.

    A `Dim` without a `min` allows 0. One that export infers shows a `min` of 2, and allows both.
    """
    ranges = size_ranges(program)
    small = {symbol: sizes[0] for symbol, sizes in ranges.items()}
    varying = [s for s in sorted(ranges, key=str) if ranges[s][0] != ranges[s][2]]
    least = {
        s: program.range_constraints[s].lower for s in varying if s in program.range_constraints
    }
    changes = [{symbol: 1 for symbol, size in least.items() if size == TRACED_LEAST}]
    # One at a time, since any empty input tends to make every result empty.
    changes += [{symbol: 0} for symbol, size in least.items() if size in (0, TRACED_LEAST)]
    for change in changes:
        if change and not broken_conditions(program, small | change):
            larger = (size_conditions.at_least(program, s, size + 1) for s, size in change.items())
            yield small | change, list(itertools.chain(*larger))
