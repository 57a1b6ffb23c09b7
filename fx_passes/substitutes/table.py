"""The one table of library functions that `torch.export` cannot trace, and how they are swapped."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from unclone.fx_passes.core import compat
from unclone.fx_passes.substitutes import detection, norms, speech

_DETECTION, _VITS = "torchvision.models.detection", "transformers.models.vits.modeling_vits"
# By module and name. Each takes the original function, and then that one's arguments.
SUBSTITUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch.nn.functional", "batch_norm"): norms.batch_norm,
    ("torch.nn.functional", "_verify_batch_size"): norms.refuse_a_single_value,
    ("torch.nn.functional", "_verify_spatial_size"): norms.refuse_a_single_value,
    ("torchvision.ops.boxes", "nms"): detection.nms,
    ("torchvision.ops.boxes", "batched_nms"): detection.batched_nms,
    ("torchvision.ops.poolers", "_multiscale_roi_align"): detection.multiscale_roi_align,
    (f"{_DETECTION}._utils", "BoxCoder.decode"): detection.decode,
    (f"{_DETECTION}.ssd", "SSD.postprocess_detections"): detection.ssd_detections,
    (_VITS, "VitsAttention._get_relative_embeddings"): speech.relative_embeddings,
    (_VITS, "VitsAttention._relative_position_to_absolute_position"): speech.by_key,
    (_VITS, "VitsAttention._absolute_position_to_relative_position"): speech.by_distance,
    (_VITS, "_unconstrained_rational_quadratic_spline"): speech.spline,
}


@contextlib.contextmanager
def exportable_libraries() -> Iterator[None]:
    """While this is entered, the functions of `SUBSTITUTES` are ones that export can trace."""
    with contextlib.ExitStack() as stack:
        for (module, name), substitute in SUBSTITUTES.items():
            if function := _found(module, name):
                stack.enter_context(_swapped(function, substitute))
        yield


def _found(module: str, name: str) -> types.FunctionType | None:
    """None if the library is not loaded, or is of a version that lacks it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found and inspect.unwrap(found)


@contextlib.contextmanager
def _swapped(function: types.FunctionType, substitute: Callable[..., Any]) -> Iterator[None]:
    """The function's code is replaced, so that it makes no difference who has imported it."""
    code, name = function.__code__, f"_unclone_{function.__name__}"
    if name in function.__globals__:
        yield
        return
    original = compat.rebound(function)

    def call(*args: Any) -> Any:
        # Dynamo, which traces the bodies of `cond` and of loops, cannot follow a substitute.
        return (
            original(*args) if torch.compiler.is_dynamo_compiling() else substitute(original, *args)
        )

    # Dynamo remembers a function's parameters, so the new code has the same ones.
    parameters = ", ".join(code.co_varnames[: code.co_argcount])
    function.__code__ = eval(f"lambda {parameters}: {name}({parameters})").__code__
    function.__globals__[name] = call
    try:
        yield
    finally:
        function.__code__ = code
        del function.__globals__[name]
