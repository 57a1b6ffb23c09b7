"""ExecuTorch's own steps, in its own order, with quick decompositions and passes in place."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from torch.export import ExportedProgram

from unclone.fx_passes.tracing import internals
from unclone.fx_passes.tracing.decomposing import decomposed
from unclone.fx_passes.tracing.passes import in_place


class _QuicklyDecomposed(ExportedProgram):
    def run_decompositions(self, decomp_table: Any = None, *_: Any) -> ExportedProgram:
        return _as_quick(decomposed(self, decomp_table))


def _as_quick(program: ExportedProgram) -> ExportedProgram:
    duplicate = copy.copy(program)
    duplicate.__class__ = _QuicklyDecomposed
    return duplicate


def to_edge_transform_and_lower(
    programs: Mapping[str, ExportedProgram], *args: Any, **kwargs: Any
) -> EdgeProgramManager:
    quick = {name: _as_quick(program) for name, program in programs.items()}
    return internals.to_edge_and_lower_with(in_place)(quick, *args, **kwargs)


def to_executorch(
    edge: EdgeProgramManager, config: ExecutorchBackendConfig
) -> ExecutorchProgramManager:
    return internals.to_executorch_with(in_place)(edge, config)
