"""Graph rewrites that remove copies. They know no backend."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.core.errors import DonationWarning, UncloneError
from unclone.fx_passes.core.record import Decision, Record

if TYPE_CHECKING:
    from unclone.fx_passes.control_flow.recurrence import recurrent_loops
    from unclone.fx_passes.passes import (
        FoldConstants,
        MergeChains,
        RemoveBroadcasts,
        RemoveClones,
        RemoveCopies,
        RemoveIdentities,
        RewriteAttention,
        RewriteUpdates,
    )
    from unclone.fx_passes.preparation import prepare
    from unclone.fx_passes.substitutes.table import exportable_libraries

__all__ = [
    "Decision",
    "DonationWarning",
    "FoldConstants",
    "MergeChains",
    "Record",
    "RemoveBroadcasts",
    "RemoveClones",
    "RemoveCopies",
    "RemoveIdentities",
    "RewriteAttention",
    "RewriteUpdates",
    "UncloneError",
    "exportable_libraries",
    "prepare",
    "recurrent_loops",
]
_MODULES = {
    "exportable_libraries": "substitutes.table",
    "prepare": "preparation",
    "recurrent_loops": "control_flow.recurrence",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command and the `.pte` reader start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.core.compat")
    module = _MODULES.get(name, "passes")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
