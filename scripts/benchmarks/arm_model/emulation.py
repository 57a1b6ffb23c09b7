"""Builds the host and the plugin, and runs a file under qemu."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from arm_model.cores import Core

_SOURCES = Path(__file__).parent
# `.ci/arm` unpacks the aarch64 wheel beside the environment of the same ExecuTorch series.
_ARM = Path(sys.prefix).parent / "arm" / Path(sys.prefix).name
_LIBRARIES = ("", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized", "_threadpool")

Code = tuple[int, ...]


class Span(NamedTuple):
    """What ran between two readings of the clock."""

    lines_moved: list[int]
    runs: list[tuple[Code, int]]


class Emulated(NamedTuple):
    spans: list[Span]
    trace: bytes
    output: bytes


def _build(source: str, compiler: str, *flags: object, folder: Path = _ARM) -> Path:
    built = folder / f"model_{Path(source).stem}"
    if not built.exists() or built.stat().st_mtime < (_SOURCES / source).stat().st_mtime:
        partial = built.with_suffix(f".{os.getpid()}")
        command = [compiler, "-O2", _SOURCES / source, "-o", partial, *flags]
        subprocess.run(list(map(str, command)), check=True)
        partial.replace(built)
    return built


@functools.cache
def _host() -> Path:
    wheel = _ARM / "executorch"
    if not wheel.exists():
        sys.exit(f"The aarch64 libraries are missing. Run `bash .ci/arm {_ARM.name}`.")
    return _build(
        "host.cpp",
        "aarch64-linux-gnu-g++",
        *("-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        *("-isystem", wheel / "include"),
        *("-isystem", wheel / "include/executorch/runtime/core/portable_type/c10"),
        *("-rdynamic", f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-Wl,--no-as-needed"),
        *(f"-lexecutorch{suffix}" for suffix in (*_LIBRARIES, "_etdump")),
    )


def _ncnn_host(installed: Path) -> Path:
    flags = "-isystem", installed / "include", installed / "lib/libncnn.a", "-fopenmp"
    return _build("ncnn_host.cpp", "aarch64-linux-gnu-g++", *flags, folder=installed)


def _described_caches(core: Core) -> dict[str, bytes]:
    """ncnn sizes its tiles by these files."""
    files = {}
    for level, cache in enumerate(core.caches, start=1):
        facts = {"level": level, "type": "Data", "size": f"{cache.kib}K", "shared_cpu_map": 1}
        for name, value in facts.items():
            path = f"sys/devices/system/cpu/cpu0/cache/index{level - 1}/{name}"
            files[path] = f"{value}\n".encode()
    return files


def _described_machine(core: Core) -> dict[str, bytes]:
    """qemu looks for the guest's files here first, so the guest sees one core of this kind."""
    features = "fp asimd fphp asimdhp atomics asimdrdm asimddp"
    identity = {"implementer": "0x41", "architecture": 8, "variant": "0x1", "part": hex(core.part)}
    described = "".join(f"CPU {name}\t: {value}\n" for name, value in identity.items())
    files = {f"sys/devices/system/cpu/{name}": "0\n" for name in ("possible", "present", "online")}
    files["proc/cpuinfo"] = (
        f"processor\t: 0\nFeatures\t: {features}\n{described}CPU revision\t: 0\n"
    )
    return {name: text.encode() for name, text in files.items()}


def emulate(pte: bytes, inputs: Sequence[torch.Tensor], core: Core) -> Emulated:
    spans, (trace, output) = _run(_host(), {"model.pte": pte}, inputs, core, ["trace", "output"])
    return Emulated(spans, trace, output)


def emulate_ncnn(
    installed: Path, model: Path, inputs: Sequence[torch.Tensor], core: Core
) -> tuple[list[Span], bytes]:
    """A span for each layer, and the output. `installed` has ncnn's library for aarch64."""
    files = {f"model{kind}": model.with_suffix(kind).read_bytes() for kind in (".param", ".bin")}
    files |= _described_caches(core)
    spans, (output,) = _run(_ncnn_host(installed), files, inputs, core, ["output"])
    return spans, output


def _run(
    host: Path,
    files: dict[str, bytes],
    inputs: Sequence[torch.Tensor],
    core: Core,
    results: list[str],
) -> tuple[list[Span], list[bytes]]:
    plugin = _build("plugin.c", "gcc", "-shared", "-fPIC")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
        for path, data in (files | _described_machine(core)).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        for position, tensor in enumerate(inputs):
            tensor.numpy().tofile(folder / str(position))
        caches = "".join(f",cache={one.kib << 10},ways={one.ways}" for one in core.caches)
        # Both cores have the same instructions, and qemu 7.2 knows only the big one by name.
        qemu = ["qemu-aarch64", "-L", name, "-cpu", "cortex-a76"]
        counting = ["-plugin", f"{plugin},log={folder / 'log'}{caches}"]
        sizes = [" ".join(map(str, tensor.shape)) for tensor in inputs]
        done = subprocess.run(
            [*qemu, *counting, host, name, *sizes], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"The file does not run on the emulated core:\n{done.stderr}")
        stored = [(folder / file).read_bytes() for file in results]
        return _spans((folder / "log").read_text()), stored


def _spans(log: str) -> list[Span]:
    code: dict[str, Code] = {}
    spans = []
    for kind, *words in map(str.split, log.splitlines()):
        if kind == "code":
            code[words[0]] = tuple(map(int, words[1:]))
        else:
            runs = [(code[block], int(n)) for block, n in (word.split(":") for word in words[3:])]
            spans.append(Span(list(map(int, words[:3])), runs))
    # The runtime counts time from its first reading.
    return spans[1:]
