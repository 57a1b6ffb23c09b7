"""ExecuTorch's own kernels, without any delegate."""

import functools

from executorch.runtime import Runtime

from unclone.backends.backend import Backend

_NO_DYNAMIC_ACTIVATIONS = (
    "only XNNPACK has kernels for linear layers with dynamic 8-bit activations. "
    "Use that backend, or --qlinear 8w."
)

BACKEND = Backend(
    "portable",
    "the portable kernels",
    runs_here=True,
    is_known=True,
    refuses={
        **dict.fromkeys(("qlinear 8da4w", "qlinear 8da8w", "target_size"), _NO_DYNAMIC_ACTIVATIONS),
        "fallback": "they take every operator. Leave it out.",
    },
)


@functools.cache
def of_unknown_delegate(delegate_id: str) -> Backend:
    runs_here = Runtime.get().backend_registry.is_available(delegate_id)
    return Backend(delegate_id, delegate_id, delegate_id, runs_here)
