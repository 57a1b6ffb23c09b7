"""How far loading and running a .pte or .onnx file raises peak resident memory (Linux)."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from executorch.runtime import Runtime

# isort: split
import torch

from unclone.backends.profiling.resident import resident, restart_peak
from unclone.backends.runtime.runner import load_kernels


def peak_of(model: Path, calls: Sequence[tuple[torch.Tensor, ...]]) -> int:
    """In a fresh process."""
    with tempfile.NamedTemporaryFile() as file:
        torch.save(calls, file.name)
        command = [sys.executable, __file__, str(model), file.name]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def main(model: str, calls_file: str) -> None:
    calls = torch.load(calls_file)
    if model.endswith(".onnx"):
        import onnxruntime
    else:
        load_kernels(["llama", "quantized_decomposed"])
    before = restart_peak()
    if model.endswith(".onnx"):
        session = onnxruntime.InferenceSession(model)
        names = [given.name for given in session.get_inputs()]
        for inputs in calls:
            session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
    else:
        program = Runtime.get().load_program(model)
        for inputs in calls:
            program.load_method("forward").execute(inputs)
    print(resident("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
