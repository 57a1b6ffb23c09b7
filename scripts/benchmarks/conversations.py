"""A chat's memory and speed with each way to store its cache, and the time to resume one."""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

# isort: split
import torch
from models import SMOLLM
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor

from unclone.backends import pte
from unclone.backends.profiling.resident import resident, restart_peak
from unclone.backends.runtime.cache import Cache
from unclone.backends.runtime.cache_layout import read_layout
from unclone.backends.runtime.runner import load_kernels

_FLAGS = """--qlinear 8da4w --qembedding 8w --max_seq_len 4096 --max_prompt_len 512
    --logits last --no-verify""".split()
_FILES = {
    "float32": [],
    "float16": ["--cache_dtype", "float16"],
    "int8": ["--cache_dtype", "int8"],
    "float32, the caller's": ["--caller_cache"],
    "int8, the caller's": ["--cache_dtype", "int8", "--caller_cache"],
}
_POSITIONS, _PIECE, _SAVED = (32, 512, 2048, 4000), 500, 2000
_MB = 1e6


class _Chat:
    """On ExecuTorch's own binding, which maps the file. `Runner` would hold a copy of it."""

    def __init__(self, path: Path, methods: dict[str, pte.Method]) -> None:
        self._program = program = Runtime.get().load_program(path)
        self._method, self._described = program.load_method("forward"), methods["forward"]
        ask = lambda name: program.load_method(name).execute([])[0]  # noqa: E731
        self.layout = read_layout(methods, ask)
        self.use(Cache(self.layout) if self.layout else None)

    def use(self, cache: Cache | None) -> None:
        self.cache = cache
        self._rest = cache.tensors(self.layout, self._described) if cache and self.layout else []

    def call(self, given: tuple[Tensor, Tensor], _: int = 0) -> Tensor:
        return self._method.execute([*given, *self._rest])[0]

    def fill(self, tokens: int) -> None:
        for start in range(0, tokens, _PIECE):
            self.call(_tokens(start, min(_PIECE, tokens - start)))


def _tokens(position: int, count: int = 1) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(100, 9000, (1, count), generator=torch.Generator().manual_seed(position))
    return tokens, torch.arange(position, position + count)


def _methods(path: Path) -> dict[str, pte.Method]:
    methods = pte.read_program(path.read_bytes()).methods
    # Their delegates would keep the file's bytes in memory.
    return {name: dataclasses.replace(method, delegates=()) for name, method in methods.items()}


def _memory_in_python(path: Path) -> dict[str, Any]:
    """The binding locks the whole embedding in memory, which an app need not do."""
    described, idle = _methods(path), restart_peak()
    chat = _Chat(path, described)
    chat.fill(300)
    return {"Python, at 300": f"{(resident('VmRSS') - idle) / _MB:.0f}"}


def _memory_in_cpp(path: Path) -> dict[str, Any]:
    if not (host := path.with_name("chat_memory")).exists():
        wheel = Path(str(distribution("executorch").locate_file("executorch")))
        parts = ("", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized")
        command = [
            *("g++", "-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-o", host),
            *(Path(__file__).with_name("chat_memory.cpp"), "-isystem", wheel / "include"),
            *("-isystem", wheel / "include/executorch/runtime/core/portable_type/c10"),
            *(f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-Wl,--no-as-needed"),
            *(f"-lexecutorch{part}" for part in parts),
        ]
        subprocess.run(list(map(str, command)), check=True)
    return dict(json.loads(subprocess.check_output([host, path])))


def _resume(path: Path) -> dict[str, Any]:
    """The first process computes and saves. The second one resumes."""
    chat, saved = _Chat(path, _methods(path)), path.with_suffix(".cache")
    assert chat.layout and chat.cache
    chat.call(_tokens(0))
    start, is_saved = time.perf_counter(), saved.exists()
    if is_saved:
        chat.use(Cache.load(chat.layout, saved)[0])
    else:
        chat.fill(_SAVED)
    seconds = time.perf_counter() - start
    if not is_saved:
        chat.cache.save(saved, _SAVED)
    return {"seconds": seconds, "logits": chat.call(_tokens(_SAVED)).tolist()}


def _in_a_new_process(job: str, path: Path) -> dict[str, Any]:
    command = [sys.executable, __file__, "--job", job, str(path)]
    done = subprocess.run(command, capture_output=True, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _lowered(folder: Path, flags: list[str]) -> Path:
    path = folder / f"smollm{''.join(flags)}.pte"
    if not path.exists():
        command = [Path(sys.executable).with_name("unclone"), "lower", f"hf:{SMOLLM}", *_FLAGS]
        outputs = ["-o", path, "--report", path.with_suffix(".json")]
        samples = ["--samples", Path(__file__).with_name("prose.txt")]
        subprocess.run(list(map(str, [*command, *flags, *outputs, *samples])), check=True)
    return path


def _seconds(paths: dict[str, Path], steps: dict[str, Any]) -> dict[str, float]:
    chats = {name: _Chat(path, _methods(path)) for name, path in paths.items()}
    for chat in chats.values():
        # Unwritten memory is all one page of zeros, which is faster to read than a real cache.
        chat.fill(4095)
    calls = {
        f"{name}/{step}": partial(chat.call, given)
        for step, given in steps.items()
        for name, chat in chats.items()
    }
    return interleaved(calls, 2)


def measure(folder: Path, loads: int) -> None:
    paths = {name: _lowered(folder, flags) for name, flags in _FILES.items()}
    if not loads:
        return
    # A call at position 0 would clear the cache.
    steps = {f"at {at}": _tokens(at) for at in _POSITIONS} | {"256 at 1": _tokens(1, 256)}
    runs = [_seconds(paths, steps) for _ in range(loads)]
    seconds = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    rows = []
    for name, path in paths.items():
        row = {"cache": name}
        for step, (_, positions) in steps.items():
            own, plain = (seconds[f"{one}/{step}"] for one in (name, "float32"))
            row[step] = f"{len(positions) / own:.0f} ({plain / own:.2f}×)"
        error = json.loads(path.with_suffix(".json").read_text())["loss"]["error"]
        memory = _memory_in_cpp(path) | _in_a_new_process("memory", path)
        rows.append(row | {"KL": f"{error:.4f}"} | memory)
    print_table(rows)
    for name in (name for name, flags in _FILES.items() if "--caller_cache" in flags):
        (saved := paths[name].with_suffix(".cache")).unlink(missing_ok=True)
        computed, resumed = (_in_a_new_process("resume", paths[name]) for _ in range(2))
        print(
            f"{name}: {_SAVED} tokens take {computed['seconds']:.2f} s to compute, and "
            f"{resumed['seconds']:.3f} s to load from {saved.stat().st_size / _MB:.0f} MB. "
            f"The same logits: {computed['logits'] == resumed['logits']}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=5, help="0 only lowers, for use with --keep")
    parser.add_argument("--keep", type=Path, help="a folder for the files, which are then reused")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    quiet()
    load_kernels(["quantized_decomposed"])
    set_threads(2)
    if options.job:
        job, path = options.job
        print(json.dumps((_memory_in_python if job == "memory" else _resume)(Path(path))))
        return
    with tempfile.TemporaryDirectory() as folder:
        measure(options.keep or Path(folder), options.loads)


if __name__ == "__main__":
    main()
