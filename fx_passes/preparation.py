"""Everything that has to happen before `to_edge` decomposes a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import overload

from torch.export import ExportedProgram

from unclone.fx_passes import passes, state
from unclone.fx_passes.errors import UncloneError
from unclone.fx_passes.record import Record
from unclone.fx_passes.rewriter import Options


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
        passes.run_rewrites(method, passes.BEFORE_DECOMPOSITION, record, Options(exact))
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
    for method in methods.values():
        state.declare_state(method, updated)
    return methods
