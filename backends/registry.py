"""Finds a backend by its name, its delegate or its partitioner.

Each is imported on first use: most need packages of their own, and the command lists the names
before it has torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.core.errors import UncloneError

if TYPE_CHECKING:
    from unclone.backends.backend import Backend

# The module that defines each name, and its delegate's id in a file.
_BACKENDS = {
    "xnnpack": ("xnnpack.backend", "XnnpackBackend"),
    "portable": ("others.portable", None),
    "coreml": ("others.core_ml", "CoreMLBackend"),
    "vulkan": ("others.vulkan", "VulkanBackend"),
    "openvino": ("others.openvino", "OpenvinoBackend"),
}
CORTEX_MS = tuple(f"cortex-m{model}" for model in "0 0plus 3 4 7 23 33 35p 55 85".split())
NAMES = (*_BACKENDS, *CORTEX_MS)
FALLBACKS = ("xnnpack",)
# The families that a backend can choose its forms for. The first is the default.
PROCESSORS = ("arm", "x86")


def _module(name: str) -> Any:
    return importlib.import_module(f"unclone.backends.{name}")


def named(name: str) -> Backend:
    if name in CORTEX_MS:
        return _module("others.cortex_m").for_processor(name)
    if name not in _BACKENDS:
        raise UncloneError(f"Unknown backend {name!r}. Use one of {', '.join(NAMES)}.")
    return _module(_BACKENDS[name][0]).BACKEND


def chosen(name: str, fallback: str | None) -> list[Backend]:
    """The backend, and then the one that takes what it leaves."""
    first = named(name)
    if fallback is None:
        return [first]
    if fallback not in FALLBACKS:
        raise UncloneError(f"Unknown fallback {fallback!r}. Use {' or '.join(FALLBACKS)}.")
    first.require_suitable({"fallback": fallback})
    return [first, named(fallback)]


def of_delegate(delegate_id: str) -> Backend:
    for name, (_, own) in _BACKENDS.items():
        if own == delegate_id:
            return named(name)
    return _module("others.portable").of_unknown_delegate(delegate_id)


def of_partitioner(partitioner: Any) -> Backend:
    spec = getattr(partitioner, "delegation_spec", None)
    return of_delegate(spec.backend_id if spec else type(partitioner).__name__)


def of_pass_manager(manager: Any) -> Backend | None:
    """A pass manager that names a processor stands for that processor's backend."""
    name = getattr(getattr(manager, "target_config", None), "target_string", None)
    return _module("others.cortex_m").of_manager(manager) if name in CORTEX_MS else None
