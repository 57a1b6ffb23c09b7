"""Runs Edge's verifier once. Left on, it traces the program anew after every stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram

from unclone.fx_passes.core import compat


class EdgeCheck(ExportedProgramPassBase):
    """The last pass before partitioning. It only notes an objection.

    The verifier's tables lag behind the kernels, so the runtime gets the last word.
    """

    def __init__(self, config: EdgeCompileConfig | None, partitioners: Sequence[Any]) -> None:
        self._config, self._partitioners = config, partitioners
        self.objection: Exception | None = None

    def __call__(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return self.call(exported_program)

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        preserved = [op for one in self._partitioners for op in _preserved(one, exported_program)]
        try:
            EXIREdgeDialectVerifier(self._config, preserve_ops=preserved)(exported_program)
        except (compat.SpecViolationError, AssertionError) as error:
            self.objection = error
        return ExportedProgramPassResult(exported_program, False)


def _preserved(partitioner: Any, program: ExportedProgram) -> list[Any]:
    if isinstance(partitioner, XnnpackPartitioner):
        # Ours lists only those that it finds, and it looks for them in the ATen dialect.
        return XnnpackPartitioner.ops_to_not_decompose(partitioner, program)[0]
    return partitioner.ops_to_not_decompose(program)[0]
