"""Runs the planner for one method of a lowering, and notes for the checker what it was given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.memory_planning import greedy
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from unclone.backends import checker
from unclone.backends.lowering import donation
from unclone.backends.lowering.attention_loops import expand_attention
from unclone.backends.lowering.keep_portable import can_spare
from unclone.backends.memory.initial_state import keep_initial_state
from unclone.backends.memory.plan import Plan
from unclone.backends.memory.planner import ArenaPlanner, Request
from unclone.backends.report import Fit
from unclone.backends.xnnpack.relayout.delegates import relayout_delegates
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record


class MethodPlanner:
    # `to_executorch` sets this from its config.
    enable_non_cpu_memory_planning = False

    def __init__(self, planner: Any, request: Request, last: bool) -> None:
        self._planner = planner
        self._finishes = last
        self.record = request.record
        self.partitioners: Sequence[Any] = ()
        self.intent: checker.Intent | None = None
        self._request = replace(request, observe=self._observe)

    @property
    def is_ours(self) -> bool:
        return isinstance(self._planner, ArenaPlanner)

    @property
    def places_state(self) -> bool:
        return bool(getattr(self._planner, "alloc_mutable_buffers", True))

    @property
    def plan(self) -> Plan | None:
        return self._request.plan

    @property
    def fit(self) -> Fit | None:
        return self._request.fit

    def _observe(
        self, module: GraphModule, signature: ExportGraphSignature, donated: list[str]
    ) -> None:
        self.intent = checker.capture_intent(module, signature, donated)

    def run(self, module: GraphModule, signature: ExportGraphSignature) -> PassResult:
        self._planner.enable_non_cpu_memory_planning = self.enable_non_cpu_memory_planning
        if self.partitioners and can_spare(list(self.partitioners)):
            relayout_delegates(module)
        if self.is_ours:
            expand_attention(module, self.partitioners)
            self._request.attach_to(module)
        else:
            self._observe(module, signature, [])
            keep_initial_state(
                module, signature, self._request.store_zero_state, self._request.left_to_clearing
            )
        return self._planner.run(module, signature)

    def run_multimethod(self) -> None:
        if self._finishes:
            self._planner.run_multimethod()


def _ours_for(theirs: Any, several: bool) -> Any:
    """Our planner with the settings of a stock one. A user's own planner is kept."""
    if type(theirs) is not MemoryPlanningPass:
        return theirs
    if getattr(theirs.memory_planning_algo, "algo_list", None) != [greedy]:
        return theirs
    return ArenaPlanner(
        alloc_graph_input=theirs.alloc_graph_input,
        alloc_graph_output=theirs.alloc_graph_output,
        alloc_mutable_buffers=theirs.alloc_mutable_buffers,
        share_mutable_buffers=theirs.share_mutable_buffers
        or (several and theirs.alloc_mutable_buffers),
        alignment=theirs.alignment,
    )


def planners_for(
    methods: Mapping[str, ExportedProgram],
    config: ExecutorchBackendConfig,
    donated: Mapping[str, list[int]],
    common: Request,
) -> dict[str, MethodPlanner]:
    """`common` holds the settings that are the same for every method."""
    given = config.memory_planning_pass
    default = MemoryPlanningPass()
    theirs = {
        name: given.get(name, default) if isinstance(given, dict) else given for name in methods
    }
    shares_state = len(methods) > 1 and any(
        m.graph_signature.buffers_to_mutate for m in methods.values()
    )
    distinct = {id(planner): _ours_for(planner, shares_state) for planner in theirs.values()}
    last = {id(planner): name for name, planner in theirs.items()}
    if shares_state:
        _require_one_view_of_state(list(distinct.values()))
    planners = {}
    for name, method in methods.items():
        key = id(theirs[name])
        copied = donation.copied_outputs(method)
        goal = common.goal and replace(common.goal, method=name)
        own = replace(
            common, record=Record(), donated=donated[name], copied_outputs=copied, goal=goal
        )
        planners[name] = MethodPlanner(distinct[key], own, last[key] == name)
        if (donated[name] or goal) and not planners[name].is_ours:
            raise UncloneError(
                f"{'`fit`' if goal else 'Donation'} needs unclone's planner. Leave out your own "
                "`memory_planning_pass`, or derive it from ArenaPlanner."
            )
    return planners


def _require_one_view_of_state(planners: list[Any]) -> None:
    if all(not planner.alloc_mutable_buffers for planner in planners):
        return
    if len(planners) > 1 or not planners[0].share_mutable_buffers:
        raise UncloneError(
            "Several methods with state need one memory planning pass for all of them, "
            "with share_mutable_buffers=True."
        )
