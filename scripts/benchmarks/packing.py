"""Print the arena size and time for each packing problem in a folder.

A problem is a CSV file with MiniMalloc's columns: id, lower, upper (exclusive) and size.
OR-Tools and omnimalloc are measured too when they are installed, on one thread each.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from unclone.backends.memory.packing.packer import Extent, Item, most_live, pack

# Takes a problem and returns an offset for each buffer, or None if it found no plan.
Solver = Callable[[Sequence[Extent]], Sequence[int] | None]


def read_problem(path: Path) -> list[Extent]:
    with path.open(newline="") as file:
        return [
            Extent(int(row["lower"]), int(row["upper"]) - 1, 0, int(row["size"]))
            for row in csv.DictReader(file)
            if int(row["size"])
        ]


def as_items(buffers: Sequence[Extent]) -> list[Item]:
    return [Item(str(index), (buffer,)) for index, buffer in enumerate(buffers)]


def solve_with_unclone(buffers: Sequence[Extent]) -> Sequence[int]:
    return pack(as_items(buffers), 1)[0]


def solve_with_cp_sat(buffers: Sequence[Extent], seconds: float) -> Sequence[int] | None:
    from ortools.sat.python import cp_model

    unit = math.gcd(*(buffer.size for buffer in buffers))
    ceiling = sum(buffer.size for buffer in buffers) // unit
    model = cp_model.CpModel()
    arena = model.new_int_var(most_live(as_items(buffers)) // unit, ceiling, "")
    offsets, lifetimes, ranges = [], [], []
    for buffer in buffers:
        offset = model.new_int_var(0, ceiling, "")
        steps = buffer.end + 1 - buffer.start
        offsets.append(offset)
        lifetimes.append(model.new_fixed_size_interval_var(buffer.start, steps, ""))
        ranges.append(model.new_fixed_size_interval_var(offset, buffer.size // unit, ""))
        model.add(offset + buffer.size // unit <= arena)
    model.add_no_overlap_2d(lifetimes, ranges)
    model.minimize(arena)
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = seconds
    solver.parameters.num_workers = 1
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    return [solver.value(offset) * unit for offset in offsets]


def solve_with_omnimalloc(buffers: Sequence[Extent], seconds: float) -> Sequence[int]:
    import omnimalloc
    from omnimalloc.allocators import SupermallocAllocator

    problem = [
        omnimalloc.Allocation(id=index, size=buffer.size, start=buffer.start, end=buffer.end + 1)
        for index, buffer in enumerate(buffers)
    ]
    placed = omnimalloc.allocate(problem, SupermallocAllocator(timeout=seconds, num_threads=1))
    return [allocation.offset for allocation in sorted(placed, key=lambda a: a.id)]


def checked_size(buffers: Sequence[Extent], offsets: Sequence[int]) -> int:
    """The arena that a plan needs. A plan with an overlap must not get into a table."""
    placed = sorted(zip(offsets, buffers, strict=True), key=lambda pair: pair[1].start)
    live: list[tuple[int, Extent]] = []
    for offset, buffer in placed:
        live = [(base, other) for base, other in live if other.end >= buffer.start]
        if any(base < offset + buffer.size and offset < base + other.size for base, other in live):
            raise SystemExit(f"{buffer} at offset {offset} overlaps another buffer")
        live.append((offset, buffer))
    return max((offset + buffer.size for offset, buffer in placed), default=0)


def measure(solver: Solver, buffers: Sequence[Extent]) -> str:
    began = time.perf_counter()
    offsets = solver(buffers)
    seconds = time.perf_counter() - began
    size = "no plan" if offsets is None else f"{checked_size(buffers, offsets):,}"
    return f"{size} in {seconds:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="each library's time limit")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.csv"))
    if not paths:
        parser.error(f"no CSV files in {arguments.folder}")

    solvers: dict[str, Solver] = {"unclone": solve_with_unclone}
    for name, module, solve in (
        ("CP-SAT", "ortools.sat.python.cp_model", solve_with_cp_sat),
        ("omnimalloc", "omnimalloc", solve_with_omnimalloc),
    ):
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)  # Keeps the import out of the first timing.
            solvers[name] = partial(solve, seconds=arguments.seconds)

    print("| Problem | Items | Most live |", " | ".join(solvers), "|")
    print("|---" + "|--:" * (2 + len(solvers)) + "|")
    for path in paths:
        buffers = read_problem(path)
        cells = [path.stem, f"{len(buffers):,}", f"{most_live(as_items(buffers)):,}"]
        cells += [measure(solver, buffers) for solver in solvers.values()]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
