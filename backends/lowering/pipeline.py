"""The stages around ExecuTorch's own, which `lower` and the recipe share."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from torch.export import ExportedProgram

from unclone.backends import checker
from unclone.backends.lowering import refusals, requirements
from unclone.backends.lowering.bodies import DelegateBodies
from unclone.backends.lowering.keep_portable import can_spare
from unclone.backends.lowering.method_planner import MethodPlanner, planners_for
from unclone.backends.memory.planner import Request
from unclone.backends.memory.tiling.fitting import Budget, Goal
from unclone.backends.runtime.runner import load_kernels
from unclone.backends.xnnpack import linears
from unclone.backends.xnnpack.forms.passes import BEFORE_EDGE, JoinPartitions
from unclone.backends.xnnpack.partitioner import CopyAwarePartitioner
from unclone.fx_passes.core import values
from unclone.fx_passes.core.errors import SharedStateWarning, UncloneError
from unclone.fx_passes.core.programs import operator_namespaces, stored
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options
from unclone.fx_passes.passes import CopyPass, RemoveCopies, run_rules
from unclone.fx_passes.preparation import (
    page_state,
    rewrite_method,
    shared_buffers,
    updated_buffers,
)


def default_partitioners(backend: str) -> list[Any]:
    if backend not in ("xnnpack", "portable"):
        raise UncloneError(f"Unknown backend {backend!r}. Use 'xnnpack' or 'portable'.")
    return [CopyAwarePartitioner()] if backend == "xnnpack" else []


def for_method(given: Sequence[Any] | Mapping[str, Sequence[Any]], name: str) -> list[Any]:
    return list(given.get(name, ()) if isinstance(given, Mapping) else given)


def is_xnnpack(partitioners: Sequence[Any]) -> bool:
    return bool(partitioners) and can_spare(list(partitioners))


def prefers_loops(partitioners: Sequence[Any], exact: bool) -> bool:
    """Whether recurrent layers of a fixed length become loops too. Other backends have none."""
    return not exact and can_spare(list(partitioners))


def _sizes_of_state(methods: Mapping[str, ExportedProgram]) -> list[int]:
    updated = updated_buffers(methods)
    sizes = {
        spec.target: tensor.nbytes
        for method in methods.values()
        for _, spec, tensor in stored(method)
        if spec.target in updated
    }
    return list(sizes.values())


class Pipeline:
    """Rewrites functional methods in place, and supplies what their later stages need."""

    def __init__(
        self,
        methods: Mapping[str, ExportedProgram],
        config: ExecutorchBackendConfig,
        partitioners: Mapping[str, Sequence[Any]],
        donated: Mapping[str, list[int]],
        exact: bool,
        store_zero_state: bool = False,
        in_place_kernels: bool = True,
        fit: Budget | None = None,
    ) -> None:
        for method in methods.values():
            refusals.refuse_uncounted_loops(method)
        namespaces = set().union(*(operator_namespaces(m.graph_module) for m in methods.values()))
        load_kernels(namespaces)
        # Weights in a separate file can be swapped, so nothing may be computed from them here.
        self._options = (
            Options(exact, values.LITERALS) if config.external_constants else Options(exact)
        )
        shared = shared_buffers(methods)
        common = Request(
            Record(),
            # Stored zeros are likely to equal a constant, which the emitter gets wrong with names.
            left_to_clearing=updated_buffers(methods)
            if config.emit_mutable_buffer_names
            else shared,
            store_zero_state=store_zero_state,
            in_place_kernels=in_place_kernels,
            goal=None if fit is None else Goal("", fit, exact, _sizes_of_state(methods)),
        )
        self.partitioners = partitioners
        self.planners = planners_for(methods, config, donated, common)
        self.requirements = []
        if shared and any(planner.places_state for planner in self.planners.values()):
            self.requirements.append(requirements.shared_arenas(shared))
            warnings.warn(self.requirements[0].message, SharedStateWarning, stacklevel=4)
        ours = all(planner.is_ours for planner in self.planners.values())
        self._rewrite(methods, ours, not config.emit_mutable_buffer_names)
        self.config = dataclasses.replace(
            config,
            memory_planning_pass=self.planners,
            # Our planner does both, and asks first whether it is safe.
            remove_view_copy=config.remove_view_copy and not ours,
            run_reinplace_pass=config.run_reinplace_pass and not ours,
            # torchao's operators have no kernels until they are fused.
            do_quant_fusion_and_const_prop=config.do_quant_fusion_and_const_prop
            or "torchao" in namespaces,
        )

    def _rewrite(self, methods: Mapping[str, ExportedProgram], ours: bool, unnamed: bool) -> None:
        for name, method in methods.items():
            planner, partitioners = self.planners[name], self.partitioners[name]
            planner.partitioners = partitioners
            # Other backends need fixed sizes, or have an attention of their own.
            expands = ours and can_spare(list(partitioners))
            options = dataclasses.replace(
                self._options, expands_attention=expands, cuts_scores=is_xnnpack(partitioners)
            )
            rewrite_method(method, planner.record, options)
            if is_xnnpack(partitioners):
                run_rules(method, BEFORE_EDGE, planner.record, options)
        if unnamed and all(planner.places_state for planner in self.planners.values()):
            records = {name: planner.record for name, planner in self.planners.items()}
            page_state(methods, records, self._options)

    def edge_passes(self, name: str) -> list[CopyPass]:
        partitioners = self.partitioners[name]
        options = self._options
        if all(isinstance(one, XnnpackPartitioner) for one in partitioners):
            options = dataclasses.replace(
                options, matched_by_label=linears.SOURCES if partitioners else ()
            )
        settings: dict[str, Any] = {"record": self.planners[name].record, "_options": options}
        passes: list[CopyPass] = [RemoveCopies(**settings)]
        if is_xnnpack(partitioners):
            passes += [JoinPartitions(**settings), DelegateBodies(partitioners, **settings)]
        return passes


def intents_of(planners: Mapping[str, MethodPlanner]) -> dict[str, checker.Intent]:
    return {name: planner.intent for name, planner in planners.items() if planner.intent}


def check(
    buffer: bytes, planners: Mapping[str, MethodPlanner], emitted: Iterable[ExportedProgram] = ()
) -> None:
    refusals.refuse_missing_kernels(buffer, emitted)
    if findings := checker.check(buffer, intents_of(planners)):
        listed = "\n".join(f"  {finding}" for finding in findings[:5])
        raise UncloneError(f"The checker could not prove the lowered program right:\n{listed}")
