"""The stages up to partitioning. `pipeline.py` has their order."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence

from unclone.backends.lowering import donation, edge_check, planners, refusals, requirements
from unclone.backends.lowering.quantized_io import without_float_ends
from unclone.backends.lowering.work import Build, Work
from unclone.backends.runtime.runner import load_kernels
from unclone.backends.xnnpack.bodies import BodyDelegation
from unclone.backends.xnnpack.forms.passes import BEFORE_EDGE, JoinPartitions
from unclone.fx_passes import preparation, state
from unclone.fx_passes.core import ops, programs, quantization, recurrence
from unclone.fx_passes.core.errors import SharedStateWarning, UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, decision
from unclone.fx_passes.core.rule import Rule
from unclone.fx_passes.passes import RemoveCopies, run_rules


def use_integer_ends(build: Build) -> None:
    exported = {name: work.exported for name, work in build.methods.items()}
    edited, build.integer_ends = without_float_ends(exported)
    for name, work in build.methods.items():
        work.exported = edited[name]


def make_functional(work: Work) -> None:
    target = work.target
    refusals.refuse_what_cannot_run(work.exported)
    layers = [node for node in work.exported.graph.nodes if node.target in recurrence.CELLS]
    if obstacle := target.why_not_ours(list(map(ops.kind, layers))):
        for layer in layers:
            work.record.add(decision(layer, "declined", f"it is not made a loop: {obstacle}"))
    prefers_loops = not target.exact and not obstacle
    work.program = state.functionalize(work.exported, target.input_names, prefers_loops)
    refusals.refuse_uncounted_loops(work.program)
    work.copied_outputs = donation.copied_outputs(work.program)


def share_state(build: Build) -> None:
    methods = build.programs
    preparation.share_state(methods)
    updated = preparation.updated_buffers(methods)
    shared = sorted(name for name, writers in updated.items() if writers > 1)
    stored = (one for method in methods.values() for one in programs.stored(method))
    sizes = {spec.target: tensor.nbytes for _, spec, tensor in stored if spec.target in updated}
    for work in build.methods.values():
        work.state_sizes = list(sizes.values())
        # With named buffers, the emitter confuses stored zeros with any constant that equals them.
        work.left_to_clearing = set(updated if build.config.emit_mutable_buffer_names else shared)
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


def rewrite(work: Work) -> None:
    preparation.rewrite_method(work.program, work.record, work.target.options)


def page_caches(build: Build) -> None:
    records = {name: work.record for name, work in build.methods.items()}
    preparation.page_state(build.programs, records, [*build.methods.values()][0].target.options)


def remove_copies(work: Work) -> None:
    run_rules(work.program, RemoveCopies.rules, work.record, work.target.options)


def _run_for_xnnpack(work: Work, rules: Sequence[Rule]) -> None:
    options = dataclasses.replace(work.target.options, left_alone=work.target.left_alone)
    run_rules(work.program, rules, work.record, options)


def apply_aten_forms(work: Work) -> None:
    _run_for_xnnpack(work, BEFORE_EDGE)


def apply_forms(work: Work) -> None:
    _run_for_xnnpack(work, JoinPartitions.rules)


def delegate_bodies(work: Work) -> None:
    _run_for_xnnpack(work, BodyDelegation(work.target.xnnpack_partitioners).rules)


def hold_linears(work: Work) -> None:
    run_rules(work.program, [work.held_linears.hold], Record(), Options())


def release_linears(work: Work) -> None:
    run_rules(work.program, [work.held_linears.release], Record(), Options())


def ask_verifier(work: Work) -> None:
    target = work.target
    work.objection = edge_check.objection(work.program, target.compile_config, target.partitioners)
