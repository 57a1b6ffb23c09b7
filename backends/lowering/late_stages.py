"""The stages after partitioning. `pipeline.py` has their order."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from unclone.backends import checker
from unclone.backends.backend import Owner, edit_delegates
from unclone.backends.lowering import (
    attention_loops,
    caller_cache,
    expert_loops,
    refusals,
    slow_kernels,
    trial,
)
from unclone.backends.lowering.work import Build, Work
from unclone.backends.memory.legalize.checks import write_checks
from unclone.backends.memory.planner import Request
from unclone.backends.memory.tiling.fitting import Goal
from unclone.backends.pte.edits.loop_counters import clear_counters_first
from unclone.backends.pte.edits.open_loops import open_loops
from unclone.backends.pte.edits.tied_weights import SMALLEST, store_once
from unclone.backends.runtime.cache_layout import ID_METHOD
from unclone.fx_passes.conditions import declared_sizes, preconditions
from unclone.fx_passes.core import compat, ops, origin, programs, shapes, values
from unclone.fx_passes.core.errors import SlowKernelWarning, UncloneError
from unclone.fx_passes.core.record import Decision
from unclone.fx_passes.core.rewriter import decision
from unclone.fx_passes.passes import run_rules
from unclone.fx_passes.repairs import portable_sums
from unclone.fx_passes.repairs.narrow_sums import widen_portable_sums
from unclone.fx_passes.stand_ins.quantized import spell_out_quantization
from unclone.fx_passes.state import starts_at_zero


def take_partitioned(build: Build) -> None:
    for name, work in build.methods.items():
        work.program = build.edge.exported_program(name)
        work.store = lambda key, data: compat.add_named_data(build.edge, key, data)
        for backend in work.target.backends:
            backend.after_haste(work.program)


def repair_portable_operators(work: Work) -> None:
    rules = (
        spell_out_quantization,
        portable_sums.widen_long_sums,
        portable_sums.centre_before_norms,
        widen_portable_sums,
    )
    run_rules(work.program, rules, work.record, work.target.options)


def edit_finished_delegates(build: Build) -> None:
    owners = {
        name: Owner(
            w.target.backends,
            w.record,
            w.target.exact,
            programs.is_stepwise(w.program),
            w.target.weight_growth,
        )
        for name, w in build.methods.items()
    }
    edit_delegates(build.edge, owners)


def protect_bodies(build: Build) -> None:
    """ExecuTorch fuses quantized operators next, and would lose the delegates inside bodies."""
    for module in (program.graph_module for program in build.programs.values()):
        has_bodies = len(list(programs.graph_modules(module))) > 1
        if has_bodies and build.config.do_quant_fusion_and_const_prop:
            compat.keep_nested_modules(module)


def check_preconditions(work: Work) -> None:
    write_checks(work.module, work.signature)
    for node in programs.all_nodes(work.module):
        if precondition := preconditions.of(node):
            reason = f"a call fails unless {precondition.message}"
            work.record.add(decision(node, "checked", reason, bytes=0))


def expand_attention(work: Work) -> None:
    assert work.target.delegation.for_loops
    attention_loops.expand_attention(work.module, work.target.delegation.for_loops)


def expand_experts(work: Work) -> None:
    backend = work.target.delegation.for_loops
    assert backend
    expert_loops.expand_experts(work.module, work.signature, work.program, backend, work.store)


def store_swappable_weights_apart(work: Work) -> None:
    delegates = (getattr(one, "original_module", None) for one in work.module.modules())
    held = (spec for one in delegates if one for spec in programs.inputs(one).values())
    if any(map(programs.is_swappable, held)):
        raise UncloneError(
            "This backend would build the adapter into the file. Use the default backend or the "
            "portable kernels, or merge the adapter."
        )
    for node, spec in programs.specs_of(work.module.graph, work.signature).items():
        if programs.is_swappable(spec):
            node.meta[compat.DATA_FILE] = programs.SWAPPABLE


def name_folded_constants(work: Work) -> None:
    """ExecuTorch numbers them in each method, and all methods' meet by name in a `.ptd` file."""
    constants = work.program.constants
    for node, spec in programs.specs_of(work.module.graph, work.signature).items():
        if compat.is_folded_by_executorch(spec) and compat.DATA_FILE in node.meta:
            tensor = constants[str(spec.target)]
            spec.target = f"c_fused_{values.digest(tensor)}"
            constants[spec.target] = tensor


def pass_state_in(work: Work) -> None:
    caller_cache.pass_state_in(work.module, work.signature)


def plan(work: Work) -> None:
    target, planner, budget = work.target, work.planner, work.target.budget
    work.request = request = Request(
        work.record,
        target.donated,
        work.copied_outputs,
        target.in_place_kernels,
        work.model_order,
        Goal(target.method, budget, target.exact, work.state_sizes) if budget else None,
        bool(target.config.external_constants),
        target.store_zero_state,
        work.shared_state,
        target.config.emit_mutable_buffer_names,
        functools.partial(_capture_intent, work),
    )
    if target.has_our_planner:
        planner.request = request
    else:
        request.store_first_values(planner, work.module, work.signature)
        _capture_intent(work, work.module)
    work.module = planner.run(work.module, work.signature).graph_module


def _capture_intent(work: Work, module: GraphModule) -> None:
    """Record what the graph computes, now that this is final. The checker holds the file to it."""
    specs = programs.specs_of(module.graph, work.signature)
    inputs = [node.name for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    donated = [inputs[position] for position in work.target.donated]
    zeros = [specs[node].target for node in specs if starts_at_zero(node)]
    work.intent = checker.capture_intent(module, work.signature, donated, map(str, zeros))


def record_why_portable(work: Work) -> None:
    """Not for copies, which the planner lists."""
    nodes = programs.all_nodes(work.module)
    working = (n for n in nodes if ops.schema(n) and not ops.is_copy(n) and shapes.nbytes(n))
    declined = {(origin.of(n).node, ops.name(n)): n for n in working if origin.why_portable(n)}
    for node in declined.values():
        work.record.add(decision(node, "declined", str(origin.why_portable(node))))


def warn_of_slow_kernels(work: Work) -> None:
    for message in slow_kernels.warnings_for(work.module):
        warnings.warn(f"In {work.target.method}, {message}", SlowKernelWarning, stacklevel=2)


def require_declared_sizes(work: Work) -> None:
    declared_sizes.refuse_narrowed(work.module, declared_sizes.declared(work.exported))
    for size in declared_sizes.declared(work.exported):
        if not size.most.is_Integer:
            message = (
                f"In {work.target.method}, {size.name} has no maximum, so it can be at most the "
                f"example's {size.planned}. Give its Dim a `max`."
            )
            work.record.add(Decision("placeholder", "checked", message, 0))
            warnings.warn(message, stacklevel=2)


def require_a_possible_arena(work: Work) -> None:
    refusals.refuse_huge_arena(sum(work.module.meta.get(compat.ARENA_SIZES, ())))


def finish_open_loops(build: Build) -> None:
    compat.edit_emitted_program(build.manager, open_loops)


def clear_loop_counters(build: Build) -> None:
    compat.edit_emitted_program(build.manager, clear_counters_first)


def give_an_id(build: Build) -> None:
    if ID_METHOD in build.constant_methods:
        file = build.manager.buffer
        needs_data = caller_cache.has_data_file(build.emitted.values())
        compat.edit_emitted_program(
            build.manager, lambda part: caller_cache.with_id(part, file, needs_data)
        )


def serialize(build: Build) -> None:
    refusals.refuse_clashing_names(build.emitted)
    if build.config.emit_mutable_buffer_names:
        refusals.refuse_misplaced_first_values(build.emitted)
    if any(work.target.is_recipe for work in build.methods.values()):
        # The session hands out the manager's own bytes.
        build.buffer = build.manager.buffer
        return
    # Each form of the file goes before the next is made, since each can take gigabytes.
    del build.edge
    compat.hold_only(build.manager, build.manager.buffer)
    build.buffer, saved = store_once(build.manager.buffer)
    compat.hold_only(build.manager, build.buffer)
    for name, method in build.emitted.items():
        _record_tied_weights(build.methods[name], method, saved)


def _record_tied_weights(work: Work, emitted: ExportedProgram, saved: Sequence[int]) -> None:
    """Those that a delegate holds too. `saved` has the sizes of the copies cut out of the file."""
    modules = emitted.graph_module.modules()
    delegates = [module.original_module for module in modules if hasattr(module, "original_module")]
    inside = {tensor.data_ptr() for one in delegates for *_, tensor in programs.stored(one)}
    for node, _, tensor in programs.stored(emitted):
        if node.users and shapes.nbytes(node) >= SMALLEST and tensor.data_ptr() in inside:
            if shapes.nbytes(node) in saved:
                action, reason = "removed", "a delegate reads this weight from the same bytes"
            else:
                action, reason = "kept", "a delegate stores this weight too, in a form of its own"
            work.record.add(decision(node, action, reason))


def check(build: Build) -> None:
    refusals.refuse_missing_kernels(build.buffer, build.emitted.values())
    if findings := checker.check(build.buffer, build.intents):
        listed = "\n".join(f"  {finding}" for finding in findings[:5])
        raise UncloneError(f"The checker could not prove the lowered program right:\n{listed}")


def try_on_the_runtime(build: Build) -> None:
    works = build.methods.values()
    objection = next((work.objection for work in works if work.objection), None)
    if objection and all(work.target.runs_here for work in works):
        exported = {name: work.exported for name, work in build.methods.items()}
        trial.require_runs(build.manager, exported, objection)
