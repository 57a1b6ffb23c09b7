"""The suite's two flows for a backend: ExecuTorch's own, and one that calls `lower`."""

from __future__ import annotations

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any

from unclone.backends import Lowered, lower

# isort: split
from executorch.backends.test.harness import Tester
from executorch.backends.test.harness.stages import Stage, StageType
from executorch.backends.test.suite.flow import TestFlow
from executorch.backends.test.suite.flows.portable import PORTABLE_TEST_FLOW
from executorch.backends.test.suite.flows.xnnpack import XNNPACK_TEST_FLOW
from operator_suite_journal import OURS, STOCK
from torch.export import ExportedProgram
from torch.fx import GraphModule


class _Lower(Stage):
    """`lower` goes all the way to the `.pte`, where the suite expects an Edge program."""

    lowered: Lowered

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def stage_type(self) -> StageType:
        return StageType.TO_EDGE_TRANSFORM_AND_LOWER

    def run(self, artifact: ExportedProgram, inputs: Any, generate_etrecord: bool = False) -> None:
        self.lowered = lower(artifact, backend=self._backend)

    @property
    def artifact(self) -> SimpleNamespace:
        manager = self.lowered.manager
        # All that the suite asks of an `EdgeProgramManager`. It reads the programs for statistics,
        # and to find operators without a kernel, which `lower` has refused by now.
        record = SimpleNamespace(edge_dialect_program=manager.exported_program())
        return SimpleNamespace(_etrecord=record, _edge_programs={}, to_executorch=lambda _: manager)

    @property
    def graph_module(self) -> GraphModule:
        return self.lowered.manager.exported_program().graph_module


def flows_for(backend: str) -> dict[str, TestFlow]:
    theirs = XNNPACK_TEST_FLOW if backend == "xnnpack" else PORTABLE_TEST_FLOW
    # Otherwise a program without a delegate passes unrun, and our planner goes untested on it.
    stock = dataclasses.replace(theirs, is_delegated=False)
    stages = Tester.default_stage_classes()
    stages[StageType.TO_EDGE_TRANSFORM_AND_LOWER] = partial(_Lower, backend)
    ours = dataclasses.replace(stock, tester_factory=partial(Tester, stage_classes=stages))
    return {OURS: ours, STOCK: stock}
