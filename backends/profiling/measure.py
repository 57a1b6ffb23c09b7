"""Runs the probe, and turns its findings into a profile."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unclone.backends.runtime.runner import kernel_libraries

# isort: split
import torch

from unclone.backends import pte
from unclone.backends.lowered import Lowered
from unclone.backends.profiling import probe
from unclone.backends.profiling.attribution import operator_times
from unclone.backends.profiling.results import Memory, MethodProfile, Profile
from unclone.backends.pte import etdump
from unclone.backends.pte.stats import arena_of
from unclone.fx_passes.core.errors import UncloneError, runtime_messages

Inputs = Mapping[str, Sequence[Any]]


def invented_inputs(method: pte.Method) -> list[Any]:
    """Made-up inputs at their largest sizes. Integers are zero, which is a valid index."""
    generator = torch.Generator().manual_seed(0)
    return [_invented(method, method.values[index], generator) for index in method.inputs]


def _invented(method: pte.Method, value: Any, generator: torch.Generator) -> Any:
    if not isinstance(value, pte.Tensor):
        return value
    if value.mem_id is not None and value.nbytes > method.arenas.get(value.mem_id, 0):
        raise pte.InvalidProgram(f"an input of {method.name!r} is larger than its arena")
    dtype = getattr(torch, value.dtype)
    try:
        tensor = torch.empty_permuted(value.shape, value.dim_order, dtype=dtype).zero_()
        return tensor.uniform_(generator=generator) if dtype.is_floating_point else tensor
    except RuntimeError as error:
        wanted = f"{value.dtype}{list(value.shape)}"
        raise UncloneError(f"Cannot make up an input of {wanted}. Give --inputs.") from error


def profile(program: Lowered | bytes, inputs: Inputs, data_path: str | None = None) -> Profile:
    """Profile each method for which `inputs` has flat inputs. A `Lowered` adds source lines."""
    lowered, buffer = (program, program.buffer) if isinstance(program, Lowered) else (None, program)
    described = pte.read_program(buffer)
    findings, dump = _probe(buffer, described, inputs, data_path, times=True)
    calls, methods = etdump.read_calls(dump), []
    for name, count in findings["calls"].items():
        calls = calls[probe.WARM_UP_CALLS :]
        operators = operator_times(described.methods[name], calls[:count], lowered)
        methods.append(MethodProfile(name, findings["seconds"][name], operators))
        calls = calls[count:]
    return Profile(methods, _memory(findings, described))


def memory_of(buffer: bytes, inputs: Inputs) -> Memory | None:
    described = pte.read_program(buffer)
    return _memory(_probe(buffer, described, inputs, None, times=False)[0], described)


def _memory(findings: dict[str, Any], program: pte.Program) -> Memory | None:
    if (found := findings["memory"]) is None:
        return None
    # Memory that the process had freed earlier is reused unseen, so a small part may come short.
    arena = arena_of(program.methods.values())
    weights, delegates = max(found["loaded"] - arena, 0), max(found["running"], 0)
    peak = max(found["peak"], weights + arena + delegates)
    return Memory(peak, weights, arena, delegates, peak - weights - arena - delegates)


def _probe(
    buffer: bytes, program: pte.Program, inputs: Inputs, data_path: str | None, times: bool
) -> tuple[dict[str, Any], bytes]:
    operators = {i.op for method in program.methods.values() for i in method.instructions}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.pte").write_bytes(buffer)
        job = {
            "path": str(folder / "model.pte"),
            "data_path": data_path,
            "inputs": {m: _with_a_cache(program.methods[m], given) for m, given in inputs.items()},
            "libraries": kernel_libraries(op.partition("::")[0] for op in operators),
            "times": times,
        }
        torch.save(job, folder / probe.JOB)
        # Run in that folder, so that no file in the user's own can shadow a Python module.
        command = [sys.executable, "-m", probe.__name__, name]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=name)
        if not (folder / probe.FINDINGS).exists():
            raise UncloneError(f"The program does not run: {_cause(done)}")
        dump = (folder / probe.EVENTS).read_bytes() if times else b""
        return json.loads((folder / probe.FINDINGS).read_text()), dump


def _with_a_cache(method: pte.Method, given: Sequence[Any]) -> list[Any]:
    """A file with `caller_cache` takes that behind the model's own inputs."""
    rest = (
        _invented(method, method.values[i], torch.Generator()) for i in method.inputs[len(given) :]
    )
    return [*given, *(tensor.zero_() for tensor in rest)]


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    errors = re.findall(r"^\w+Error: (.*)$", done.stderr, re.MULTILINE)
    reasons = runtime_messages(done.stderr)[:1] or errors[-1:]
    return f"{reasons[0].rstrip('.')}." if reasons else f"it ended with status {done.returncode}."
