"""Runs the phases that lie inside ExecuTorch's own steps, as the passes that those steps take."""

from __future__ import annotations

import dataclasses

from executorch.exir import ExecutorchBackendConfig
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from unclone.backends.lowering import pipeline
from unclone.backends.lowering.user_passes import ProgramPass
from unclone.backends.lowering.work import Build, Work
from unclone.backends.memory import clearing
from unclone.fx_passes.conditions import preconditions, size_arithmetic


def edge_phase(build: Build, work: Work) -> ProgramPass:
    def run(program: ExportedProgram) -> None:
        work.program = program
        pipeline.run(pipeline.EDGE, build, work)

    return ProgramPass(run)


class LatePhase:
    """A memory planning pass: the last hook that may edit the graph before it is emitted."""

    # `to_executorch` sets this from its config.
    enable_non_cpu_memory_planning = False

    def __init__(self, build: Build, work: Work) -> None:
        self._build, self._work = build, work

    def run(self, module: GraphModule, signature: ExportGraphSignature) -> PassResult:
        work = self._work
        work.planner.enable_non_cpu_memory_planning = self.enable_non_cpu_memory_planning
        work.module, work.signature = module, signature
        pipeline.run(pipeline.LATE, self._build, work)
        return PassResult(work.module, True)

    def run_multimethod(self) -> None:
        """A planner that serves several methods finishes once, with the last of them."""
        planner = self._work.planner
        works = [work for work in self._build.methods.values() if work.planner is planner]
        if works[-1] is self._work:
            planner.run_multimethod()
            if not self._work.target.has_our_planner:
                planned = [clearing.Planned(work.module.graph, work.signature) for work in works]
                clearing.clear_marked_state(planned, planner)


def backend_config(build: Build) -> ExecutorchBackendConfig:
    late = {name: LatePhase(build, work) for name, work in build.methods.items()}

    def finish_numbers(module: GraphModule) -> PassResult:
        preconditions.keep(module)
        size_arithmetic.spell_out(module)
        return PassResult(module, True)

    given = [*build.config.passes, finish_numbers]
    return dataclasses.replace(build.config, passes=given, memory_planning_pass=late)
