"""Lowers a model with stock ExecuTorch too, and measures both programs."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from typing import Any

from unclone.backends.lowered import Lowered
from unclone.backends.profiling.measure import memory_of, profile
from unclone.backends.profiling.results import Memory, Profile
from unclone.backends.pte.stats import Stats, inspect_pte
from unclone.backends.runtime.runner import Runner
from unclone.backends.runtime.samples import Variety, clone_input, sample_inputs
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.loading import Model
from unclone.scripts.wording import cause

_WARM_UP_ROUNDS = 2
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 200
_SECONDS = 2.0


@dataclass
class Comparison:
    """Stock's side of the table. What could not be measured is None, and `problems` says why."""

    buffer: bytes | None = None
    stats: Stats | None = None
    stock_seconds: float | None = None
    our_seconds: float | None = None
    problems: tuple[str, ...] = ()
    stock_memory: Memory | None = None
    our_profile: Profile | None = None


def lower_with_stock(model: Model, backend: str, fallback: str | None) -> Comparison:
    try:
        manager = lower_stock(
            model.methods,
            backend=backend,
            fallback=fallback,
            constant_methods=model.constant_methods,
        )
        return Comparison(manager.buffer, inspect_pte(manager.buffer))
    except Exception as error:
        return Comparison(problems=(f"Stock ExecuTorch cannot lower this model: {cause(error)}",))


def example_inputs(model: Model) -> dict[str, list[Any]]:
    example = Variety(sizes=False, integers="kept")
    return {name: sample_inputs(program, 0, example) for name, program in model.methods.items()}


def measure_both(
    comparison: Comparison, lowered: Lowered, model: Model, with_profile: bool
) -> None:
    """Fill in the memory of each program that `time_both` could run."""
    inputs = example_inputs(model)
    try:
        if comparison.our_seconds is not None and with_profile:
            comparison.our_profile = profile(lowered, inputs)
        elif comparison.our_seconds is not None:
            comparison.our_profile = Profile([], memory_of(lowered.buffer, inputs))
        if comparison.buffer is not None and comparison.stock_seconds is not None:
            comparison.stock_memory = memory_of(comparison.buffer, inputs)
    except UncloneError as error:
        comparison.problems += (f"Cannot measure memory in a fresh process. {error}",)


def time_both(comparison: Comparison, lowered: Lowered, model: Model) -> None:
    """Fill in the median time for one call of each method, from runs that take turns."""
    inputs = example_inputs(model)
    runners: dict[str, Runner] = {}
    times: dict[str, list[float]] = {"ours": [], "stock": []}
    programs: dict[str, Lowered | bytes] = {"ours": lowered}
    if comparison.buffer is not None:
        programs["stock"] = comparison.buffer

    def run(side: str) -> float:
        if side not in runners:
            runners[side] = Runner(programs[side])
        # A call may overwrite the inputs that it is given.
        fresh = {name: [clone_input(value) for value in flat] for name, flat in inputs.items()}
        start = time.perf_counter()
        for name, flat in fresh.items():
            runners[side].run_flat(name, flat)
        return time.perf_counter() - start

    deadline = time.monotonic() + _SECONDS
    for number in range(-_WARM_UP_ROUNDS, _MOST_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for side in sorted(programs, reverse=bool(number % 2)):
            try:
                seconds = run(side)
            except UncloneError as error:
                del programs[side]
                # A failure after earlier calls worked is no problem: a cache may simply be full.
                if not times[side]:
                    who = "Stock's program does not run" if side == "stock" else "Cannot time ours"
                    comparison.problems += (f"{who}. {error}",)
                continue
            if number >= 0:
                times[side].append(seconds)
    comparison.our_seconds, comparison.stock_seconds = (
        statistics.median(samples) if samples else None for samples in times.values()
    )
