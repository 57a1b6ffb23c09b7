"""Everything that has to happen before `to_edge` decomposes a program."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import overload

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from unclone.fx_passes import passes, state
from unclone.fx_passes.core import filled_attention, ops
from unclone.fx_passes.core.cache_storage import CacheOptions, PagedCache
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import stored as stored_tensors
from unclone.fx_passes.core.programs import sync_outputs
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter
from unclone.fx_passes.core.values import is_dense_tensor
from unclone.fx_passes.rules.paging import page_caches


@overload
def prepare(
    program: ExportedProgram, *, exact: bool = ..., record: Record | None = ...
) -> ExportedProgram: ...


@overload
def prepare(
    program: Mapping[str, ExportedProgram], *, exact: bool = ..., record: Record | None = ...
) -> dict[str, ExportedProgram]: ...


def prepare(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    *,
    exact: bool = False,
    record: Record | None = None,
) -> ExportedProgram | dict[str, ExportedProgram]:
    """Repair state updates, then rewrite updates, attention and constants, in a copy.

    Give all methods of one `.pte` together: a buffer that none of them updates is a constant.
    """
    record = Record() if record is None else record
    several = isinstance(program, Mapping)
    given = program if isinstance(program, Mapping) else {"forward": program}
    methods = functional_methods(given, record)
    for method in methods.values():
        rewrite_method(method, record, Options(exact))
    return methods if several else methods["forward"]


def require_exported(program: ExportedProgram) -> None:
    passes.require_program(program)
    if program.dialect == "EDGE":
        raise UncloneError(
            "This program has already been through `to_edge`. "
            "Pass the result of torch.export.export."
        )


def input_names(programs: Mapping[str, ExportedProgram]) -> set[str]:
    return {str(name) for one in programs.values() for name in one.graph_signature.user_inputs}


def functional_methods(
    programs: Mapping[str, ExportedProgram], record: Record
) -> dict[str, ExportedProgram]:
    for program in programs.values():
        require_exported(program)
    inputs = input_names(programs)
    methods = {
        name: state.functionalize(program, inputs, stand_ins=state.StandIns(record))
        for name, program in programs.items()
    }
    share_state(methods)
    return methods


def updated_buffers(methods: Mapping[str, ExportedProgram]) -> Counter[str]:
    """For each buffer that is state, the number of methods that write it back."""
    signatures = (method.graph_signature for method in methods.values())
    return Counter(name for one in signatures for name in one.buffers_to_mutate.values())


def share_state(methods: Mapping[str, ExportedProgram]) -> None:
    """Make a buffer that one of these functional methods updates state in all of them."""
    updated = set(updated_buffers(methods))
    _require_one_name_per_state(methods, updated)
    for method in methods.values():
        state.declare_state(method, updated)


def rewrite_method(method: ExportedProgram, record: Record, options: Options) -> None:
    passes.run_rules(method, passes.BEFORE_DECOMPOSITION, record, options)
    state.separate_lookalike_views(method)


def page_state(
    methods: Mapping[str, ExportedProgram],
    records: Mapping[str, Record],
    options: Options,
    storage: CacheOptions,
    inputs: Mapping[str, Collection[str]],
) -> list[PagedCache]:
    """Store caches in pages. Run it after `rewrite_method`, and only where the app agrees."""
    if all(ops.kind(n) != filled_attention.KIND for m in methods.values() for n in m.graph.nodes):
        return []
    rewriters = {n: Rewriter(m, m.graph_module, records[n], options) for n, m in methods.items()}
    caches = page_caches(rewriters, storage, inputs)
    for name, method in methods.items():
        sync_outputs(method)
        passes.run_rules(method, passes.AFTER_PAGING, records[name], options)
    return caches


def _require_one_name_per_state(programs: Mapping[str, ExportedProgram], updated: set[str]) -> None:
    """Modules share a buffer by holding the same tensor, but methods by using the same name."""
    stored = [
        (method, spec, tensor)
        for method, program in programs.items()
        for _, spec, tensor in stored_tensors(program)
        if is_dense_tensor(tensor)
    ]
    states = [
        (method, spec, tensor)
        for method, spec, tensor in stored
        if spec.kind == InputKind.BUFFER and spec.target in updated and tensor.numel()
    ]
    for (method, spec, tensor), (other_method, other_spec, other) in itertools.product(
        states, stored
    ):
        same_tensor = tensor.data_ptr() == other.data_ptr()
        if method == other_method or same_tensor == (spec.target == other_spec.target):
            continue
        problem = "are one tensor" if same_tensor else _difference(tensor, other_spec, other)
        both = f"{spec.target!r} of {method} and {other_spec.target!r} of {other_method}"
        if problem:
            raise UncloneError(
                f"{both} {problem}, but methods share state by name. Give shared state the same "
                "attribute path in each module, and other state different ones."
            )
        if method < other_method:
            # Copies of one module, or programs loaded from files, are meant to share.
            warnings.warn(f"{both} are different tensors, and become one state.", stacklevel=2)


def _difference(state: torch.Tensor, spec: InputSpec, other: torch.Tensor) -> str | None:
    if spec.kind != InputKind.BUFFER:
        return "are not both buffers"
    if (state.shape, state.dtype) != (other.shape, other.dtype):
        return "differ in shape or dtype"
    same_start = torch.allclose(state, other, rtol=0, atol=0, equal_nan=True)
    return None if same_start else "start from different values"
