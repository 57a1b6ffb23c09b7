"""Everything that has to happen before `to_edge` decomposes a program."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import overload

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from unclone.fx_passes import passes, state
from unclone.fx_passes.errors import UncloneError
from unclone.fx_passes.record import Record
from unclone.fx_passes.rewriter import Options
from unclone.fx_passes.values import stored_tensor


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
    methods = functional_methods(program if isinstance(program, Mapping) else {"forward": program})
    for method in methods.values():
        rewrite_method(method, record, Options(exact))
    return methods if several else methods["forward"]


def functional_methods(programs: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    for program in programs.values():
        passes.require_program(program)
        if program.dialect == "EDGE":
            raise UncloneError(
                "This program has already been through `to_edge`. "
                "Pass the result of torch.export.export."
            )
    methods = {name: state.functionalize(program) for name, program in programs.items()}
    updated = {
        buffer
        for method in methods.values()
        for buffer in method.graph_signature.buffers_to_mutate.values()
    }
    _require_one_name_per_state(programs, updated)
    for method in methods.values():
        state.declare_state(method, updated)
    return methods


def rewrite_method(method: ExportedProgram, record: Record, options: Options) -> None:
    passes.run_rewrites(method, passes.BEFORE_DECOMPOSITION, record, options)
    state.separate_lookalike_views(method)


def _require_one_name_per_state(programs: Mapping[str, ExportedProgram], updated: set[str]) -> None:
    """Modules share a buffer by holding the same tensor, but methods by using the same name."""
    stored = [
        (method, str(spec.target), tensor)
        for method, program in programs.items()
        for spec in program.graph_signature.input_specs
        if spec.kind != InputKind.USER_INPUT
        and type(tensor := stored_tensor(program, spec)) in (torch.Tensor, torch.nn.Parameter)
    ]
    states = [entry for entry in stored if entry[1] in updated and entry[2].numel()]
    for (method, name, tensor), (other_method, other_name, other) in itertools.product(
        states, stored
    ):
        if method == other_method:
            continue
        problem = None
        if name != other_name and tensor.data_ptr() == other.data_ptr():
            problem = "are one tensor"
        elif name == other_name and (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
            problem = "differ in shape or dtype"
        elif name == other_name and not torch.allclose(tensor, other, 0, 0, equal_nan=True):
            problem = "start from different values"
        if problem:
            raise UncloneError(
                f"{name!r} of {method} and {other_name!r} of {other_method} {problem}, but methods "
                "share state by name. Give shared state the same attribute path in each module, "
                "and other state different ones."
            )
