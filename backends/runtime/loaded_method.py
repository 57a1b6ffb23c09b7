"""One method on the runtime: checks its arguments, calls it, and keeps its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unclone.backends import pte
from unclone.backends.lowered import Lowered
from unclone.backends.runtime.arguments import ConstantArgument, TensorArgument, why_sizes_are_wrong
from unclone.backends.runtime.cache import Cache
from unclone.backends.runtime.cache_layout import CacheLayout
from unclone.backends.runtime.keywords import InputNames
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.values import byte_range, overlap

# Only the report says which preconditions a file has.
_A_PRECONDITION = (
    ". The call breaks a precondition of the file: an assertion, or the bound of a size that "
    "depends on data. The report of its lowering lists them as `checked`."
)


class CallFailed(UncloneError):
    """The runtime took the arguments, and a kernel or a delegate then failed."""


class LoadedMethod:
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
