"""Cortex-M. It has no delegate: its passes swap quantized operators for CMSIS-NN's kernels."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch.export import ExportedProgram

from unclone.backends.backend import Backend
from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.errors import UncloneError

try:
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.backends.cortex_m.target_config import CortexMTargetConfig
except ImportError as error:
    raise UncloneError(
        f'Cortex-M needs {error.name}. In a clone of unclone, run: pip install ".[cortex-m]"'
    ) from error

# These are right on raw integers: operands and result share one scale, and bounds are converted.
_NEED_NO_SCALES = frozenset(
    """clamp hardtanh minimum maximum amin amax max_pool2d max_pool2d_with_indices
    upsample_nearest2d""".split()
)
_REFUSES = {
    **dict.fromkeys(
        ("quantize", "qlinear", "target_size"),
        "its kernels take only what ExecuTorch's CortexMQuantizer writes. Quantize with that.",
    ),
    "fallback": "a microcontroller has no XNNPACK. Leave it out.",
}


def for_processor(name: str) -> Backend:
    target = CortexMTargetConfig.from_target_string(name)
    return _running(CortexMPassManager(None, target_config=target))


def of_manager(manager: Any) -> Backend:
    """Given no target, the passes assume an M55, whose scratch is too small for an M4.

    The manager does not remember whether it was given one. So an M55 counts as named only with
    its instruction set, which the default leaves out.
    """
    if manager.target_config.cpu.name == "M55" and manager.target_config.isa is None:
        raise UncloneError(
            "Name your Cortex-M, since a file for one is wrong on another. In place of the pass "
            'manager, give backend="cortex-m4" or the like.'
        )
    return _running(manager)


def _running(manager: Any) -> Backend:
    return Backend(
        manager.target_config.target_string,
        "Cortex-M",
        refuses=_REFUSES,
        is_known=True,
        edge_pass=functools.partial(_convert, manager),
        # Without it, linear layers silently stay on float kernels.
        edge_config=cortex_m_edge_compile_config(),
    )


def _convert(manager: Any, program: ExportedProgram) -> ExportedProgram:
    # Before 1.6, the manager transforms only the program that it holds.
    holder = copy.copy(manager)
    holder.exported_program = program
    converted = holder.transform()
    _refuse_unconverted(converted)
    return converted


def _refuse_unconverted(program: ExportedProgram) -> None:
    """Raise if the passes took an operator's scales, but gave it no integer kernel."""
    for node in program.graph.nodes:
        kind = ops.kind(node)
        if not node.meta.get(compat.FOLDED_QUANTIZATION) or not ops.schema(node) or "::" in kind:
            continue
        operands = map(shapes.value, filter(shapes.is_tensor, node.all_input_nodes))
        is_on_integers = not all(operand.is_floating_point() for operand in operands)
        if is_on_integers and kind not in _NEED_NO_SCALES and not ops.is_copy(node):
            raise UncloneError(
                f"The Cortex-M passes have no kernel for {origin.describe(node)} as it is "
                "quantized, and leave it to compute on the raw integers, which is wrong. Keep that "
                "layer in float, or write it with other operators."
            )
