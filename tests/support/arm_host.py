"""Calls programs through a C++ `Module` on an emulated Arm processor. `.ci/arm` builds the host."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch

from unclone.backends import Runner, pte
from unclone.fx_passes.core import versions

_SERIES = "{}.{}".format(*versions.series(versions.installed("executorch")))
HOST = Path(__file__).resolve().parents[2] / ".venv" / "arm" / _SERIES / "host"
# The first has no half-precision arithmetic and no dot product, so XNNPACK rewrites more for it.
PROCESSORS = ("cortex-a53", "cortex-a76")
_SPOIL_FREED_MEMORY = "GLIBC_TUNABLES=glibc.malloc.perturb=123:glibc.malloc.tcache_count=0"
_DTYPES = {number: getattr(torch, name) for number, (name, _) in pte.SCALAR_TYPES.items()}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}


def why_unavailable():
    if not HOST.exists() or not shutil.which("qemu-aarch64"):
        return f"no Arm host: run .ci/arm {_SERIES}, which needs qemu-user and a cross compiler"
    return None


def compile_for_arm(source, executable):
    wheel = HOST.parent / "executorch"
    includes = [wheel / "include", wheel / "include/executorch/runtime/core/portable_type/c10"]
    libraries = ("", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized", "_threadpool")
    command = [
        *("aarch64-linux-gnu-g++", "-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
        *(f"-isystem{path}" for path in includes),
        *(source, "-o", executable, f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib"),
        *("-Wl,--no-as-needed", *(f"-lexecutorch{name}" for name in libraries)),
    ]
    subprocess.run(list(map(str, command)), check=True)


def run_on_arm(*command):
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[1]]
    return subprocess.run([*qemu, *map(str, command)], capture_output=True, text=True)


@dataclass(frozen=True)
class Returned:
    """As an input: this output of the previous call, handed straight back without a copy."""

    position: int


class _Process:
    """One host serves many programs, since qemu translates the libraries anew at each start."""

    def __init__(self, processor):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, HOST],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "QEMU_SET_ENV": _SPOIL_FREED_MEMORY},
        )
        self.numbers = itertools.count()
        self.unused = []

    @property
    def is_alive(self):
        return self._child.poll() is None

    def send(self, *words, data=b""):
        quoted = (json.dumps(str(word), ensure_ascii=False) for word in words)
        self._child.stdin.write(" ".join(quoted).encode() + b"\n" + data)

    def words(self):
        return self._child.stdout.readline().decode().split()

    def read(self, count):
        return self._child.stdout.read(count)

    def require_ok(self):
        start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.flush()
        if (answer := self.words()) != ["ok"]:
            logged = os.pread(self._log.fileno(), 600, start).decode(errors="replace")
            what = " ".join(answer) or f"the host ended with status {self._child.wait()}"
            raise RuntimeError(f"{what}: {logged}")


_processes = {}


def _process(processor):
    # A forked worker must not talk to its parent's host.
    key = os.getpid(), processor
    if key not in _processes or not _processes[key].is_alive:
        _processes[key] = _Process(processor)
    return _processes[key]


def method_memory(buffer):
    """The bytes that C++ takes from the method allocator. Cortex-M's kernels get stand-ins."""
    host, method = _process(PROCESSORS[0]), pte.read_program(buffer).methods["forward"]
    absent = {i.op for i in method.instructions if i.op.startswith("cortex_m::")}
    with tempfile.NamedTemporaryFile(suffix=".pte") as file:
        Path(file.name).write_bytes(buffer)
        host.send("measure", 0, file.name, len(absent), *absent)
        host.require_ok()
        return int(host.words()[0])


def _in_memory_order(tensor):
    channels_last = tensor.dim() == 4 and tensor.permute(0, 2, 3, 1).is_contiguous()
    if tensor.is_contiguous() or channels_last:
        return list(range(tensor.dim())) if tensor.is_contiguous() else [0, 2, 3, 1]
    return list(tensor.dim_order())


def _bytes_of(tensor):
    flat = tensor.detach().permute(_in_memory_order(tensor)).reshape(-1)
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


class ArmModule:
    """A loaded program, called with flat inputs.

    `arena` is "default", "garbage" for memory that nobody cleared, "shared" for a `Module`
    with `share_memory_arenas`, or "in_memory" for one that is given the file's bytes, and no
    `.ptd`. All but the first use XNNPACK's weight cache, as phones do.
    """

    def __init__(self, buffer, processor=PROCESSORS[0], arena="default", data_path=None):
        assert not (arena == "in_memory" and data_path)
        self._host = host = _process(processor)
        self._number = next(host.numbers)
        self._methods = pte.read_program(buffer).methods
        while host.unused:
            host.send("drop", host.unused.pop())
        weakref.finalize(self, host.unused.append, self._number)
        with tempfile.NamedTemporaryFile(suffix=".pte") as file:
            Path(file.name).write_bytes(buffer)
            # The host outlives a test, and so has another working folder.
            data = Path(data_path).resolve() if data_path else "-"
            host.send("load", self._number, arena, file.name, data)
            host.require_ok()

    def call(self, method, inputs):
        """All outputs. What the runtime writes into a caller's tensor lands in `inputs`."""
        host, described = self._host, self._methods[method]
        host.send("call", self._number, method, len(inputs))
        for value, index in zip(inputs, described.inputs, strict=True):
            self._send(value, described.values[index])
        host.require_ok()
        outputs = [self._receive(inputs) for _ in range(int(host.words()[0]))]
        for tensor in filter(torch.is_tensor, inputs):
            _bytes_of(tensor).numpy()[:] = memoryview(host.read(tensor.nbytes))
        return outputs

    def _send(self, value, described):
        if isinstance(value, Returned):
            self._host.send("returned", value.position)
        elif isinstance(value, torch.Tensor):
            # Dimensions of size 1 fit several orders, and the runtime wants the file's.
            fits = value.permute(described.dim_order).is_contiguous()
            order = described.dim_order if fits else _in_memory_order(value)
            header = (_NUMBERS[value.dtype], value.dim(), *value.shape, *order, value.nbytes)
            self._host.send("tensor", *header, data=_bytes_of(value).numpy().tobytes())
        elif isinstance(value, float):
            self._host.send("double", value)
        elif isinstance(value, int):
            self._host.send(type(value).__name__, int(value))
        else:
            self._host.send("none")

    def _receive(self, inputs):
        kind, *words = self._host.words()
        if kind != "tensor":
            scalars = {"int": int, "bool": lambda text: text == "1", "double": float}
            return scalars[kind](*words) if words else None
        dtype, rank, *layout, nbytes, holder, offset = map(int, words)
        tensor = torch.empty_permuted(layout[:rank], layout[rank:], dtype=_DTYPES[dtype])
        _bytes_of(tensor).numpy()[:] = memoryview(self._host.read(nbytes))
        if holder < 0:
            return tensor
        donor = inputs[holder]
        start = (donor.storage_offset() * donor.itemsize + offset) // tensor.itemsize
        return tensor.set_(donor.untyped_storage(), start, tensor.shape, tensor.stride())


@dataclass(frozen=True)
class _Method:
    module: ArmModule
    name: str

    def execute(self, inputs, clone_outputs):
        return self.module.call(self.name, inputs)

    # The name under which ExecuTorch 1.5 takes `clone_outputs`.
    _method = execute


class ArmRunner(Runner):
    """`Runner`'s way of calling, on one `ArmModule` for all methods."""

    def __init__(self, program, processor=PROCESSORS[0], arena="default", *, data_path=None):
        buffer = bytes(getattr(program, "buffer", program))
        self._module = ArmModule(buffer, processor, arena, data_path)
        super().__init__(program, data_path=data_path)

    def _load(self, _):
        return self._module

    def _load_method(self, method):
        return _Method(self._module, method.name)


def arm_runners(lowered, **options):
    """Runners that cover each processor and each kind of arena that the report allows."""
    methods = pte.read_program(lowered.buffer).methods.values()
    # The wheel has the LLM operators only in a library that needs torch.
    if why_unavailable() or any(
        i.op.startswith("llama::") for m in methods for i in m.instructions
    ):
        return
    needs = {requirement.kind for requirement in lowered.report.requirements}
    arenas = ["shared"] if "shared_arenas" in needs else ["default", "garbage"]
    pairs = zip(PROCESSORS, itertools.cycle(reversed(arenas)))
    every_pair = itertools.product(PROCESSORS, arenas)
    for processor, arena in every_pair if os.environ.get("UNCLONE_TEST_ALL") else pairs:
        yield f"{processor}, {arena} arena", ArmRunner(lowered, processor, arena, **options)
