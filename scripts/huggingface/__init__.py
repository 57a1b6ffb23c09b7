"""Exports Hugging Face models. `kinds/` has one file for each kind of model."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unclone.scripts.huggingface.kinds.decoders import Decoder

__all__ = ["Decoder"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command can read `options` without importing torch.
    if name != "Decoder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.kinds.decoders").Decoder
