"""Chooses each method's memory planner, from those in the user's backend config."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.memory_planning import greedy
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram

from unclone.backends.memory.planner import ArenaPlanner
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.preparation import updated_buffers

# For a method that a dict of planners leaves out. Ours replaces it before it could run.
_DEFAULT = MemoryPlanningPass()


def given_for(config: ExecutorchBackendConfig, method: str) -> Any:
    given = config.memory_planning_pass
    return given.get(method, _DEFAULT) if isinstance(given, dict) else given


def becomes_ours(planner: Any) -> bool:
    return isinstance(planner, ArenaPlanner) or _is_stock(planner)


def all_become_ours(config: ExecutorchBackendConfig) -> bool:
    given = config.memory_planning_pass
    return all(map(becomes_ours, given.values() if isinstance(given, dict) else [given]))


def _is_stock(planner: Any) -> bool:
    algorithms = getattr(getattr(planner, "memory_planning_algo", None), "algo_list", None)
    return type(planner) is MemoryPlanningPass and algorithms == [greedy]


def choose(config: ExecutorchBackendConfig, methods: Mapping[str, ExportedProgram]) -> list[Any]:
    """Each method's planner. A stock one becomes ours with its settings; any other is kept."""
    given = [given_for(config, name) for name in methods]
    shares_state = len(methods) > 1 and bool(updated_buffers(methods))
    distinct = {id(planner): _ours_for(planner, shares_state) for planner in given}
    first, *others = distinct.values()
    if shares_state and any(planner.alloc_mutable_buffers for planner in distinct.values()):
        if others or not first.share_mutable_buffers:
            raise UncloneError(
                "Several methods with state need one memory planning pass for all of them, "
                "with share_mutable_buffers=True."
            )
    return [distinct[id(planner)] for planner in given]


def _ours_for(theirs: Any, shares_state: bool) -> Any:
    if not _is_stock(theirs):
        return theirs
    return ArenaPlanner(
        alloc_graph_input=theirs.alloc_graph_input,
        alloc_graph_output=theirs.alloc_graph_output,
        alloc_mutable_buffers=theirs.alloc_mutable_buffers,
        share_mutable_buffers=theirs.share_mutable_buffers
        or (shares_state and theirs.alloc_mutable_buffers),
        alignment=theirs.alignment,
    )


def leaving_state_to_the_caller(
    config: ExecutorchBackendConfig, methods: Iterable[str]
) -> ExecutorchBackendConfig:
    if not all_become_ours(config):
        raise UncloneError("`caller_cache` needs unclone's planner. Leave your own out.")

    def without_state(planner: Any) -> Any:
        planner = copy.copy(planner)
        planner.alloc_mutable_buffers = planner.share_mutable_buffers = False
        return planner

    planners = {method: without_state(given_for(config, method)) for method in methods}
    return replace(config, memory_planning_pass=planners)
