"""Models that hf: cannot export, with what a user can do about each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import transformers

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.wording import cause, innermost_line

EXPORT_IT_YOURSELF = "Export it in a function of your own, and give FILE.py:NAME."


class Unsupported(UncloneError):
    """A model that hf: does not cover. `reason` ends a sentence that starts with its type."""

    def __init__(self, config: Any, reason: str, remedy: str = EXPORT_IT_YOURSELF) -> None:
        super().__init__(f"hf: cannot export this {config.model_type} model: it {reason}. {remedy}")
        self.remedy = remedy


@contextlib.contextmanager
def refusing(model: Any, reason: str) -> Iterator[None]:
    """Turns any other error into a refusal."""
    try:
        yield
    except UncloneError:
        raise
    except Exception as error:
        raise Unsupported(model.config, f"{reason}{place_and_cause(error)}") from error


def place_and_cause(error: Exception) -> str:
    line = os.path.basename(innermost_line(error, lambda path: "modeling_" in path))
    place = f" at {line}" if line else ""
    return f"{place} ({cause(error).rstrip('.')})"


def is_vision_language(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
