"""The memory planning pass: schedule, alias, place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from executorch.exir.banked_memory_planning import TargetMemoryMap
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.schema import DeviceType
from executorch.exir.tensor import ALIGNMENT, TensorSpec
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from unclone.backends.memory import arenas, outgraph
from unclone.backends.memory.audit import audit
from unclone.backends.memory.commit import commit
from unclone.backends.memory.initial_state import keep_initial_state
from unclone.backends.memory.legalize import normalize
from unclone.backends.memory.legalize.empty_products import zero_empty_products
from unclone.backends.memory.legalize.layouts import legalize_layouts
from unclone.backends.memory.legalize.pooling import split_pools
from unclone.backends.memory.model import Body, Home
from unclone.backends.memory.plan import Plan
from unclone.backends.memory.reading import Boundary, read_body
from unclone.backends.memory.shared_state import SharedState
from unclone.backends.memory.tiling.fitting import Fitter, Goal
from unclone.backends.report import Fit
from unclone.fx_passes.core import collector, compat, ops, origin, programs
from unclone.fx_passes.core.errors import PlannerWarning, UncloneError
from unclone.fx_passes.core.record import Decision, Record
from unclone.fx_passes.passes import require_size

_REQUEST = "unclone_request"


@dataclass
class Request:
    """What `lower` adds to the planning of one method, and what it learns from it."""

    record: Record
    # Positions among the user's inputs, and among the user's outputs.
    donated: Collection[int] = ()
    copied_outputs: Collection[int] = ()
    # Sees the graph and the donated names once it is final in meaning, before it is planned.
    observe: Callable[[GraphModule, ExportGraphSignature, list[str]], None] | None = None
    # The state whose zeros are not stored unasked, however few: what other methods use too.
    left_to_clearing: Collection[str] = ()
    store_zero_state: bool = False
    in_place_kernels: bool = True
    goal: Goal | None = None
    plan: Plan | None = field(default=None, init=False)
    fit: Fit | None = field(default=None, init=False)

    def attach_to(self, module: GraphModule) -> None:
        """It travels with the graph, since a subclass may override `run`."""
        module.meta[_REQUEST] = self


class ArenaPlanner(MemoryPlanningPass):
    """For `ExecutorchBackendConfig(memory_planning_pass=...)`.

    The arguments shared with `MemoryPlanningPass` mean the same. `memory_map` lists memories,
    fastest first. State starts at its buffer's value; `store_zero_state` also stores large or
    shared state that starts at zero, for callers that do not clear the arena.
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
        self._shared = SharedState(alignment, memory_map)

    def run(
        self, graph_module: GraphModule, graph_signature: ExportGraphSignature | None = None
    ) -> PassResult:
        request = graph_module.meta.pop(_REQUEST, None)
        if request is None:
            # Alone, the planner cannot know which state later methods will use.
            shared = (
                graph_signature.buffers if graph_signature and self.share_mutable_buffers else ()
            )
            request = Request(self.record, left_to_clearing=shared)
        return self._plan(graph_module, graph_signature, request)

    @collector.paused()
    def _plan(
        self, module: GraphModule, signature: ExportGraphSignature | None, request: Request
    ) -> PassResult:
        require_size(module)
        if signature is not None and self.alloc_mutable_buffers:
            store_zeros = self.store_zero_state or request.store_zero_state
            keep_initial_state(module, signature, store_zeros, request.left_to_clearing)
        if obstacle := _why_stock_must_plan(module, signature):
            if request.donated or request.goal:
                what = "Donation" if request.donated else "`fit`"
                raise UncloneError(f"{what} needs an inference program with tensors on the CPU.")
            reason = f"{obstacle}, so ExecuTorch's own planner places its tensors"
            request.record.add(Decision("arena", "left to stock", reason, 0))
            warnings.warn(f"In this program {reason}.", PlannerWarning, stacklevel=2)
            return super().run(module, signature)
        assert signature is not None
        compat.bind_allocations(self, module)
        origin.stamp(module)
        normalize.restore_output_order(module, signature)
        self._normalize(module, is_body=False, is_branch=False)
        if request.goal:
            request.fit = self._fit(module, signature, request, request.goal)
        split_pools(module, self.alignment)
        origin.verify_if_asked(module)
        if request.observe:
            donated = self._boundary(module, signature, request).donated
            request.observe(module, signature, [node.name for node in donated])

        body = self._read(module, signature, request)
        shared = self._shared.admit(module, signature, body) if self.share_mutable_buffers else {}
        packed = arenas.pack_body(body, self.alignment, self._shared.remaining_map(), shared)
        for decision in audit(packed.plan, request.record.take_refusals()):
            request.record.add(decision)
        if packed.as_stock:
            reason = "stock's order and packing give the smaller arena here"
            request.record.add(Decision("arena", "left to stock", reason, sum(packed.sizes)))
        commit(packed.plan, packed.addresses)
        origin.verify_if_asked(module)
        for planned in programs.graph_modules(module):
            planned.meta[compat.ARENA_SIZES] = packed.sizes
        request.plan = packed.plan
        return PassResult(module, True)

    def _read(self, module: GraphModule, signature: ExportGraphSignature, request: Request) -> Body:
        in_place_kernels = self.in_place_kernels and request.in_place_kernels
        return read_body(module, self._boundary(module, signature, request), in_place_kernels)

    def _fit(
        self, module: GraphModule, signature: ExportGraphSignature, request: Request, goal: Goal
    ) -> Fit:
        goal = goal if self.share_mutable_buffers else replace(goal, shared_state=())
        read = partial(self._read, signature=signature, request=request)
        return Fitter(module, goal, read, self.alignment, self._shared.remaining_map()).fit()

    def run_multimethod(self) -> None:
        super().run_multimethod()
        self._shared.finish()
        self._shared = SharedState(self.alignment, self.memory_map)

    def _normalize(self, module: GraphModule, is_body: bool, is_branch: bool) -> None:
        for node in module.graph.nodes:
            for inner in normalize.bodies(module, node):
                self._normalize(inner, is_body=True, is_branch=ops.kind(node) == "cond")
                split_pools(inner, self.alignment)
        normalize.undo_views(module)
        normalize.separate_scratch(module)
        normalize.separate_write_backs(module)
        if is_body:
            placeholders = set(module.graph.find_nodes(op="placeholder"))
            normalize.separate_results(module, placeholders, distinct=is_branch)
        elif not self.alloc_graph_output:
            normalize.separate_results(module, set(normalize.control_flow_results(module)), False)
        normalize.make_copies_blocking(module)
        zero_empty_products(module)
        legalize_layouts(module)
        normalize.wrap_negative_indices(module)

    def _boundary(
        self, module: GraphModule, signature: ExportGraphSignature, request: Request
    ) -> Boundary:
        specs = programs.specs_of(module.graph, signature)
        inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        donated = [inputs[position] for position in request.donated]
        mutated = {
            spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT
        }
        homes: dict[Node, Home] = {}
        for node, spec in specs.items():
            if not isinstance(node.meta.get(compat.SPEC), TensorSpec):
                continue
            if spec.kind == InputKind.USER_INPUT:
                is_mutated = spec.arg.name in mutated
                if node in donated or not self.alloc_graph_input:
                    homes[node] = Home.CALLER if is_mutated or node in donated else Home.READ_ONLY
                elif is_mutated:
                    homes[node] = Home.MUTATED_INPUT
            elif spec.kind != InputKind.BUFFER or spec.target not in mutated:
                homes[node] = Home.READ_ONLY
            elif self.alloc_mutable_buffers:
                homes[node] = Home.STATE
            else:
                homes[node] = Home.UNPLANNED_STATE
        first_output = sum(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs)
        return Boundary(
            homes,
            None if self.alloc_graph_output else Home.CALLER,
            donated,
            {first_output + position for position in request.copied_outputs},
            [node for node in inputs if self.alloc_graph_input and node not in donated],
        )


def _why_stock_must_plan(module: GraphModule, signature: ExportGraphSignature | None) -> str | None:
    if signature is None:
        return "the graph has no signature"
    if signature.backward_signature:
        return "the graph is for training"
    specs = (spec for node in module.graph.nodes for spec in outgraph.specs(node))
    return "a tensor is not on the CPU" if any(s.device != DeviceType.CPU for s in specs) else None
