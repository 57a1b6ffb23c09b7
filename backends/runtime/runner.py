"""Calls a .pte on the ExecuTorch runtime the way one calls the module."""

from __future__ import annotations

import importlib
import os
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from unclone.fx_passes.core import compat

# isort: split
from executorch.runtime import Runtime
from torch import Tensor

from unclone.backends import pte
from unclone.backends.lowered import Lowered, write_data
from unclone.backends.pte.edits.loop_counters import clear_counters_first
from unclone.backends.runtime.cache import Cache
from unclone.backends.runtime.cache_layout import CacheLayout, read_layout
from unclone.backends.runtime.keywords import InputNames
from unclone.backends.runtime.loaded_method import LoadedMethod
from unclone.fx_passes.core.errors import UncloneError

# These kernels ship with ExecuTorch, but are only registered once their module is imported.
_KERNEL_LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "torchao": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}

_LARGE_FILE = 1 << 28


def kernel_libraries(namespaces: Iterable[str]) -> list[str]:
    return sorted({_KERNEL_LIBRARIES[name] for name in namespaces if name in _KERNEL_LIBRARIES})


def load_kernels(namespaces: Iterable[str]) -> None:
    """Register the kernels of these operator namespaces, where the wheel has them."""
    for library in kernel_libraries(namespaces):
        importlib.import_module(library)


class Runner:
    """A loaded program with its own state.

    Given a `Lowered`, it takes arguments and returns results as the module does, and needs no
    `data_path`. Given bytes or a path, it takes flat inputs and treats every input that is not
    memory-planned as donated. A file that names its inputs, as one from `hf:` does, takes keywords
    either way.
    """

    def __init__(
        self,
        program: Lowered | bytes | str | os.PathLike[str],
        *,
        data_path: str | os.PathLike[str] | None = None,
    ) -> None:
        lowered = None
        if isinstance(program, (str, os.PathLike)):
            self._buffer = Path(program).read_bytes()
        elif isinstance(program, (bytes, bytearray, memoryview)):
            self._buffer = bytes(program)
        else:
            lowered, self._buffer = program, bytes(program.buffer)
        try:
            described = pte.read_program(self._buffer).methods
        except pte.InvalidProgram as error:
            raise UncloneError(f"Cannot load the program: {error}.") from None
        # Otherwise a call that fails inside a loop would make the next one skip turns.
        self._buffer = clear_counters_first(self._buffer)
        self._data_path = None if data_path is None else os.fspath(data_path)
        if lowered and data_path is None:
            self._data_path = write_data(lowered.manager, folder := tempfile.mkdtemp())
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._lock = threading.Lock()
        self._require_kernels(described.values())

        # The runtime gives all methods of a program the same arenas. That is how they share state,
        # but otherwise one method's temporaries would overwrite another's state.
        is_large = lowered is not None and len(self._buffer) >= _LARGE_FILE
        with _on_disk(self._buffer) if is_large else nullcontext(self._buffer) as source:
            self._programs = dict.fromkeys(described, self._load(source))
            if not _share_state(described.values()):
                for name in [name for name, m in described.items() if any(m.arenas.values())][1:]:
                    self._programs[name] = self._load(source)
        loaded = {name: self._load_method(method) for name, method in described.items()}
        self._layout = read_layout(
            described, lambda name: compat.execute(loaded[name], [], False)[0], self._data_path
        )
        names = InputNames.of(described)
        self._methods = {
            name: LoadedMethod(loaded[name], method, lowered, self._layout, names)
            for name, method in described.items()
        }
        # With `caller_cache`, what calls read and update. Set it to switch conversations.
        self.cache = Cache(self._layout) if self._layout else None

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    def new_cache(self) -> Cache:
        """An empty cache for another conversation. Set `cache` to it."""
        return Cache(self._cache_layout())

    def load_cache(self, path: str | os.PathLike[str]) -> tuple[Cache, int | None]:
        """What `Cache.save` wrote for this file, and the number of tokens that it was given."""
        return Cache.load(self._cache_layout(), path)

    def _cache_layout(self) -> CacheLayout:
        if self._layout is None:
            raise UncloneError("This file keeps its own state. Lower it with `caller_cache`.")
        return self._layout

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run("forward", *args, **kwargs)

    def run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method, update the inputs that it mutates, and return the user's outputs."""
        found = self._find(method)
        inputs = found.flatten(args, kwargs)
        with self._lock:
            outputs = found.call(inputs, self.cache, write_back=True)
        return found.unflatten(outputs)

    def run_unpaged(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """`run` for donated caches in the model's own order. It reorders them, which is slow."""
        found = self._find(method)
        inputs = found.flatten(args, dict(kwargs))
        for position, layout in found.paged_inputs.items():
            inputs[position].view(-1).copy_(layout.in_pages(inputs[position]).flatten().clone())
        try:
            return self.run(method, *args, **kwargs)
        finally:
            for position, layout in found.paged_inputs.items():
                inputs[position].copy_(layout.from_pages(inputs[position]).clone())

    def run_flat(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Call a method on flat inputs and return all its outputs, mutated inputs first."""
        with self._lock:
            return self._find(method).call(inputs, self.cache, write_back=False)

    def consumed_inputs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        """The arguments whose contents this call would leave undefined: donated, not mutated."""
        found = self._find(method)
        inputs = found.flatten(args, kwargs)
        return [inputs[position] for position in found.consumed]

    def _find(self, method: str) -> LoadedMethod:
        if method not in self._methods:
            raise UncloneError(f"No method {method!r}. The program has {', '.join(self._methods)}.")
        return self._methods[method]

    def _require_kernels(self, methods: Collection[pte.Method]) -> None:
        for delegate in {i.op for m in methods for i in m.instructions if i.kind == "delegate"}:
            if not Runtime.get().backend_registry.is_available(delegate):
                raise UncloneError(
                    f"This machine's runtime has no {delegate}, which the file needs."
                )
        operators = {i.op for m in methods for i in m.instructions if i.kind == "kernel"}
        load_kernels(operator.partition("::")[0] for operator in operators)
        if missing := operators - Runtime.get().operator_registry.operator_names:
            raise UncloneError(
                f"The runtime has no kernel for {', '.join(sorted(missing))}. "
                "Load the library that registers it first."
            )

    def _load(self, source: bytes | Path) -> Any:
        try:
            return Runtime.get().load_program(source, data_path=self._data_path)
        except RuntimeError as error:
            raise UncloneError(f"The runtime cannot load the program: {error}") from error

    def _load_method(self, method: pte.Method) -> Any:
        try:
            return self._programs[method.name].load_method(method.name)
        except RuntimeError as error:
            remedy = "" if self._data_path else " If its weights are in a .ptd, pass data_path."
            raise UncloneError(f"The runtime cannot load it: {error}.{remedy}") from error


@contextmanager
def _on_disk(buffer: bytes) -> Iterator[Path]:
    """The runtime keeps a copy of a buffer. A file it holds open, and drops what it has packed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            (path := Path(folder, "program.pte")).write_bytes(buffer)
        except OSError as error:
            raise UncloneError(
                f"Cannot write the program to {folder}, to run it: {error.strerror}. "
                "Set TMPDIR to another folder."
            ) from None
        yield path


def _share_state(methods: Iterable[pte.Method]) -> bool:
    """Whether several methods have a tensor at one place, with a name or outside arena 1."""
    places: Counter[tuple[int, int, str | None]] = Counter()
    for method in methods:
        tensors = [value for value in method.values if isinstance(value, pte.Tensor)]
        places.update(
            {(t.mem_id, t.offset, t.name) for t in tensors if t.mem_id and (t.mem_id > 1 or t.name)}
        )
    return any(count > 1 for count in places.values())
