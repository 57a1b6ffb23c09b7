"""The memory planning pass: schedule, alias, place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir.banked_memory_planning import TargetMemoryMap
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.schema import DeviceType
from executorch.exir.tensor import ALIGNMENT, TensorSpec
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from unclone.backends.memory import arenas, clearing, outgraph
from unclone.backends.memory.audit import audit
from unclone.backends.memory.commit import commit
from unclone.backends.memory.failures import ModelOrder
from unclone.backends.memory.initial_state import keep_initial_state
from unclone.backends.memory.legalize import checks, empty_products, layouts, normalize, pooling
from unclone.backends.memory.model import Body, Home
from unclone.backends.memory.plan import Plan
from unclone.backends.memory.reading import Boundary, read_body
from unclone.backends.memory.shared_state import SharedState
from unclone.backends.memory.tiling.fitting import Fitter, Goal
from unclone.backends.report import Fit
from unclone.fx_passes.control_flow.bodies import ControlFlow
from unclone.fx_passes.core import collector, compat, ops, origin, programs
from unclone.fx_passes.core.errors import PlannerWarning, UncloneError
from unclone.fx_passes.core.record import Decision, Record


class ArenaPlanner(MemoryPlanningPass):
    """For `ExecutorchBackendConfig(memory_planning_pass=...)`.

    The arguments shared with `MemoryPlanningPass` mean the same. `memory_map` lists memories,
    fastest first. State starts at its buffer's value; large or shared zeros are written by
    the first call, or with `store_zero_state` by loading, for apps that write to state before it.
    `in_place_kernels=False` is for kernel libraries other than ExecuTorch's own.
    """

    def __init__(
        self,
        *,
        alloc_graph_input: bool = True,
        alloc_graph_output: bool = True,
        alloc_mutable_buffers: bool = True,
        share_mutable_buffers: bool = False,
        alignment: int = ALIGNMENT,
        memory_map: TargetMemoryMap | None = None,
        store_zero_state: bool = False,
        in_place_kernels: bool = True,
        record: Record | None = None,
    ) -> None:
        super().__init__(
            alloc_graph_input=alloc_graph_input,
            alloc_graph_output=alloc_graph_output,
            alloc_mutable_buffers=alloc_mutable_buffers,
            share_mutable_buffers=share_mutable_buffers,
            alignment=alignment,
        )
        self.memory_map = memory_map
        self.store_zero_state = store_zero_state
        self.in_place_kernels = in_place_kernels
        self.record = Record() if record is None else record
        self.shared_state = SharedState(alignment, memory_map)
        # `lower` sets this before it calls `run`, which a subclass may wrap.
        self.request: Request | None = None
        self._to_clear: list[clearing.Planned] = []

    @collector.paused()
    def run(
        self, graph_module: GraphModule, graph_signature: ExportGraphSignature | None = None
    ) -> PassResult:
        programs.require_size(graph_module)
        request, self.request = self.request, None
        if request is None:
            request = Request(self.record)
            if graph_signature is not None:
                checks.write_checks(graph_module, graph_signature)
        if graph_signature is not None:
            request.store_first_values(self, graph_module, graph_signature)
        if obstacle := why_stock_must_plan(graph_module, graph_signature):
            self._leave_to_stock(graph_module, graph_signature, request, obstacle)
        else:
            assert graph_signature is not None
            _Planning(self, graph_module, graph_signature, request).run()
            self._to_clear.append(clearing.Planned(graph_module.graph, graph_signature))
        return PassResult(graph_module, True)

    def _leave_to_stock(
        self, module: GraphModule, signature: Any, request: Request, obstacle: str
    ) -> None:
        if request.donated or request.goal:
            what = "Donation" if request.donated else "`fit`"
            raise UncloneError(f"{what} needs an inference program with tensors on the CPU.")
        reason = f"{obstacle}, so ExecuTorch's own planner places its tensors"
        request.record.add(Decision("arena", "left to stock", reason, 0))
        warnings.warn(f"In this program {reason}.", PlannerWarning, stacklevel=2)
        super().run(module, signature)

    def run_multimethod(self) -> None:
        super().run_multimethod()
        self.shared_state.finish()
        self.shared_state = SharedState(self.alignment, self.memory_map)
        methods, self._to_clear = self._to_clear, []
        clearing.clear_marked_state(methods, self)


@dataclass
class Request:
    """What `lower` knows of one method beyond its graph, and what it learns from planning."""

    record: Record
    # Positions among the user's inputs, and among the user's outputs.
    donated: Collection[int] = ()
    copied_outputs: Collection[int] = ()
    in_place_kernels: bool = True
    order: ModelOrder = field(default_factory=ModelOrder)
    goal: Goal | None = None
    has_external_constants: bool = False
    store_zero_state: bool = False
    # None if it is not known which state later methods will use.
    shared_state: Collection[str] | None = None
    names_state: bool = False
    # Called once what the graph computes is final.
    before_placing: Callable[[GraphModule], None] = lambda module: None

    fit: Fit | None = None
    plan: Plan | None = None

    def store_first_values(
        self, planner: Any, module: GraphModule, signature: ExportGraphSignature
    ) -> None:
        """A planner of the user's needs this step too."""
        if not getattr(planner, "alloc_mutable_buffers", True):
            return
        shared = self.shared_state
        if shared is None:
            shared = signature.buffers if planner.share_mutable_buffers else ()
        is_asked = self.store_zero_state or getattr(planner, "store_zero_state", False)
        stores_zeros = is_asked or bool(why_stock_must_plan(module, signature))
        keep_initial_state(module, signature, stores_zeros, shared, self.names_state)


@dataclass
class _Planning:
    """The planning of one graph, which is in out-variant form. Each step edits it."""

    planner: ArenaPlanner
    module: GraphModule
    signature: ExportGraphSignature
    request: Request

    def run(self) -> None:
        request = self.request
        self._legalize()
        if request.goal:
            request.fit = self._tile(request.goal)
        pooling.split_pools(self.module, self.planner.alignment)
        origin.verify_if_asked(self.module)
        request.before_placing(self.module)
        request.plan = self._place(request.record)

    def _legalize(self) -> None:
        """Make every copy an instruction, and give every kernel a layout that it reads rightly."""
        compat.bind_allocations(self.planner, self.module)
        origin.stamp(self.module)
        normalize.restore_output_order(self.module, self.signature)
        if self.request.has_external_constants:
            normalize.separate_returned_constants(self.module)
        self._normalize(self.module, is_body=False, is_branch=False)

    def _tile(self, goal: Goal) -> Fit:
        planner = self.planner
        if not planner.share_mutable_buffers:
            goal = replace(goal, shared_state=(), reserved=clearing.room_for_flag(self.module))
        memory_map = planner.shared_state.remaining_map()
        return Fitter(self.module, goal, self._read, planner.alignment, memory_map).fit()

    def _place(self, record: Record) -> Plan:
        planner, body, shared = self.planner, self._read(self.module), {}
        if planner.share_mutable_buffers:
            shared = planner.shared_state.admit(self.module, self.signature, body)
        memory_map = planner.shared_state.remaining_map()
        packed = arenas.pack_body(body, planner.alignment, memory_map, shared)
        for decision in audit(packed.plan, record.take_refusals()):
            record.add(decision)
        if packed.as_stock:
            reason = "stock's order and packing give the smaller arena here"
            record.add(Decision("arena", "left to stock", reason, sum(packed.sizes)))
        commit(packed.plan, packed.addresses)
        origin.verify_if_asked(self.module)
        for planned in programs.graph_modules(self.module):
            planned.meta[compat.ARENA_SIZES] = packed.sizes
        return packed.plan

    def _read(self, module: GraphModule) -> Body:
        in_place_kernels = self.planner.in_place_kernels and self.request.in_place_kernels
        return read_body(module, self._boundary(module), in_place_kernels)

    def _normalize(self, module: GraphModule, is_body: bool, is_branch: bool) -> None:
        flows = [node for node in module.graph.nodes if ops.kind(node) in ops.CONTROL_FLOW]
        for node in flows:
            call = ControlFlow(node, module)
            for inner in call.bodies:
                layouts.label_inputs_as_given(call, inner)
                self._normalize(inner, is_body=True, is_branch=ops.kind(node) == "cond")
                pooling.split_pools(inner, self.planner.alignment)
        normalize.undo_views(module)
        normalize.plan_for_the_largest(module)
        normalize.separate_scratch(module)
        normalize.separate_write_backs(module)
        if is_body:
            placeholders = set(module.graph.find_nodes(op="placeholder"))
            normalize.separate_results(module, placeholders, distinct=is_branch)
        elif not self.planner.alloc_graph_output:
            normalize.separate_results(module, {n for f in flows for n in f.users}, distinct=False)
        normalize.make_copies_blocking(module)
        empty_products.zero_empty_products(module)
        layouts.legalize_layouts(module)
        layouts.cast_by_the_plain_kernel(module)
        normalize.wrap_negative_indices(module)

    def _boundary(self, module: GraphModule) -> Boundary:
        planner, signature = self.planner, self.signature
        specs = programs.specs_of(module.graph, signature)
        inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        donated = [inputs[position] for position in self.request.donated]
        mutated = {
            spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT
        }
        homes: dict[Node, Home] = {}
        for node, spec in specs.items():
            if not isinstance(node.meta.get(compat.SPEC), TensorSpec):
                continue
            if spec.kind == InputKind.USER_INPUT:
                is_mutated = spec.arg.name in mutated
                if node in donated or not planner.alloc_graph_input:
                    homes[node] = Home.CALLER if is_mutated or node in donated else Home.READ_ONLY
                elif is_mutated:
                    homes[node] = Home.MUTATED_INPUT
            elif spec.kind != InputKind.BUFFER or spec.target not in mutated:
                homes[node] = Home.READ_ONLY
            elif planner.alloc_mutable_buffers:
                homes[node] = Home.STATE
            else:
                homes[node] = Home.UNPLANNED_STATE
        first_output = sum(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs)
        return Boundary(
            homes,
            None if planner.alloc_graph_output else Home.CALLER,
            donated,
            {first_output + position for position in self.request.copied_outputs},
            [node for node in inputs if planner.alloc_graph_input and node not in donated],
            {n: name for n, s in specs.items() if (name := s.target or s.arg.name) in mutated},
            self.request.order,
        )


def why_stock_must_plan(module: GraphModule, signature: ExportGraphSignature | None) -> str | None:
    if signature is None:
        return "the graph has no signature"
    if signature.backward_signature:
        return "the graph is for training"
    specs = (spec for node in module.graph.nodes for spec in outgraph.specs(node))
    return "a tensor is not on the CPU" if any(s.device != DeviceType.CPU for s in specs) else None
