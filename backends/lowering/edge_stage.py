"""From prepared methods to a partitioned Edge program, with no more tracing than is needed."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower
from torch.export import ExportedProgram

from unclone.backends.lowering.edge_check import EdgeCheck
from unclone.backends.lowering.pipeline import Pipeline, is_xnnpack
from unclone.backends.xnnpack import alike_partitions
from unclone.backends.xnnpack.held_linears import HeldLinears
from unclone.backends.xnnpack.weight_cache import separate_packed_weights
from unclone.fx_passes.core import compat
from unclone.fx_passes.passes import run_rules


def to_partitioned_edge(
    methods: Mapping[str, ExportedProgram],
    pipeline: Pipeline,
    their_passes: Mapping[str, list[Any]],
    config: EdgeCompileConfig | None,
    constant_methods: dict[str, Any] | None,
    generate_etrecord: bool,
) -> tuple[EdgeProgramManager, Exception | None]:
    """The program, and what Edge's verifier has against it."""
    checks, passes, partitioners = [], {}, {}
    for name, method in methods.items():
        chosen = pipeline.partitioners[name]
        checks.append(EdgeCheck(config, chosen))
        passes[name] = [*their_passes[name], *pipeline.edge_passes(name), checks[-1]]
        partitioners[name] = list(map(alike_partitions.sharing_passes, chosen))
        # Unless a pass of the user's, or the record, would see what stands in.
        if is_xnnpack(chosen) and not their_passes[name] and not generate_etrecord:
            passes[name].append(held := HeldLinears())
            run_rules(method, [held.hold], held.record, held.options)
    edge = to_edge_transform_and_lower(
        dict(methods),
        transform_passes=passes,
        partitioner=partitioners,
        constant_methods=constant_methods,
        compile_config=compat.without_verifier(copy.deepcopy(config)),
        generate_etrecord=generate_etrecord,
    )
    for name in methods:
        alike_partitions.name_as_xnnpack(edge.exported_program(name))
    separate_packed_weights(edge)
    return edge, next((check.objection for check in checks if check.objection), None)
