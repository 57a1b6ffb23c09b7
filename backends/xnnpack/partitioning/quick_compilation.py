"""Compiles XNNPACK's delegates with its own passes, which here run in place."""

from __future__ import annotations

import copy
from typing import Any

from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram

from unclone.fx_passes.core import compat, ops
from unclone.fx_passes.tracing import internals
from unclone.fx_passes.tracing.passes import in_place

# These passes first export their patterns, which takes seconds. Each has this operator in all.
PATTERNS_HAVE = {"ConvertToSDPAPass": "any", "ConvertToUpsampleBilinear2d": "upsample_bilinear2d"}


class QuickXnnpackBackend(BackendDetails):
    """Makes the same delegates as `XnnpackBackend`. Call `name_as_xnnpack` on the result."""

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        # `preprocess` copies one partition at a time, and not its weights.
        return edge_program

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        kinds = {None, *map(ops.kind, edge_program.graph.nodes)}

        def quick(passes: list[type]) -> list[type]:
            return [in_place(one) for one in passes if PATTERNS_HAVE.get(one.__name__) in kinds]

        preprocess = internals.xnnpack_preprocess_with(quick)
        return preprocess(compat.copy_program(edge_program), compile_specs)


def compiling_quickly(partitioner: Any) -> Any:
    """A copy of the partitioner that sends its partitions here."""
    duplicate, specs = copy.copy(partitioner), partitioner.delegation_spec.compile_specs
    duplicate.delegation_spec = DelegationSpec(QuickXnnpackBackend.__name__, specs)
    return duplicate


def name_as_xnnpack(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if getattr(module, "backend_id", None) == QuickXnnpackBackend.__name__:
            compat.rename_backend(module, XnnpackBackend.__name__)
