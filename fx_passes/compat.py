"""The one module that touches ExecuTorch's private names and knows what differs by version."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unclone.fx_passes import versions

EXECUTORCH_VERSION = versions.installed("executorch")
TORCH_VERSION = versions.installed("torch")
versions.require_matching(EXECUTORCH_VERSION, TORCH_VERSION)

# isort: off
# First of all: loaded after the quantized kernels, 1.6 runs XNNPACK at half speed.
import executorch.runtime  # noqa: E402, F401

# isort: on

_SINCE_1_6 = versions.series(EXECUTORCH_VERSION) >= (1, 6)

# Before 1.6, `index_put_` rejects negative indices and `accumulate`.
INDEX_PUT_IS_COMPLETE = _SINCE_1_6


def execute(method: Any, inputs: Sequence[Any], clone_outputs: bool) -> list[Any]:
    """Call a runtime method. Without `clone_outputs`, results point into its memory."""
    if _SINCE_1_6:
        return list(method.execute(inputs, clone_outputs=clone_outputs))
    return list(method._method(inputs, clone_outputs=clone_outputs))
