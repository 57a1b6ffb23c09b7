"""Lowering: `lower`, the XNNPACK partitioner, the memory planner and the runner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.core.errors import (
    DelegateFaultWarning,
    DonationWarning,
    PlannerWarning,
    QuantizationWarning,
    SharedStateWarning,
    UncloneError,
)

if TYPE_CHECKING:
    from unclone.backends.lowered import Lowered
    from unclone.backends.lowering.entry import lower
    from unclone.backends.lowering.recipe import check_export, export_recipe
    from unclone.backends.memory.planner import ArenaPlanner
    from unclone.backends.quantization.entry import lower_quantized
    from unclone.backends.quantization.loss import measure_loss
    from unclone.backends.report import Report
    from unclone.backends.runtime.cache import Cache
    from unclone.backends.runtime.runner import Runner
    from unclone.backends.verify.diagnosis import lower_verified
    from unclone.backends.xnnpack.backend import separate_packed_weights
    from unclone.backends.xnnpack.copy_config import PARTITIONER_CONFIGS, AtenCopyConfig, CopyConfig
    from unclone.backends.xnnpack.forms.passes import JoinPartitions
    from unclone.backends.xnnpack.partitioning.partitioner import CopyAwarePartitioner

__all__ = [
    "PARTITIONER_CONFIGS",
    "ArenaPlanner",
    "AtenCopyConfig",
    "Cache",
    "CopyAwarePartitioner",
    "CopyConfig",
    "DelegateFaultWarning",
    "DonationWarning",
    "JoinPartitions",
    "Lowered",
    "PlannerWarning",
    "QuantizationWarning",
    "Report",
    "Runner",
    "SharedStateWarning",
    "UncloneError",
    "check_export",
    "export_recipe",
    "lower",
    "lower_quantized",
    "lower_verified",
    "measure_loss",
    "separate_packed_weights",
]

_MODULES = {
    "PARTITIONER_CONFIGS": "xnnpack.copy_config",
    "ArenaPlanner": "memory.planner",
    "AtenCopyConfig": "xnnpack.copy_config",
    "Cache": "runtime.cache",
    "CopyAwarePartitioner": "xnnpack.partitioning.partitioner",
    "CopyConfig": "xnnpack.copy_config",
    "JoinPartitions": "xnnpack.forms.passes",
    "Lowered": "lowered",
    "Report": "report",
    "Runner": "runtime.runner",
    "check_export": "lowering.recipe",
    "export_recipe": "lowering.recipe",
    "lower": "lowering.entry",
    "lower_quantized": "quantization.entry",
    "lower_verified": "verify.diagnosis",
    "measure_loss": "quantization.loss",
    "separate_packed_weights": "xnnpack.backend",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command and the `.pte` reader start without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("unclone.fx_passes.core.compat")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
