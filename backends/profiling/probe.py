"""Measures a program in a fresh process. The job and the findings are files in one folder."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import torch

from unclone.backends.profiling import resident

JOB, FINDINGS, EVENTS = "job.pt", "findings.json", "events.etdp"
WARM_UP_CALLS = 1
_FEWEST_CALLS, _MOST_CALLS = 3, 10
_SECONDS = 2.0


def _loaded(job: dict[str, Any], **options: Any) -> tuple[Any, dict[str, Callable[[], Any]]]:
    program = Runtime.get().load_program(job["path"], data_path=job["data_path"], **options)

    def caller(name: str) -> Callable[[], Any]:
        method = program.load_method(name)
        return lambda: method.execute(job["inputs"][name])

    return program, {name: caller(name) for name in job["inputs"]}


def _memory(job: dict[str, Any]) -> dict[str, int]:
    start, own = resident.restart_peak(), resident.resident("RssAnon")
    _program, calls = _loaded(job)
    loaded = resident.resident("RssAnon")
    for call in [*calls.values()] * 2:
        call()
    files = [Path(path) for path in (job["path"], job["data_path"]) if path]
    return {
        "peak": resident.resident("VmHWM") - start,
        "loaded": loaded - own + sum(map(resident.mapped, files)),
        "running": resident.resident("RssAnon") - loaded,
    }


def _seconds(call: Callable[[], Any]) -> list[float]:
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (len(times) < _MOST_CALLS and sum(times) < _SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[WARM_UP_CALLS:]


def main(folder: Path) -> None:
    job = torch.load(folder / JOB, weights_only=True)
    for library in job["libraries"]:
        __import__(library)
    findings: dict[str, Any] = {"memory": _memory(job) if resident.is_available() else None}
    if job["times"]:
        program, calls = _loaded(job)
        findings["seconds"] = {name: statistics.median(_seconds(c)) for name, c in calls.items()}
        program, calls = _loaded(job, enable_etdump=True, debug_buffer_size=0)
        findings["calls"] = {name: len(_seconds(call)) for name, call in calls.items()}
        program.write_etdump_result_to_file(str(folder / EVENTS), None)
    (folder / FINDINGS).write_text(json.dumps(findings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
