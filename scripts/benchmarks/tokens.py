"""Lowers a language model with the command, and calls its file on ExecuTorch's own binding."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import torch

from unclone.backends.profiling.resident import resident, restart_peak
from unclone.backends.runtime.runner import load_kernels

FOUR_BITS = "--qlinear 8da4w --qembedding 8w --no-calibration".split()
CHAT = "--max_seq_len 256 --max_prompt_len 128 --logits last".split()


def lowered(model: object, path: Path, *flags: object) -> Path:
    """A file that exists is used again."""
    if not path.exists():
        start = time.perf_counter()
        command = (
            sys.executable,
            "-m",
            "unclone.scripts",
            "lower",
            f"hf:{model}",
            "-o",
            path,
            *flags,
        )
        subprocess.run(list(map(str, command)), check=True)
        print(f"{path.name} took {time.perf_counter() - start:.0f} s", flush=True)
    return path


class Loaded:
    def __init__(self, path: Path, data: Path | None = None) -> None:
        load_kernels(["quantized_decomposed"])
        self._program = Runtime.get().load_program(path, data_path=data)
        self._method = self._program.load_method("forward")

    def call(self, count: int, step: int) -> Any:
        """So many tokens at position 32. Each step has others, and so other experts."""
        tokens = (torch.arange(count) * 101 + step * 37)[None] % 4000
        return self._method.execute([tokens, torch.arange(32, 32 + count)])


def resident_bytes(path: Path, data: Path | None = None) -> int:
    """In a fresh process, after a prompt and some tokens."""
    command = [sys.executable, __file__, *map(str, filter(None, (path, data)))]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


if __name__ == "__main__":
    load_kernels(["quantized_decomposed"])
    idle = restart_peak()
    file = Loaded(*map(Path, sys.argv[1:]))
    for number in range(20):
        file.call(1 if number else 128, number)
    print(resident("VmRSS") - idle)
