"""The user's own Edge passes as a list, in whichever form ExecuTorch takes them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_manager import PassManager

from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError

_CORTEX_M = "executorch.backends.cortex_m."


class _RunManager(ExportedProgramPassBase):
    """Given to ExecuTorch as it is, a pass manager would replace all other passes, ours included."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        if isinstance(self.manager, ExportedProgramPassManager):
            return self.manager(exported_program)
        if not _is_cortex_m(self.manager):
            return ExportedProgramPassResult(compat.transform(exported_program, self.manager), True)
        # Before 1.6, it transforms only the program that it holds.
        holder = copy.copy(self.manager)
        holder.exported_program = exported_program
        return ExportedProgramPassResult(holder.transform(), True)


def _is_cortex_m(manager: object) -> bool:
    return any(base.__module__.startswith(_CORTEX_M) for base in type(manager).__mro__)


def as_list(given: Any) -> list[Any]:
    """From a pass manager, a pass, or a list of either."""
    if isinstance(given, PassManager):
        return [_RunManager(given)]
    if isinstance(given, (list, tuple)):
        return [one for item in given for one in as_list(item)]
    if isinstance(given, type) or not (given is None or callable(given)):
        raise UncloneError(
            f"Expected a pass, a pass manager or a list of them, got {given!r}."
            + (" Pass an instance of that class." if isinstance(given, type) else "")
        )
    return [] if given is None else [given]


def by_method(given: Any, methods: Iterable[str]) -> dict[str, list[Any]]:
    is_named = isinstance(given, Mapping)
    return {name: as_list(given.get(name) if is_named else given) for name in methods}


def target_cortex_m(passes: Iterable[Any]) -> bool:
    return any(isinstance(one, _RunManager) and _is_cortex_m(one.manager) for one in passes)


def cortex_m_config() -> EdgeCompileConfig:
    """Without it, linear layers would silently stay on float kernels."""
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config

    return cortex_m_edge_compile_config()
