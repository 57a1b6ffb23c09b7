"""From an exported program to a checked `.pte`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from unclone.backends.lowered import Lowered, Signature
from unclone.backends.lowering import donation, refusals, requirements, trial, user_passes
from unclone.backends.lowering import quantized_io as integers
from unclone.backends.lowering.edge_stage import to_partitioned_edge
from unclone.backends.lowering.keep_portable import nodes_by_method, sparing
from unclone.backends.lowering.pipeline import (
    Pipeline,
    check,
    default_partitioners,
    for_method,
    intents_of,
    prefers_loops,
)
from unclone.backends.lowering.tied import tied_weights
from unclone.backends.pte.loop_counters import clear_counters_first
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.pte.tied_weights import store_once
from unclone.backends.report import Donation, QuantizedTensor, Report
from unclone.fx_passes import passes
from unclone.fx_passes.core import collector, compat, declared_sizes, versions
from unclone.fx_passes.core.errors import DonationWarning, UncloneError
from unclone.fx_passes.preparation import functional_methods


@collector.slowed()
def lower(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    *,
    backend: str = "xnnpack",
    donate: Iterable[str | int] = (),
    strict_donation: bool = False,
    exact: bool = False,
    constant_methods: dict[str, Any] | None = None,
    partitioners: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    transform_passes: Any = (),
    compile_config: EdgeCompileConfig | None = None,
    backend_config: ExecutorchBackendConfig | None = None,
    generate_etrecord: bool = False,
    progress: Callable[[str], None] | None = None,
    store_zero_state: bool = False,
    in_place_kernels: bool = True,
    keep_portable: Iterable[str] = (),
    fit: int | Literal["min"] | None = None,
    quantized_io: bool = False,
) -> Lowered:
    """Lower one program, or several methods by name. The programs are left unchanged.

    `partitioners` replace the backend's own. `transform_passes` run before ours.
    `fit` is a budget for the arena, in bytes.
    Raises `UncloneError` rather than return a program that the checker cannot prove.
    """
    own_partitioners = default_partitioners(backend)
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    if not programs:
        raise UncloneError("There is nothing to lower: the dict of programs is empty.")
    for method in programs.values():
        passes.require_program(method)
        refusals.refuse_what_cannot_run(method)
    refusals.refuse_bad_budget(fit)
    theirs = user_passes.by_method(transform_passes, programs)
    if any(map(user_passes.target_cortex_m, theirs.values())):
        own_partitioners, backend = [], "portable"
        compile_config = compile_config or user_passes.cortex_m_config()
    integer_ends: list[QuantizedTensor] = []
    if quantized_io:
        programs, integer_ends = integers.without_float_ends(programs)
        constant_methods = integers.constant_methods(integer_ends) | (constant_methods or {})
    donated = donation.resolve(programs, donate)
    spared = nodes_by_method(programs, keep_portable)
    dynamic = {name: declared_sizes.declared(one) for name, one in programs.items()}
    announce = progress or (lambda _: None)

    config = backend_config or ExecutorchBackendConfig()
    given = own_partitioners if partitioners is None else partitioners
    chosen = {name: sparing(for_method(given, name), spared[name]) for name in programs}

    announce("Rewriting updates and attention")
    with refusals.explained("making the program functional"):
        looping = [name for name in programs if prefers_loops(chosen[name], exact)]
        methods = functional_methods(programs, looping)
    pipeline = Pipeline(
        methods, config, chosen, donated, exact, store_zero_state, in_place_kernels, fit
    )

    announce("Removing copies and partitioning")
    with refusals.explained("lowering to Edge"):
        edge, objection = to_partitioned_edge(
            methods, pipeline, theirs, compile_config, constant_methods, generate_etrecord
        )

    announce("Planning memory" if fit is None else "Tiling and planning memory")
    with refusals.explained("emitting the program", map(edge.exported_program, methods)):
        manager = edge.to_executorch(pipeline.config)
    compat.edit_emitted_program(manager, clear_counters_first)

    announce("Checking")
    emitted = {name: manager.exported_program(name) for name in methods}
    for name, method in emitted.items():
        declared_sizes.refuse_narrowed(method.graph_module, dynamic[name])
    refusals.refuse_clashing_names(emitted)
    if config.emit_mutable_buffer_names:
        refusals.refuse_misplaced_first_values(emitted)
    buffer, saved = store_once(manager.buffer)
    for name, method in emitted.items():
        for outcome in tied_weights(method, saved):
            pipeline.planners[name].record.add(outcome)
    check(buffer, pipeline.planners, emitted.values())
    if objection:
        announce("Trying it on the runtime")
        trial.require_runs(manager, programs, objection)
    report = _report(backend, buffer, manager, pipeline, donated, integer_ends)
    refusals.refuse_overrun(report.stats.arena, fit)
    _tell_of_unusable(report.donations, strict_donation)
    signatures = {
        name: _signature(programs[name], manager.exported_program(name)) for name in programs
    }
    return Lowered(buffer, report, manager, signatures)


def _report(
    backend: str,
    buffer: bytes,
    manager: ExecutorchProgramManager,
    pipeline: Pipeline,
    donated: Mapping[str, list[int]],
    integer_ends: list[QuantizedTensor],
) -> Report:
    planners = pipeline.planners
    return Report(
        backend,
        {
            "unclone": versions.own(),
            "executorch": compat.EXECUTORCH_VERSION,
            "torch": compat.TORCH_VERSION,
        },
        inspect_pte(buffer),
        [
            dataclasses.replace(decision, method=name)
            for name, planner in planners.items()
            for decision in planner.record
        ],
        [
            outcome
            for name, planner in planners.items()
            if planner.plan
            for outcome in donation.outcomes(
                name, manager.exported_program(name), planner.plan, donated[name]
            )
        ],
        [*pipeline.requirements, *requirements.cleared_arena(buffer, intents_of(planners))],
        [planner.fit for planner in planners.values() if planner.fit],
        integer_ends,
    )


def _tell_of_unusable(donations: list[Donation], strict: bool) -> None:
    for given in donations:
        if given.unusable:
            message = (
                f"The donated input {given.name!r} of {given.method} "
                f"({given.dtype}{given.shape}) cannot be reused: {given.unusable}."
            )
            if strict:
                raise UncloneError(message)
            warnings.warn(message, DonationWarning, stacklevel=4)


def _signature(original: ExportedProgram, lowered: ExportedProgram) -> Signature:
    names = donation.input_names(lowered)
    mutated = [
        names.index(str(spec.target))
        for spec in lowered.graph_signature.output_specs
        if spec.kind == OutputKind.USER_INPUT_MUTATION
    ]
    spec = original.call_spec
    return Signature(spec.in_spec, spec.out_spec, donation.input_names(original), mutated)
