"""Latency, copies, memory and lowering time, beside stock, ONNX Runtime and eager."""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from executorch.runtime import Runtime

# isort: split
import onnxruntime
import torch
from models import WORKLOADS, Workload
from peak_memory import peak_of
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock

_MB = 1e6

Call = Callable[[tuple[torch.Tensor, ...]], torch.Tensor]


def _lower_all(workload: Workload, folder: Path, without: list[str]) -> dict[str, dict[str, Any]]:
    """Write each contender's file, unless the folder has it, and return what is known of it."""
    program = workload.export()
    jobs: dict[str, Callable[[], Any]] = {
        "unclone": partial(lower, program),
        "stock": partial(lower_stock, program),
    }
    facts = {}
    for contender in jobs:
        path, seconds = folder / f"{contender}.pte", folder / f"{contender}.seconds"
        if not seconds.exists():
            gc.collect()
            start = time.process_time()
            path.write_bytes(jobs[contender]().buffer)
            seconds.write_text(f"{time.process_time() - start:.1f}")
        stats = inspect_pte(path.read_bytes())
        facts[contender] = {
            "path": path,
            "copied MB": f"{stats.bytes_copied / _MB:.2f}",
            "in delegates": f"{stats.delegate_bytes_copied / _MB:.2f}",
            "calls": stats.delegate_calls,
            "arena MB": f"{stats.arena / _MB:.2f}",
            "file MB": f"{stats.file_size / _MB:.1f}",
            "lowering s": seconds.read_text(),
        }
    if not workload.quantized and "ONNX Runtime" not in without:
        if not (path := folder / "model.onnx").exists():
            torch.onnx.export(workload.module, workload.inputs(0), path, verbose=False)
        facts["ONNX Runtime"] = {"path": path}
    return facts


def _load(path: Path, threads: int) -> Call:
    if path.suffix == ".pte":
        program = Runtime.get().load_program(path)
        return lambda inputs: program.load_method("forward").execute(inputs)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def _errors(workload: Workload, calls: dict[str, Call]) -> dict[str, float]:
    """The largest difference from eager, relative to the output's largest value."""
    worst = dict.fromkeys(calls, 0.0)
    for step in range(3):
        expected = workload.module(*workload.inputs(step))
        for name, call in calls.items():
            error = (call(workload.inputs(step)) - expected).abs().max() / expected.abs().max()
            worst[name] = max(worst[name], error.nan_to_num(1.0).item())
    # Rounding can flip a quantization step, which later layers magnify.
    limit = max(0.02, 1.5 * worst["stock"]) if workload.quantized else 1e-3
    if worst["unclone"] > limit:
        sys.exit(f"The result differs from eager by {worst['unclone']:.1e} of its largest value.")
    return worst


class Ratios(NamedTuple):
    """Ours over stock's."""

    speed: dict[int, float]
    peak: float


def measure(name: str, options: argparse.Namespace, folder: Path) -> Ratios | None:
    """Print one model's table."""
    workload = WORKLOADS[name]()
    facts = _lower_all(workload, folder, options.without)
    if not options.rounds:
        return None
    paths = {contender: known.pop("path") for contender, known in facts.items()}
    inputs = [workload.inputs(step) for step in range(8)]
    rows = {contender: {name: contender} for contender in facts}
    speedups = {}
    for threads in options.threads:
        set_threads(threads)
        with torch.no_grad():
            calls = {contender: _load(path, threads) for contender, path in paths.items()}
            for contender, error in _errors(workload, calls).items():
                facts[contender]["error"] = f"{error:.0e}"
            if "eager" not in options.without:
                calls["eager"] = lambda given: workload.module(*given)
            timed = {
                contender: partial(lambda call, step: call(inputs[step % len(inputs)]), call)
                for contender, call in calls.items()
            }
            seconds = interleaved(timed, options.rounds)
        stock = seconds["stock"]
        for contender, taken in seconds.items():
            row = rows.setdefault(contender, {name: contender})
            row[f"ms, {threads} thr"] = f"{taken * 1e3:.2f} ({stock / taken:.2f}×)"
        speedups[threads] = stock / seconds["unclone"]
        del calls, timed
    peaks = {who: peak_of(path, [workload.inputs(0)] * 2) for who, path in paths.items()}
    for contender, peak in peaks.items():
        rows[contender] |= facts[contender] | {"peak MB": f"{peak / _MB:.1f}"}
    print_table(list(rows.values()))
    return Ratios(speedups, peaks["unclone"] / peaks["stock"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    add("--rounds", type=int, default=7, help="0 only lowers, which is of use with --keep")
    add("--threads", type=int, nargs="+", default=[2])
    add("--without", action="append", default=[], choices=("ONNX Runtime", "eager"))
    add("--keep", type=Path, help="a folder for the files; those that it holds are used again")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - WORKLOADS.keys():
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    quiet()
    # The first lowering in a process pays for imports and caches.
    warm_up = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    lower(warm_up), lower_stock(warm_up)
    results = []
    for name in arguments.models or WORKLOADS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (arguments.keep or Path(temporary)) / name
            folder.mkdir(parents=True, exist_ok=True)
            if ratios := measure(name, arguments, folder):
                results.append(ratios)
    for threads in arguments.threads if results else ():
        speed = statistics.geometric_mean(ratios.speed[threads] for ratios in results)
        peak = statistics.geometric_mean(ratios.peak for ratios in results)
        print(
            f"Geometric mean over stock at {threads} threads: {speed:.2f}× speed, {peak:.2f}× peak"
        )


if __name__ == "__main__":
    main()
