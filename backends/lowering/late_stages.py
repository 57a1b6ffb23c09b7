"""The stages after partitioning. `pipeline.py` has their order."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch.export.graph_signature import InputKind
from torch.fx import Node

from unclone.backends import checker
from unclone.backends.lowering import attention_loops, caller_cache, refusals, trial
from unclone.backends.lowering.tied import tied_weights
from unclone.backends.lowering.work import Build, Work
from unclone.backends.memory.initial_state import keep_initial_state
from unclone.backends.memory.legalize.checks import write_checks
from unclone.backends.memory.planner import Planning, why_stock_must_plan
from unclone.backends.memory.tiling.fitting import Goal
from unclone.backends.pte.edits.loop_counters import clear_counters_first
from unclone.backends.pte.edits.open_loops import open_loops
from unclone.backends.pte.edits.tied_weights import store_once
from unclone.backends.runtime.cache_layout import ID_METHOD
from unclone.backends.xnnpack import converts
from unclone.backends.xnnpack.delegates import merged_linears
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData, delegates_of
from unclone.backends.xnnpack.delegates.float16_weights import narrow_convolution_weights
from unclone.backends.xnnpack.delegates.pixel_blocks import convolve_in_blocks
from unclone.backends.xnnpack.delegates.weight_cache import separate_packed_weights
from unclone.backends.xnnpack.forms.common import is_stepwise
from unclone.backends.xnnpack.partitioning import alike_partitions, reasons
from unclone.backends.xnnpack.relayout.search import relayout_delegates
from unclone.fx_passes.conditions import declared_sizes, preconditions
from unclone.fx_passes.core import compat, ops, programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Decision
from unclone.fx_passes.core.rewriter import decision
from unclone.fx_passes.core.rule import Rule
from unclone.fx_passes.passes import run_rules
from unclone.fx_passes.repairs import portable_sums
from unclone.fx_passes.repairs.narrow_sums import is_narrow_portable_sum, widen_portable_sums
from unclone.fx_passes.stand_ins import quantized
from unclone.fx_passes.state import starts_at_zero


def name_delegates(build: Build) -> None:
    for name in build.methods:
        alike_partitions.name_as_xnnpack(build.edge.exported_program(name))


def _rewrite_portable(build: Build, concerns: Callable[[Node], bool], rule: Rule) -> None:
    for name, work in build.methods.items():
        program = build.edge.exported_program(name)
        if any(map(concerns, programs.all_nodes(program.graph_module))):
            run_rules(program, [rule], work.record, work.target.options)


def undo_converts(build: Build) -> None:
    _rewrite_portable(
        build, lambda node: ops.kind(node) == converts.KIND, converts.undo_portable_converts
    )


def spell_out_quantization(build: Build) -> None:
    _rewrite_portable(build, quantized.is_unfused, quantized.spell_out_quantization)


def widen_sums(build: Build) -> None:
    _rewrite_portable(build, portable_sums.is_long_sum, portable_sums.widen_long_sums)
    _rewrite_portable(build, portable_sums.is_norm, portable_sums.centre_before_norms)
    _rewrite_portable(build, is_narrow_portable_sum, widen_portable_sums)


def block_pixels(build: Build) -> None:
    changes = [
        convolve_in_blocks(DelegateData(delegate), work.target.costs, work.record)
        for name, work in build.methods.items()
        for delegate in delegates_of(build.edge, name)
    ]
    if any(changes):
        compat.collect_named_data_again(build.edge)


def merge_linears(build: Build) -> None:
    methods = [
        merged_linears.MethodDelegates(
            list(map(DelegateData, delegates_of(build.edge, name))),
            is_stepwise(work.program),
            work.record,
        )
        for name, work in build.methods.items()
    ]
    if merged_linears.merge_linears(methods):
        compat.collect_named_data_again(build.edge)


def narrow_weights(build: Build) -> None:
    narrow_convolution_weights(build.edge)


def separate_weights(build: Build) -> None:
    separate_packed_weights(build.edge)


def protect_bodies(build: Build) -> None:
    """ExecuTorch fuses quantized operators next, and would lose the delegates inside bodies."""
    for name in build.methods if build.config.do_quant_fusion_and_const_prop else ():
        module = build.edge.exported_program(name).graph_module
        if len(list(programs.graph_modules(module))) > 1:
            compat.keep_nested_modules(module)


def check_preconditions(work: Work) -> None:
    write_checks(work.module, work.signature)
    for node in programs.all_nodes(work.module):
        if precondition := preconditions.of(node):
            reason = f"a call fails unless {precondition.message}"
            work.record.add(decision(node, "checked", reason, bytes=0))


def relayout(work: Work) -> None:
    relayout_delegates(work.module, work.target.costs, work.record)


def expand_attention(work: Work) -> None:
    attention_loops.expand_attention(work.module, work.target.xnnpack_partitioners)


def pass_state_in(work: Work) -> None:
    caller_cache.pass_state_in(work.module, work.signature)


def store_first_values(work: Work) -> None:
    is_asked = work.target.store_zero_state or getattr(work.planner, "store_zero_state", False)
    stores_zeros = is_asked or bool(why_stock_must_plan(work.module, work.signature))
    is_named = work.target.config.emit_mutable_buffer_names
    keep_initial_state(work.module, work.signature, stores_zeros, work.shared_state, is_named)


def legalize(work: Work) -> None:
    target, module, signature = work.target, work.module, work.signature
    if not why_stock_must_plan(module, signature):
        settings = target.donated, work.copied_outputs, target.in_place_kernels
        work.planning = Planning(work.planner, module, signature, *settings, work.model_order)
        work.planning.legalize(bool(target.config.external_constants))
    elif target.donated or target.budget:
        what = "Donation" if target.donated else "`fit`"
        raise UncloneError(f"{what} needs an inference program with tensors on the CPU.")


def tile(work: Work) -> None:
    target = work.target
    assert work.planning and target.budget
    goal = Goal(target.method, target.budget, target.exact, work.state_sizes)
    work.fit = work.planning.tile(goal)


def split_pools(work: Work) -> None:
    if work.planning:
        work.planning.split_pools()


def capture_intent(work: Work) -> None:
    """Record what the graph computes, now that this is final. The checker holds the file to it."""
    if work.planning or not work.target.has_our_planner:
        specs = programs.specs_of(work.module.graph, work.signature)
        inputs = [node.name for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        donated = [inputs[position] for position in work.target.donated]
        zeros = [specs[node].target for node in specs if starts_at_zero(node)]
        work.intent = checker.capture_intent(work.module, work.signature, donated, map(str, zeros))


def place(work: Work) -> None:
    if work.planning:
        work.plan = work.planning.place(work.record)
    elif work.target.has_our_planner:
        work.planner.leave_to_stock(work.module, work.signature, work.record)
    else:
        work.module = work.planner.run(work.module, work.signature).graph_module


def record_why_portable(work: Work) -> None:
    for outcome in reasons.decisions(work.module):
        work.record.add(outcome)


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
        needs_data = caller_cache.has_data_file(build.edge, build.emitted.values())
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
    build.buffer, saved = store_once(build.manager.buffer)
    for name, method in build.emitted.items():
        for outcome in tied_weights(method, saved):
            build.methods[name].record.add(outcome)


def check(build: Build) -> None:
    refusals.refuse_missing_kernels(build.buffer, build.emitted.values())
    if findings := checker.check(build.buffer, build.intents):
        listed = "\n".join(f"  {finding}" for finding in findings[:5])
        raise UncloneError(f"The checker could not prove the lowered program right:\n{listed}")


def try_on_the_runtime(build: Build) -> None:
    if objection := next((w.objection for w in build.methods.values() if w.objection), None):
        exported = {name: work.exported for name, work in build.methods.items()}
        trial.require_runs(build.manager, exported, objection)
