"""An independent check of a finished .pte. It shares no code with the passes or the planner."""

import importlib
from typing import TYPE_CHECKING, Any

from unclone.backends.checker.findings import Finding
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.program import check

if TYPE_CHECKING:
    from unclone.backends.checker.capture import capture_intent

__all__ = ["Finding", "Intent", "capture_intent", "check"]


def __getattr__(name: str) -> Any:
    # On first use, so that checking a file alone needs no torch.
    if name != "capture_intent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.capture").capture_intent
