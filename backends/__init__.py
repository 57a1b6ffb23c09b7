"""Lowering: `lower`, the XNNPACK partitioner, the memory planner and the runner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.errors import (
    DelegateFaultWarning,
    DonationWarning,
    SharedStateWarning,
    UncloneError,
)

if TYPE_CHECKING:
    from unclone.backends.copy_config import PARTITIONER_CONFIGS, AtenCopyConfig, CopyConfig
    from unclone.backends.diagnosis import lower_verified
    from unclone.backends.lowering import Lowered, lower
    from unclone.backends.memory.planner import ArenaPlanner
    from unclone.backends.partitioner import CopyAwarePartitioner
    from unclone.backends.recipe import check_export, export_recipe
    from unclone.backends.report import Report
    from unclone.backends.runner import Runner
    from unclone.backends.xnnpack_forms import JoinPartitions

__all__ = [
    "PARTITIONER_CONFIGS",
    "ArenaPlanner",
    "AtenCopyConfig",
    "CopyAwarePartitioner",
    "CopyConfig",
    "DelegateFaultWarning",
    "DonationWarning",
    "JoinPartitions",
    "Lowered",
    "Report",
    "Runner",
    "SharedStateWarning",
    "UncloneError",
    "check_export",
    "export_recipe",
    "lower",
    "lower_verified",
]

_MODULES = {
    "PARTITIONER_CONFIGS": "copy_config",
    "ArenaPlanner": "memory.planner",
    "AtenCopyConfig": "copy_config",
    "CopyAwarePartitioner": "partitioner",
    "CopyConfig": "copy_config",
    "JoinPartitions": "xnnpack_forms",
    "Lowered": "lowering",
    "Report": "report",
    "Runner": "runner",
    "check_export": "recipe",
    "export_recipe": "recipe",
    "lower": "lowering",
    "lower_verified": "diagnosis",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command and the checker start without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("unclone.fx_passes.compat")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
