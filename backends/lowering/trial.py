"""Calls a program once in a process of its own, since a kernel that rejects a dtype may abort."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unclone.backends import instruction_nodes
from unclone.backends.runtime.runner import Runner

# isort: split
import torch
from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends import pte
from unclone.backends.lowered import write_data
from unclone.backends.lowering.refusals import listed
from unclone.backends.runtime.samples import Variety, sample_inputs
from unclone.fx_passes.core import origin, shapes
from unclone.fx_passes.core.errors import UncloneError, runtime_messages
from unclone.fx_passes.core.operator_refusal import OperatorRefusal

_CALLING = "Calling the method "
_REMEDY = "Write that operator with others, or give it another dtype."


def require_runs(
    manager: ExecutorchProgramManager, programs: Mapping[str, ExportedProgram], objection: Exception
) -> None:
    """Refuse a program that `edge_check` objected to, unless the runtime runs it."""
    example = Variety(sizes=False, integers="kept")
    inputs = {name: sample_inputs(program, 0, example) for name, program in programs.items()}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.pt")
        torch.save((bytes(manager.buffer), write_data(manager, folder), inputs), job)
        log = log_of_failure(job)
    if log is None:
        return
    reasons = runtime_messages(log) or log.splitlines()[-1:] or ["it crashed"]
    reason = f"{reasons[0].rstrip('.: ')}."
    called = re.findall(f"^{_CALLING}(.*)$", log, re.MULTILINE)
    if failed := called and failed_nodes(manager, called[-1], log):
        raise OperatorRefusal(
            f"The runtime cannot run {listed(map(_describe, failed))}: {reason} {_REMEDY}",
            failed,
        ) from objection
    complaint = " ".join(str(objection).split())[:300]
    raise UncloneError(
        f"The runtime cannot run this program: {reason} (The likely cause: {complaint}) {_REMEDY}"
    ) from objection


def _describe(node: Node) -> str:
    dtypes = (shapes.value(n).dtype for n in node.all_input_nodes if shapes.is_tensor(n))
    return f"{origin.describe(node)} on {listed(str(d).removeprefix('torch.') for d in dtypes)}"


def failed_nodes(manager: ExecutorchProgramManager, name: str, log: str) -> list[Node]:
    if not (position := re.search(r"KernelCall failed at instruction 0:(\d+)", log)):
        return []
    method = pte.read_program(manager.buffer).methods[name]
    node = instruction_nodes.of_instructions(manager, method).get(int(position[1]))
    return [node] if node else []


def log_of_failure(job: Path) -> str | None:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-m", __name__, str(job)]
    done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    return done.stderr if done.returncode else None


def call_each_method(job: Path) -> None:
    buffer, data_path, calls = torch.load(job)
    runner, methods = Runner(buffer, data_path=data_path), pte.read_program(buffer).methods
    for name, flat in calls.items():
        print(f"{_CALLING}{name}", file=sys.stderr, flush=True)
        method = methods[name]
        described = (method.values[index] for index in method.inputs)
        runner.run_flat(name, list(map(_as_described, flat, described)))


def _as_described(value: Any, described: Any) -> Any:
    """The example may have strides that the file does not, and a donated input is never copied."""
    if not torch.is_tensor(value):
        return value
    return torch.empty_permuted(value.shape, described.dim_order, dtype=value.dtype).copy_(value)


if __name__ == "__main__":
    call_each_method(Path(sys.argv[1]))
