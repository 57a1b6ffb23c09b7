"""What the stages pass on to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from unclone.backends import checker
from unclone.backends.lowering.target import Target
from unclone.backends.memory.failures import ModelOrder
from unclone.backends.memory.planner import Request
from unclone.backends.report import QuantizedTensor, Requirement
from unclone.fx_passes.attention.cache_storage import Layout, PagedCache
from unclone.fx_passes.core.record import Record


@dataclass
class Work:
    """One method on its way through the stages."""

    target: Target
    # What the finished method must compute. No stage edits it.
    exported: ExportedProgram
    record: Record = field(default_factory=Record)

    # From the exported phase to the Edge phase: our own copy of the program.
    program: ExportedProgram = field(init=False)
    # The outputs that the user wrote as clones, by position.
    copied_outputs: list[int] = field(default_factory=list)
    # The state that several methods use, and the sizes of all methods' state.
    shared_state: list[str] = field(default_factory=list)
    state_sizes: list[int] = field(default_factory=list)
    model_order: ModelOrder = field(default_factory=ModelOrder)
    # The donated inputs that are stored in pages, by position.
    paged_inputs: dict[int, Layout] = field(default_factory=dict)
    # What Edge's verifier has against the program.
    objection: Exception | None = None

    # From the late phase on: the graph in out-variant form, as `to_executorch` hands it over.
    module: GraphModule = field(init=False)
    signature: ExportGraphSignature = field(init=False)
    # Adds a weight to the file under a name, for a delegate that is made this late.
    store: Callable[[str, bytes], None] = field(init=False)
    planner: Any = None
    request: Request = field(init=False)
    intent: checker.Intent | None = None


@dataclass
class Build:
    """All methods of one file."""

    methods: dict[str, Work]
    config: ExecutorchBackendConfig
    requirements: list[Requirement] = field(default_factory=list)
    integer_ends: list[QuantizedTensor] = field(default_factory=list)
    caches: list[PagedCache] = field(default_factory=list)
    # Those that the stages add to the user's.
    constant_methods: dict[str, Any] = field(default_factory=dict)
    edge: EdgeProgramManager = field(init=False)
    manager: ExecutorchProgramManager = field(init=False)
    buffer: bytes = field(init=False)

    @property
    def programs(self) -> dict[str, ExportedProgram]:
        return {name: work.program for name, work in self.methods.items()}

    @property
    def emitted(self) -> dict[str, ExportedProgram]:
        return {name: self.manager.exported_program(name) for name in self.methods}

    @property
    def intents(self) -> dict[str, checker.Intent]:
        return {name: work.intent for name, work in self.methods.items() if work.intent}
