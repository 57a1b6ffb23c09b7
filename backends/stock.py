"""Plain ExecuTorch lowering, to compare with."""

from __future__ import annotations

from typing import Any

from unclone.backends.runtime.runner import load_kernels
from unclone.fx_passes.core.programs import by_method

# isort: split
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from torch.export import ExportedProgram

from unclone.backends import registry
from unclone.backends.lowering import user_passes
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import quantization
from unclone.fx_passes.core.programs import operator_namespaces


def lower_stock(
    program: ExportedProgram | dict[str, ExportedProgram],
    *,
    backend: str = "xnnpack",
    fallback: str | None = None,
    reinplace: bool = False,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
) -> ExecutorchProgramManager:
    """Lower with ExecuTorch's own passes and defaults. `program` is left unchanged."""
    named = registry.chosen(backend, fallback)
    programs = by_method(program)
    modules = [one.graph_module for one in programs.values()]
    load_kernels(set().union(*map(operator_namespaces, modules)))
    edge = to_edge_transform_and_lower(
        {name: declared_sizes.independent_copy(one) for name, one in programs.items()},
        user_passes.of_backends(named) or None,
        [one.stock_partitioner() for one in named if one.stock_partitioner] or None,
        constant_methods=constant_methods,
        compile_config=compile_config or named[0].edge_config,
    )
    return edge.to_executorch(
        ExecutorchBackendConfig(
            run_reinplace_pass=reinplace,
            do_quant_fusion_and_const_prop=any(map(quantization.needs_fusion, modules)),
        )
    )
