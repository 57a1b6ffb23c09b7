"""Latency, copies, memory and lowering time, beside stock, ONNX Runtime and eager."""

from __future__ import annotations

import argparse
import copy
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import onnxruntime
import torch
from custom_attention import CustomDecoder
from models import CNNS, WORKLOADS, Workload
from peak_memory import peak_of
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock

HEADLINE = ("minilm", "dinov2", "whisper")
_STOCK = ("stock", "stock, reinplace")
_DECODER_CALLS = 96
_MB = 1e6

Call = Callable[[tuple[torch.Tensor, ...]], torch.Tensor]


def _lower_all(
    name: str, workload: Workload, folder: Path, without: list[str]
) -> dict[str, dict[str, Any]]:
    """Write each contender's file, and return what is known of it so far."""
    program = workload.export()
    jobs: dict[str, Callable[[], Any]] = {
        "unclone": partial(lower, program),
        "stock": partial(lower_stock, program),
    }
    if workload.stateful:  # Reinplace only rewrites `index_put`, which no encoder has.
        jobs["stock, reinplace"] = partial(lower_stock, program, reinplace=True)
        decoder: Any = workload.module
        if decoder.model.config.model_type == "llama":
            custom = Workload(CustomDecoder(decoder), workload.inputs)
            jobs["stock, custom ops"] = partial(lower_stock, custom.export())
            jobs["unclone, custom ops"] = partial(lower, custom.export())
    facts = {}
    for position, (contender, job) in enumerate(jobs.items()):
        if contender in without:
            continue
        gc.collect()
        start = time.perf_counter()
        buffer = job().buffer
        seconds, stats = time.perf_counter() - start, inspect_pte(buffer)
        path = folder / f"{position}.pte"
        path.write_bytes(buffer)
        facts[contender] = {
            "path": path,
            "copied MB": f"{stats.bytes_copied / _MB:.3f}",
            "delegates": stats.delegate_calls,
            "arena MB": f"{stats.arena / _MB:.2f}",
            "file MB": f"{stats.file_size / _MB:.1f}",
            "lowering s": f"{seconds:.1f}",
        }
    is_encoder = not (workload.stateful or workload.quantized or name in CNNS)
    if is_encoder and "ONNX Runtime" not in without:
        path = folder / "model.onnx"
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
    reference = copy.deepcopy(workload.module) if workload.stateful else workload.module
    worst = dict.fromkeys(calls, 0.0)
    for step in range(_DECODER_CALLS if workload.stateful else 3):
        expected = reference(*workload.inputs(step))
        for name, call in calls.items():
            error = (call(workload.inputs(step)) - expected).abs().max() / expected.abs().max()
            worst[name] = max(worst[name], error.nan_to_num(1.0).item())
    # Rounding can flip a quantization step, which later layers magnify.
    limit = (
        max(0.02, *(1.5 * worst[name] for name in _STOCK if name in worst))
        if workload.quantized
        else 1e-3
    )
    if worst["unclone"] > limit:
        sys.exit(f"The result differs from eager by {worst['unclone']:.1e} of its largest value.")
    return worst


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[int, float]:
    """Print one model's table, and return our speed-up over stock by thread count."""
    workload = WORKLOADS[name]()
    facts = _lower_all(name, workload, folder, options.without)
    paths = {contender: known.pop("path") for contender, known in facts.items()}
    # Spread over the cache, since the custom attention reads only as far as the position.
    inputs = [workload.inputs(16 + 32 * (13 * step % 32)) for step in range(32)]
    rows = {contender: {name: contender} for contender in (*facts, "eager")}
    speedups = {}
    for threads in options.threads:
        set_threads(threads)
        with torch.no_grad():
            calls = {contender: _load(path, threads) for contender, path in paths.items()}
            for contender, error in _errors(workload, calls).items():
                facts[contender]["error"] = f"{error:.0e}"
            calls["eager"] = lambda given: workload.module(*given)
            timed = {
                contender: partial(lambda call, step: call(inputs[step % len(inputs)]), call)
                for contender, call in calls.items()
            }
            seconds = interleaved(timed, options.rounds)
        stock = min(seconds[contender] for contender in _STOCK if contender in seconds)
        for contender, taken in seconds.items():
            rows[contender][f"ms, {threads} thr"] = f"{taken * 1e3:.1f} ({stock / taken:.2f}×)"
        speedups[threads] = stock / seconds["unclone"]
        del calls, timed
    for contender, path in paths.items():
        rows[contender] |= facts[contender] | {
            "peak MB": f"{peak_of(path, [workload.inputs(0)] * 2) / _MB:.0f}"
        }
    print_table(list(rows.values()))
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--without", action="append", default=[], help="a contender to leave out")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - WORKLOADS.keys():
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    quiet()
    # The first lowering in a process pays for imports and caches.
    warm_up = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    lower(warm_up), lower_stock(warm_up)
    speedups = []
    for name in arguments.models or HEADLINE:
        with tempfile.TemporaryDirectory() as folder:
            speedups.append(measure(name, arguments, Path(folder)))
    for threads in arguments.threads:
        mean = statistics.geometric_mean(speedup[threads] for speedup in speedups)
        print(f"Geometric mean over stock at {threads} threads: {mean:.2f}×")


if __name__ == "__main__":
    main()
