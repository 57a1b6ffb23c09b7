"""Runs Edge's verifier once. Left on, it traces the program anew after every stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram

from unclone.fx_passes.core import compat, origin, programs
from unclone.fx_passes.core.errors import UncloneError


def objection(
    program: ExportedProgram, config: EdgeCompileConfig | None, partitioners: Sequence[Any]
) -> Exception | None:
    """It is no refusal: the verifier's tables lag behind the kernels, so the runtime decides."""
    preserved = [op for one in partitioners for op in _preserved(one, program)]
    try:
        EXIREdgeDialectVerifier(config, preserve_ops=preserved)(program)
    except (compat.SpecViolationError, AssertionError) as error:
        return error
    return _doubt_about(program)


def _doubt_about(program: ExportedProgram) -> Exception | None:
    """The verifier lets through some operators that most kernels cannot run."""
    for node in programs.all_nodes(program.graph_module):
        results = compat.pytree.tree_leaves(node.meta.get("val"))
        if any(torch.is_tensor(result) and result.is_complex() for result in results):
            return UncloneError(f"few kernels take complex numbers, as {origin.describe(node)} has")
    return None


def _preserved(partitioner: Any, program: ExportedProgram) -> list[Any]:
    if isinstance(partitioner, XnnpackPartitioner):
        # Ours lists only those that it finds, and it looks for them in the ATen dialect.
        return XnnpackPartitioner.ops_to_not_decompose(partitioner, program)[0]
    return partitioner.ops_to_not_decompose(program)[0]
