"""What Core ML, Vulkan and OpenVINO have in common."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable
from typing import Any

from unclone.backends.backend import Backend
from unclone.fx_passes.attention.products import rewrite_attention
from unclone.fx_passes.core.errors import UncloneError

_QUANTIZED_FOR_XNNPACK = (
    "unclone quantizes for XNNPACK's kernels. Leave it out, or quantize the model yourself with "
    "that backend's quantizer."
)
_NO_LOOPS = "it needs attention in a loop of ours, which that backend cannot run. Leave it out."


def compiler(
    name: str, title: str, delegate: str, partitioner: Callable[[], Any], **fields: Any
) -> Backend:
    """A backend that compiles whole partitions, and fuses attention by itself."""
    refuses = {
        **dict.fromkeys(
            ("quantize", "qlinear", "qembedding", "target_size"), _QUANTIZED_FOR_XNNPACK
        ),
        **dict.fromkeys(("cache_dtype", "rolling_cache"), _NO_LOOPS),
        "fit": "it plans the memory inside its delegate. Leave it out.",
        "keep_portable": "only XNNPACK's partitioner can leave out one operator. Leave it out.",
    }
    fields.setdefault("stock_partitioner", partitioner)
    return Backend(
        name,
        title,
        delegate,
        refuses=refuses,
        partitioner=partitioner,
        instead={rewrite_attention: None},
        has_contiguous_ends=True,
        **fields,
    )


def imported(module: str, remedy: str) -> Any:
    """A module of ExecuTorch's backends. Some of them change the level of all logging."""
    level = logging.root.level
    try:
        return importlib.import_module(f"executorch.backends.{module}")
    except ImportError as error:
        raise UncloneError(f"This backend lacks a package ({error}). {remedy}") from error
    finally:
        logging.root.setLevel(level)
