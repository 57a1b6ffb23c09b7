"""The user's own Edge passes as a list, in whichever form ExecuTorch takes them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_manager import PassManager

from unclone.fx_passes.core import compat, ops, origin, shapes
from unclone.fx_passes.core.errors import UncloneError

_CORTEX_M = "executorch.backends.cortex_m."
# These are right on raw integers: operands and result share one scale, and bounds are converted.
_NEED_NO_SCALES = frozenset(
    """clamp hardtanh minimum maximum amin amax max_pool2d max_pool2d_with_indices
    upsample_nearest2d""".split()
)


class _RunManager(ExportedProgramPassBase):
    """Runs a pass manager as one pass. Given a manager, ExecuTorch would drop all other passes."""

    def __init__(self, manager: Any) -> None:
        require_named_processor(manager)
        self.manager = manager

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        program = self._run(exported_program)
        if _is_cortex_m(self.manager):
            _refuse_unconverted(program)
        return ExportedProgramPassResult(program, True)

    def _run(self, program: ExportedProgram) -> ExportedProgram:
        if isinstance(self.manager, ExportedProgramPassManager):
            return self.manager(program).exported_program
        if not _is_cortex_m(self.manager):
            return compat.transform(program, self.manager)
        # Before 1.6, the Cortex-M manager transforms only the program that it holds.
        holder = copy.copy(self.manager)
        holder.exported_program = program
        return holder.transform()


def _refuse_unconverted(program: ExportedProgram) -> None:
    """Raise if the Cortex-M passes took an operator's scales, but gave it no integer kernel."""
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


def require_named_processor(manager: Any) -> None:
    """Given no target, the Cortex-M passes assume an M55, whose scratch is too small for an M4.

    The manager does not remember whether it was given one. So an M55 counts as named only with
    its instruction set, which the default leaves out.
    """
    if _is_cortex_m(manager):
        target = manager.target_config
        if target.cpu.name == "M55" and target.isa is None:
            raise UncloneError(
                "Name your Cortex-M, since a file for one is wrong on another. Give the pass "
                "manager `target_config=CortexMTargetConfig(cpu=CortexM.M4)`, or the like. An M55 "
                "looks like ExecuTorch's default, so for that add `isa=cmsis_nn.Backend.MVE`."
            )


def _is_cortex_m(manager: object) -> bool:
    return any(base.__module__.startswith(_CORTEX_M) for base in type(manager).__mro__)


def as_list(given: Any) -> list[Any]:
    """A flat list of passes, from a pass manager, a pass, or a list of either."""
    if isinstance(given, PassManager):
        return [_RunManager(given)]
    if isinstance(given, (list, tuple)):
        return [one for item in given for one in as_list(item)]
    if isinstance(given, type) or not (given is None or callable(given)):
        raise UncloneError(
            f"Expected a pass, a pass manager or a list of them, got {given!r}."
            + (" Pass an instance of that class." if isinstance(given, type) else "")
        )
    return [] if given is None else [given]


def by_method(given: Any, methods: Iterable[str]) -> dict[str, list[Any]]:
    is_named = isinstance(given, Mapping)
    return {name: as_list(given.get(name) if is_named else given) for name in methods}


def target_cortex_m(passes: Iterable[Any]) -> bool:
    return any(isinstance(one, _RunManager) and _is_cortex_m(one.manager) for one in passes)


def cortex_m_config() -> EdgeCompileConfig:
    """The Cortex-M compile config. Without it, linear layers silently stay on float kernels."""
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config

    return cortex_m_edge_compile_config()
