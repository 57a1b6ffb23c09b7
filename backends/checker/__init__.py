"""An independent check of a finished .pte. It shares no code with the passes or the planner."""

from unclone.backends.checker.capture import capture_intent
from unclone.backends.checker.findings import Finding
from unclone.backends.checker.intent import Intent
from unclone.backends.checker.program import check

__all__ = ["Finding", "Intent", "capture_intent", "check"]
