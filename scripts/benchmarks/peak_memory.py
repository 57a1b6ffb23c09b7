"""Prints how far loading and running a .pte or .onnx file raises peak resident memory (Linux)."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from executorch.runtime import Runtime

# isort: split
import torch

from unclone.backends.runtime.runner import load_kernels


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def main(model: str, inputs_file: str) -> None:
    inputs = torch.load(inputs_file)
    if model.endswith(".onnx"):
        import onnxruntime
    else:
        load_kernels(["llama", "quantized_decomposed"])
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    if model.endswith(".onnx"):
        session = onnxruntime.InferenceSession(model)
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
        for _ in range(2):
            session.run(None, feed)
    else:
        program = Runtime.get().load_program(model)
        for _ in range(2):
            program.load_method("forward").execute(inputs)
    print(_status("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
