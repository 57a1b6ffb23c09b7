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
from dataclasses import replace
from pathlib import Path
from typing import Any

from unclone.fx_passes.core import compat

# isort: split
import torch
from executorch.runtime import Runtime
from torch import Tensor

from unclone.backends import pte
from unclone.backends.lowered import Lowered, write_data
from unclone.backends.pte.edits.loop_counters import clear_counters_first
from unclone.backends.runtime.arguments import ConstantArgument, TensorArgument, why_sizes_are_wrong
from unclone.backends.runtime.cache import Cache
from unclone.backends.runtime.cache_layout import CacheLayout, read_layout
from unclone.backends.runtime.keywords import InputNames
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.values import byte_range, overlap

# These kernels ship with ExecuTorch, but are only registered once their module is imported.
_KERNEL_LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "torchao": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}

_LARGE_FILE = 1 << 28

# Only the report says which preconditions a file has.
_A_PRECONDITION = (
    ". The call breaks a precondition of the file: an assertion, or the bound of a size that "
    "depends on data. The report of its lowering lists them as `checked`."
)


class CallFailed(UncloneError):
    """The runtime took the arguments, and a kernel or a delegate then failed."""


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
            name: _LoadedMethod(loaded[name], method, lowered, self._layout, names)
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

    def _find(self, method: str) -> _LoadedMethod:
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


class _LoadedMethod:
    def __init__(
        self,
        loaded: Any,
        described: pte.Method,
        lowered: Lowered | None,
        layout: CacheLayout | None,
        names: InputNames,
    ) -> None:
        self._loaded, self._name = loaded, described.name
        self._described = described
        self._layout = layout if layout and self._name in layout.inputs else None
        if self._layout:
            own = len(described.inputs) - len(self._layout.inputs[self._name])
            described = replace(described, inputs=described.inputs[:own])
        signature = lowered.signatures.get(described.name) if lowered else None
        self.paged_inputs = signature.paged_inputs if signature else {}
        self._checks = _checks(lowered, self._name) if lowered else ""
        self._in_spec = signature.in_spec if signature else None
        self._out_spec = signature.out_spec if signature else None
        self._mutated = list(signature.mutated_inputs) if signature else []
        self._names = list(signature.input_names) if signature else []
        labels = [f"Input {name!r}" for name in names.methods.get(self._name, self._names)]
        labels = labels or [f"Input {position}" for position in range(len(described.inputs))]

        values = [described.values[index] for index in described.inputs]
        tensors = {i: value for i, value in enumerate(values) if isinstance(value, pte.Tensor)}
        self._tensors = list(tensors)
        self._donated = [i for i, tensor in tensors.items() if tensor.mem_id is None]
        self._refusal = _binding_fault(described, self._donated)
        if lowered:
            donations = {d.input for d in lowered.report.donations if d.method == described.name}
            self._donated = [i for i in self._donated if i in donations]
        self.consumed = [i for i in self._donated if i not in self._mutated]
        self._written = sorted({*self._donated, *self._mutated})
        program = lowered.manager.exported_program(self._name) if lowered and self._names else None
        exported = user_inputs(program) if program else values
        self._arguments: list[TensorArgument | ConstantArgument] = [
            TensorArgument(label, tensors[i], i in self._donated)
            if i in tensors
            else ConstantArgument(label, exported[i] if values[i] is None else values[i], values[i])
            for i, label in enumerate(labels)
        ]
        self._size_conditions = size_conditions.noted(program.graph) if program else []

        plain = pytree.tree_structure((tuple(range(len(values))), {}))
        self._takes_flat = self._in_spec in (None, plain)
        self._keywords = names if self._takes_flat and self._name in names.methods else None
        self._extra_outputs = self._out_spec is not None and (
            len(described.outputs) != len(self._mutated) + self._out_spec.num_leaves
        )
        self._returns_leaf = self._out_spec is not None and self._out_spec.is_leaf()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        if self._takes_flat and not kwargs:
            return args
        if self._keywords:
            return self._keywords.in_order(self._name, args, kwargs)
        if self._in_spec is None:
            raise UncloneError(
                f"Method {self._name!r} takes only positional arguments, since the file does not "
                "name its inputs."
            )
        # What was exported as a positional argument may still be passed by its name.
        position = 0
        for index, child in enumerate(self._in_spec.child(0).children()):
            if index == len(args) and child.is_leaf() and self._names[position] in kwargs:
                args = (*args, kwargs.pop(self._names[position]))
            position += child.num_leaves
        try:
            return self._in_spec.flatten_up_to((args, kwargs))
        except ValueError:
            positional, keywords = pytree.tree_unflatten(self._names, self._in_spec)
            parts = [*map(str, positional), *(f"{key}={value}" for key, value in keywords.items())]
            raise UncloneError(
                f"The arguments do not match those that were exported: "
                f"{self._name}({', '.join(parts)})."
            ) from None

    def unflatten(self, outputs: list[Any]) -> Any:
        if self._extra_outputs:
            raise UncloneError(
                f"Method {self._name!r} has other outputs than the module, as when that mutates a "
                "parameter. Keep state in buffers, or call run_flat."
            )
        if self._returns_leaf or (self._out_spec is None and len(outputs) == 1):
            return outputs[0]
        if self._out_spec is None:
            return tuple(outputs)
        return pytree.tree_unflatten(outputs, self._out_spec)

    def call(self, given: Sequence[Any], cache: Cache | None, write_back: bool) -> list[Any]:
        if self._refusal:
            raise UncloneError(self._refusal)
        if len(given) != len(self._arguments):
            raise UncloneError(
                f"Method {self._name!r} takes {len(self._arguments)} inputs, not {len(given)}."
            )
        # This list keeps converted inputs alive while the runtime points into them.
        inputs = [arg.prepare(value) for arg, value in zip(self._arguments, given, strict=True)]
        if self._layout:
            if not isinstance(cache, Cache):
                raise UncloneError(
                    f"`cache` is a {type(cache).__name__}. Get one from `new_cache`."
                )
            inputs += cache.tensors(self._layout, self._described)
        if self._written and len(self._tensors) > 1:
            self._refuse_overlap(given)
        try:
            results = compat.execute(self._loaded, inputs, clone_outputs=False)
        except RuntimeError as error:
            # The file checks its preconditions itself, but gives only an error's number.
            if wrong := why_sizes_are_wrong(self._size_conditions, given, self._names):
                raise CallFailed(
                    f"Method {self._name!r} does not take these sizes: {wrong}."
                ) from None
            is_a_check = "aten::scalar_tensor" in str(error)
            checks = self._checks or (_A_PRECONDITION if is_a_check else "")
            message = f"The runtime failed in method {self._name!r}: {error}{checks}"
            raise CallFailed(message) from error

        skipped = len(self._mutated) if write_back else 0
        outputs = [self._keep(result, inputs) for result in results[skipped:]]
        for position, result in zip(self._mutated[:skipped], results, strict=False):
            if result.data_ptr() != given[position].data_ptr():
                given[position].detach().copy_(result)
        return outputs

    def _refuse_overlap(self, given: Sequence[Any]) -> None:
        for written in self._written:
            for other in self._tensors:
                if other != written and overlap(given[written], given[other]):
                    first, second = self._arguments[written], self._arguments[other]
                    raise UncloneError(
                        f"{first.label} is {'donated' if first.donated else 'mutated'}, and shares "
                        f"memory with i{second.label[1:]}. Pass a clone as one of them."
                    )

    def _keep(self, result: Any, inputs: list[Any]) -> Any:
        """A result that outlives the call: a view of its donated tensor, or else a copy."""
        if not isinstance(result, Tensor):
            return result
        address = result.data_ptr()
        for position in self._donated:
            donor = inputs[position]
            start, end = byte_range(donor)
            if not start <= address < end:
                continue
            storage = donor.untyped_storage()
            offset, misaligned = divmod(address - storage.data_ptr(), result.itemsize)
            if not misaligned:
                view = torch.empty(0, dtype=result.dtype)
                return view.set_(storage, offset, result.shape, result.stride())
        return result.clone()


def _checks(lowered: Lowered, method: str) -> str:
    """A sentence for each of the method's preconditions, of which any may have failed a call."""
    checked = (d for d in lowered.report.decisions if (d.method, d.action) == (method, "checked"))
    reasons = dict.fromkeys(decision.reason for decision in checked)
    return "".join(f". {reason[0].upper()}{reason[1:].removesuffix('.')}" for reason in reasons)


def _binding_fault(method: pte.Method, unplanned: list[int]) -> str | None:
    """Why the Python bindings cannot call this method correctly, if they cannot."""
    for position in unplanned:
        # They give each unplanned output new storage. An input that is also an output then points
        # at that storage, and no longer at the caller's data.
        if method.inputs[position] in method.outputs and compat.BINDINGS_REDIRECT_RETURNED_INPUTS:
            return (
                f"Method {method.name!r} returns its unplanned input {position}, which ExecuTorch "
                f"{compat.EXECUTORCH_VERSION}'s Python bindings get wrong. Use ExecuTorch 1.6."
            )
    return None
