"""Latency, copies, memory and lowering time, beside stock, ONNX Runtime, LiteRT, ncnn and eager."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from contenders import DIRECT, LITERT, NCNN, ONNX, OUR_FLOAT, OURS, OURS_FOR_X86, STOCK, Files
from models import USUAL, WORKLOADS, distance
from peak_memory import peak_of
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock

_MB = 1e6
_EAGER = "eager"
_RIVALS = {
    "fp32": (OURS_FOR_X86, DIRECT, STOCK, ONNX, LITERT, NCNN),
    "int8": (STOCK, ONNX, OUR_FLOAT),
}


def _working_files(files: Files, without: list[str]) -> dict[str, Path]:
    paths = {OURS: files.path(OURS)}
    for rival in (rival for rival in _RIVALS[files.precision] if rival not in without):
        try:
            peers.load(path := files.path(rival), 1)(files.inputs(0))
            paths[rival] = path
        except Exception as error:
            print(f"{rival} fails on {files.name}: {str(error)[:200]}")
    return paths


def _facts(path: Path) -> dict[str, Any]:
    if path.suffix != ".pte":
        return {}
    stats = inspect_pte(path.read_bytes())
    return {
        "copied MB": f"{stats.bytes_copied / _MB:.2f}",
        "in delegates": f"{stats.delegate_bytes_copied / _MB:.2f}",
        "calls": stats.delegate_calls,
        "arena MB": f"{stats.arena / _MB:.2f}",
        "file MB": f"{stats.file_size / _MB:.1f}",
        "lowering s": path.with_suffix(".seconds").read_text(),
    }


def _errors(files: Files, calls: dict[str, peers.Call]) -> dict[str, float]:
    """Against the float model, on inputs that nothing was calibrated on."""
    worst = dict.fromkeys(calls, 0.0)
    for inputs in map(files.inputs, range(4, 7)):
        expected = files.plain.module(*inputs)
        for name, call in calls.items():
            worst[name] = max(worst[name], distance(call(inputs), expected))
    ours = max(worst[OURS], worst.get(OURS_FOR_X86, 0))
    if ours > (1e-4 if files.precision == "fp32" else max(0.02, 1.2 * worst.get(STOCK, 1))):
        sys.exit(f"The result of {files.name} differs from eager by {ours:.1e}.")
    return worst


def measure(files: Files, options: argparse.Namespace) -> dict[str, float]:
    """Print one model's table. Returns our ratios to the others."""
    paths = _working_files(files, options.without)
    if not options.rounds:
        return {}
    inputs = list(map(files.inputs, range(8)))
    rows = {contender: {files.name: contender} for contender in paths}
    ratios = {}
    for threads in options.threads:
        set_threads(threads)
        with torch.no_grad():
            calls = {contender: peers.load(path, threads) for contender, path in paths.items()}
            errors = _errors(files, calls)
            if _EAGER not in options.without and files.precision == "fp32":
                calls[_EAGER] = lambda given: files.plain.module(*given)
            timed = {
                contender: partial(lambda call, step: call(inputs[step % len(inputs)]), call)
                for contender, call in calls.items()
            }
            seconds = interleaved(timed, options.rounds)
        for contender, taken in seconds.items():
            ratio = ratios[f"speed over {contender}, {threads} threads"] = taken / seconds[OURS]
            if OURS_FOR_X86 in seconds:
                what = f"speed for x86 over {contender}, {threads} threads"
                ratios[what] = taken / seconds[OURS_FOR_X86]
            row = rows.setdefault(contender, {files.name: contender})
            row[f"ms, {threads} thr"] = f"{taken * 1e3:.2f} ({ratio:.2f}× ours)"
        del calls, timed
    for contender, path in paths.items():
        rows[contender] |= {"error": f"{errors[contender]:.1e}"} | _facts(path)
    if files.precision == "fp32" and not options.no_peaks:
        measured = paths.keys() - {LITERT, NCNN}
        peaks = {who: peak_of(paths[who], [inputs[0]] * 2) for who in measured}
        for contender, peak in peaks.items():
            rows[contender]["peak MB"] = f"{peak / _MB:.1f}"
            ratios[f"peak over {contender}"] = peaks[OURS] / peak
    print_table(list(rows.values()))
    return {name: ratio for name, ratio in ratios.items() if ratio != 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"default: {', '.join(USUAL)}")
    add("--precision", choices=_RIVALS, default="fp32")
    add("--rounds", type=int, default=7, help="0 only lowers, which is of use with --keep")
    add("--threads", type=int, nargs="+", default=[2])
    add("--without", action="append", default=[], choices=(*_RIVALS["fp32"], _EAGER))
    add("--no-peaks", action="store_true", help="do not measure memory")
    add("--keep", type=Path, help="a folder for the files; those that it holds are used again")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - WORKLOADS.keys():
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    quiet()
    # The first lowering in a process pays for imports and caches.
    warm_up = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    lower(warm_up), lower_stock(warm_up)
    results = defaultdict(list)
    for name in arguments.models or USUAL:
        with tempfile.TemporaryDirectory() as temporary:
            files = Files(arguments.keep or Path(temporary), name, arguments.precision)
            for what, ratio in measure(files, arguments).items():
                results[what].append(ratio)
    for what, ratios in results.items():
        print(f"Geometric mean of {len(ratios)}, {what}: {statistics.geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    main()
