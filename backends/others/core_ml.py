"""Core ML, for iOS and macOS."""

from __future__ import annotations

from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from torch.export import ExportedProgram

from unclone.backends.backend import When
from unclone.backends.others import common
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

_REMEDY = "Run: pip install coremltools"


@rule(Dialect.ATEN, exact=True)
def spell_out_epsilons(rewriter: Rewriter) -> None:
    """Its converter fails on an RMS norm that leaves the epsilon to PyTorch."""
    for node in rewriter.calls("rms_norm"):
        *operands, epsilon = ops.arguments(node).values()
        if epsilon is None:
            dtype = torch.promote_types(shapes.value(node).dtype, torch.float32)
            node.args = (*operands, torch.finfo(dtype).eps)


def _partitioner() -> Any:
    compiler = common.imported("apple.coreml.compiler.coreml_preprocess", _REMEDY)
    stock: Any = common.imported("apple.coreml.partition", _REMEDY).CoreMLPartitioner

    class InTheModelsPrecision(stock):
        def partition(self, exported_program: ExportedProgram) -> PartitionResult:
            has_state = bool(exported_program.graph_signature.buffers_to_mutate)
            specs = compiler.CoreMLBackend.generate_compile_specs(
                # By default it computes in float16, and nothing here could tell what that loses.
                compute_precision=compiler.ct.precision.FLOAT32,
                minimum_deployment_target=compiler.ct.target.iOS18 if has_state else None,
            )
            self.delegation_spec = DelegationSpec(BACKEND.delegate, specs)
            return super().partition(exported_program)

    return InTheModelsPrecision()


BACKEND = common.compiler(
    "coreml",
    "Core ML",
    "CoreMLBackend",
    _partitioner,
    rules={When.ATEN: [spell_out_epsilons]},
    holds_zero_state=True,
)
