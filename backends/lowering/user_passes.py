"""The Edge passes that run before ours, as a list: the user's, and those of a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_manager import PassManager

from unclone.backends import registry
from unclone.backends.backend import Backend
from unclone.fx_passes.core import compat, programs
from unclone.fx_passes.core.errors import UncloneError


class ProgramPass(ExportedProgramPassBase):
    """A function as a pass. It gets a copy, which it edits or replaces."""

    def __init__(
        self,
        edit: Callable[[ExportedProgram], ExportedProgram | None],
        backend: Backend | None = None,
    ) -> None:
        self._edit, self.backend = edit, backend

    def __call__(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return self.call(exported_program)

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        programs.require_program(exported_program)
        program = compat.copy_program(exported_program)
        return ExportedProgramPassResult(self._edit(program) or program, True)


def _run_manager(manager: Any, program: ExportedProgram) -> ExportedProgram:
    if isinstance(manager, ExportedProgramPassManager):
        return manager(program).exported_program
    return compat.transform(program, manager)


def as_list(given: Any) -> list[Any]:
    """A flat list of passes, from a pass manager, a pass, or a list of either."""
    if isinstance(given, PassManager):
        if backend := registry.of_pass_manager(given):
            return of_backends([backend])
        # Given a manager, ExecuTorch would drop all other passes.
        return [ProgramPass(functools.partial(_run_manager, given))]
    if isinstance(given, (list, tuple)):
        return [one for item in given for one in as_list(item)]
    if isinstance(given, type) or not (given is None or callable(given)):
        raise UncloneError(
            f"Expected a pass, a pass manager or a list of them, got {given!r}."
            + (" Pass an instance of that class." if isinstance(given, type) else "")
        )
    return [] if given is None else [given]


def backends_of(passes: Iterable[Any]) -> list[Backend]:
    return [one.backend for one in passes if isinstance(one, ProgramPass) and one.backend]


def of_backends(backends: Iterable[Backend]) -> list[ProgramPass]:
    return [ProgramPass(one.edge_pass, one) for one in backends if one.edge_pass]
