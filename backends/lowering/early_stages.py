"""The stages up to partitioning. `pipeline.py` has their order."""

from __future__ import annotations

import dataclasses
import warnings

from unclone.backends.backend import When, rewrite_edge
from unclone.backends.lowering import (
    caller_cache,
    donation,
    edge_check,
    planners,
    quantized_io,
    refusals,
    requirements,
)
from unclone.backends.lowering.work import Build, Work
from unclone.backends.memory.failures import ModelOrder
from unclone.backends.runtime.runner import load_kernels
from unclone.fx_passes import preparation, state
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.control_flow import recurrence
from unclone.fx_passes.copies import experts
from unclone.fx_passes.core import expert_product, ops, programs, quantization
from unclone.fx_passes.core.errors import SharedStateWarning, UncloneError
from unclone.fx_passes.core.record import Decision, Record
from unclone.fx_passes.core.rewriter import decision


def use_integer_ends(build: Build) -> None:
    exported = {name: work.exported for name, work in build.methods.items()}
    edited, build.integer_ends = quantized_io.without_float_ends(exported)
    for name, work in build.methods.items():
        work.exported = edited[name]
    build.constant_methods |= quantized_io.constant_methods(build.integer_ends)


def find_experts(work: Work) -> None:
    backend, found = work.target.delegation.for_loops, Record()
    spared = backend.keep_portable | backend.taken_by_others if backend else ()
    rewritten, obstacle = (
        experts.with_experts(work.exported, found, spared),
        work.target.why_no_experts,
    )
    if obstacle and any(ops.kind(n) == expert_product.KIND for n in work.exported.graph.nodes):
        raise UncloneError(
            f"This mixture was prepared for a delegate for each expert, but {obstacle}."
        )
    for one in found:
        reason = f"its weights are gathered: {obstacle}"
        work.record.add(
            dataclasses.replace(one, action="declined", reason=reason) if obstacle else one
        )
    if not obstacle:
        work.exported = rewritten


def make_functional(work: Work) -> None:
    target, delegation = work.target, work.target.delegation
    refusals.refuse_what_cannot_run(work.exported)
    layers = [node for node in work.exported.graph.nodes if node.target in recurrence.CELLS]
    if obstacle := delegation.why_no_loops(list(map(ops.kind, layers))):
        for layer in layers:
            work.record.add(decision(layer, "declined", f"it is not made a loop: {obstacle}"))
    stand_ins = state.StandIns(
        work.record,
        delegation.spared_kinds,
        has_open_loops=not target.is_recipe,
        limits=target.max_data_size,
        may_select=not target.is_recipe and all(one.is_known for one in delegation.backends),
    )
    prefers_loops = not target.exact and not obstacle
    work.program = preparation.make_functional(
        work.exported, target.input_names, stand_ins, target.allow_training, prefers_loops
    )
    refusals.refuse_uncounted_loops(work.program)
    work.copied_outputs = donation.copied_outputs(work.program)
    work.model_order = ModelOrder.of(work.exported, work.program)


def rewrite(build: Build) -> None:
    works, targets = build.methods.items(), [work.target for work in build.methods.values()]
    preparation.rewrite_methods(
        build.programs,
        {name: work.exported for name, work in works},
        {name: (work.record, work.target.options) for name, work in works},
        share_state=all(target.is_asked_to_share for target in targets),
        app_provides_state=not any(target.places_state for target in targets),
    )


def note_obstacles(work: Work) -> None:
    for backend in work.target.backends:
        if backend.obstacle:
            what = f"rewrite operators and delegates for {backend.title}"
            work.record.add(Decision(what, "declined", backend.obstacle, 0))


def apply_rules(when: When, work: Work) -> None:
    for backend in work.target.backends:
        backend.rewrite(when, work.program, work.record, work.target.options)


def note_state(build: Build) -> None:
    methods = build.programs
    updated = preparation.updated_buffers(methods)
    shared = sorted(name for name, writers in updated.items() if writers > 1)
    stored = (one for method in methods.values() for one in programs.stored(method))
    sizes = {spec.target: tensor.nbytes for _, spec, tensor in stored if spec.target in updated}
    for work in build.methods.values():
        work.state_sizes = list(sizes.values())
        work.shared_state = shared
    if rolling := [cache for cache in build.caches if cache.rolls]:
        build.requirements.append(requirements.rolling_cache(rolling))
    if shared and any(work.target.places_state for work in build.methods.values()):
        build.requirements.append(requirements.shared_arenas(shared))
        warnings.warn(build.requirements[-1].message, SharedStateWarning, stacklevel=5)


def choose_planners(build: Build) -> None:
    config, modules = build.config, [program.graph_module for program in build.programs.values()]
    chosen = planners.choose(config, build.programs)
    for work, planner in zip(build.methods.values(), chosen, strict=True):
        work.planner, target = planner, work.target
        if (target.donated or target.budget) and not target.has_our_planner:
            raise UncloneError(
                f"{'`fit`' if target.budget else 'Donation'} needs unclone's planner. Leave out "
                "your own `memory_planning_pass`, or derive it from ArenaPlanner."
            )
    load_kernels(set().union(*map(programs.operator_namespaces, modules)))
    is_ours = planners.all_become_ours(config)
    build.config = dataclasses.replace(
        config,
        # Our planner does the work of these two passes, and first checks that it is safe.
        remove_view_copy=config.remove_view_copy and not is_ours,
        run_reinplace_pass=config.run_reinplace_pass and not is_ours,
        do_quant_fusion_and_const_prop=config.do_quant_fusion_and_const_prop
        or any(map(quantization.needs_fusion, modules)),
    )


def page_caches(build: Build) -> None:
    works, target = build.methods.items(), next(iter(build.methods.values())).target
    donated = {
        name: [donation.input_names(work.program)[at] for at in work.target.donated]
        for name, work in works
    }
    inputs = donated if target.cache.is_callers else dict.fromkeys(donated, [])
    records = {name: work.record for name, work in works}
    build.caches = preparation.page_state(
        build.programs, records, target.options, target.cache, inputs
    )


def require_narrow_cache(build: Build) -> None:
    works = list(build.methods.values())
    if not any(cache.rounded_for for cache in build.caches):
        refusals.refuse_cache_dtype(works[0].target, [one for w in works for one in w.record])


def describe_callers_cache(build: Build) -> None:
    for work in build.methods.values():
        work.paged_inputs = caller_cache.paged_inputs(
            work.program, work.target.donated, build.caches
        )
    paged = {name: work.paged_inputs for name, work in build.methods.items()}
    caller_cache.require_paged_everywhere(build.programs, paged)
    facts = caller_cache.constant_methods(build.programs, build.caches)
    if not facts and not build.caches:
        raise UncloneError(
            "`caller_cache` has no effect: the model has no state, and no donated input is a cache "
            "that can be stored in pages. Leave it out."
        )
    build.constant_methods |= facts
    if facts:
        build.requirements.append(
            requirements.callers_cache([*caller_cache.state_of(build.programs)])
        )


def note_sizes(work: Work) -> None:
    """A trace, or a pass of the user's, may have dropped the notes."""
    size_conditions.note(work.program, size_conditions.of(work.exported))


def rewrite_on_edge(work: Work) -> None:
    rewrite_edge(work.program, work.target.backends, work.record, work.target.options)


def ask_verifier(work: Work) -> None:
    target = work.target
    work.objection = edge_check.objection(work.program, target.compile_config, target.backends)
