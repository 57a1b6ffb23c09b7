"""Runs Edge's verifier once. Left on, it traces the program anew after every stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram

from unclone.fx_passes.core import compat


def objection(
    program: ExportedProgram, config: EdgeCompileConfig | None, partitioners: Sequence[Any]
) -> Exception | None:
    """It is no refusal: the verifier's tables lag behind the kernels, so the runtime decides."""
    preserved = [op for one in partitioners for op in _preserved(one, program)]
    try:
        EXIREdgeDialectVerifier(config, preserve_ops=preserved)(program)
    except (compat.SpecViolationError, AssertionError) as error:
        return error
    return None


def _preserved(partitioner: Any, program: ExportedProgram) -> list[Any]:
    if isinstance(partitioner, XnnpackPartitioner):
        # Ours lists only those that it finds, and it looks for them in the ATen dialect.
        return XnnpackPartitioner.ops_to_not_decompose(partitioner, program)[0]
    return partitioner.ops_to_not_decompose(program)[0]
