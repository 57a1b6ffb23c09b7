"""Calls a program once in a process of its own, since a kernel that rejects a dtype may abort."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from unclone.backends.runtime.runner import Runner

# isort: split
import torch
from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram

from unclone.backends.runtime.samples import Variety, sample_inputs
from unclone.fx_passes.core.errors import UncloneError

_RUNTIME_LOG = re.compile(r"^\[(?!cpuinfo)\w+\.(?:cpp|h):\d+\] (.*)$", re.MULTILINE)


def write_data(manager: ExecutorchProgramManager, folder: str) -> str | None:
    """Write the program's `.ptd` file, if it has one, and give its path."""
    manager.write_tensor_data_to_file(folder)
    return next(map(str, Path(folder).glob("*.ptd")), None)


def require_runs(
    manager: ExecutorchProgramManager, programs: Mapping[str, ExportedProgram], objection: Exception
) -> None:
    """Refuse a program that the Edge verifier objected to, unless the runtime runs it."""
    example = Variety(sizes=False, integers="kept")
    inputs = {name: sample_inputs(program, 0, example) for name, program in programs.items()}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.pt")
        torch.save((bytes(manager.buffer), write_data(manager, folder), inputs), job)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-m", __name__, str(job)]
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    if done.returncode:
        reasons = (
            _RUNTIME_LOG.findall(done.stderr) or done.stderr.splitlines()[-1:] or ["it crashed"]
        )
        complaint = " ".join(str(objection).split())[:300]
        raise UncloneError(
            f"The runtime cannot run this program: {reasons[0]} (Edge's verifier: {complaint}) "
            "Write that operator with others, or give it another dtype."
        ) from objection


if __name__ == "__main__":
    buffer, data_path, calls = torch.load(sys.argv[1])
    runner = Runner(buffer, data_path=data_path)
    for method, flat in calls.items():
        runner.run_flat(method, flat)
