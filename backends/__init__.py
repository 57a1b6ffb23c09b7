"""Lowering: `lower`, the XNNPACK partitioner, the memory planner and the runner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.core.errors import DelegateFaultWarning as DelegateFaultWarning
from unclone.fx_passes.core.errors import DonationWarning as DonationWarning
from unclone.fx_passes.core.errors import PlannerWarning as PlannerWarning
from unclone.fx_passes.core.errors import QuantizationWarning as QuantizationWarning
from unclone.fx_passes.core.errors import SharedStateWarning as SharedStateWarning
from unclone.fx_passes.core.errors import SlowKernelWarning as SlowKernelWarning
from unclone.fx_passes.core.errors import UncloneError as UncloneError

if TYPE_CHECKING:
    from unclone.backends.lowered import Lowered as Lowered
    from unclone.backends.lowering.entry import lower as lower
    from unclone.backends.lowering.recipe import check_export as check_export
    from unclone.backends.lowering.recipe import export_recipe as export_recipe
    from unclone.backends.memory.planner import ArenaPlanner as ArenaPlanner
    from unclone.backends.quantization.entry import lower_quantized as lower_quantized
    from unclone.backends.quantization.loss import measure_loss as measure_loss
    from unclone.backends.report import Report as Report
    from unclone.backends.runtime.cache import Cache as Cache
    from unclone.backends.runtime.runner import Runner as Runner
    from unclone.backends.verify.diagnosis import lower_verified as lower_verified
    from unclone.backends.xnnpack.backend import separate_packed_weights as separate_packed_weights
    from unclone.backends.xnnpack.copy_config import PARTITIONER_CONFIGS as PARTITIONER_CONFIGS
    from unclone.backends.xnnpack.copy_config import AtenCopyConfig as AtenCopyConfig
    from unclone.backends.xnnpack.copy_config import CopyConfig as CopyConfig
    from unclone.backends.xnnpack.forms.passes import JoinPartitions as JoinPartitions
    from unclone.backends.xnnpack.partitioning.partitioner import (
        CopyAwarePartitioner as CopyAwarePartitioner,
    )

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
# A type checker cannot compute this list. It takes each `import x as x` above for an export.
if not TYPE_CHECKING:
    __all__ = [*_MODULES, *(name for name in dir() if name.endswith(("Error", "Warning")))]


def __getattr__(name: str) -> Any:
    # On first use, so that the command and the `.pte` reader start without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("unclone.fx_passes.core.compat")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
