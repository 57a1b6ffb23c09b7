"""Runs Edge's verifier once. Left on, it traces the program anew after every stage."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram

from unclone.backends.backend import Backend
from unclone.fx_passes.core import compat, origin, programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.tracing import internals


def objection(
    program: ExportedProgram, config: EdgeCompileConfig | None, backends: Sequence[Backend]
) -> Exception | None:
    """It is no refusal: the verifier's tables lag behind the kernels, so the runtime decides."""
    preserved = [
        op
        for backend in backends
        for one in backend.partitioners
        for op in backend.kept_whole(one, program)
    ]
    # It is no core operator, but has a kernel.
    preserved.append(torch.ops.aten.repeat_interleave.Tensor)
    try:
        internals.edge_verifier(config, preserved)(program)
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
