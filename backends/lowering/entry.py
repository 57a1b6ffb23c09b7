"""From an exported program to a checked `.pte`."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from unclone.backends.lowered import Lowered, Signature
from unclone.backends.lowering import (
    donation,
    hooks,
    pipeline,
    planners,
    refusals,
    user_passes,
)
from unclone.backends.lowering import partitioners as partitioning
from unclone.backends.lowering.target import Target
from unclone.backends.lowering.work import Build, Work
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.report import Donation, Report, StoredCache
from unclone.backends.xnnpack.partitioning.alike_partitions import sharing_passes
from unclone.fx_passes import preparation
from unclone.fx_passes.attention.cache_storage import PagedCache
from unclone.fx_passes.core import collector, compat, versions
from unclone.fx_passes.core.errors import DonationWarning, UncloneError
from unclone.fx_passes.core.programs import by_method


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
    cache_dtype: str | torch.dtype | None = None,
    rolling_cache: bool = False,
    caller_cache: bool = False,
    share_state: bool = False,
    allow_training: bool = False,
) -> Lowered:
    """Lower one program, or several methods by name. The programs are left unchanged.

    `partitioners` replace the backend's own. `transform_passes` run before ours.
    `fit` is a budget for the arena, in bytes.
    Raises `UncloneError` rather than return a program that the checker cannot prove.
    """
    own_partitioners = partitioning.of_backend(backend)
    programs = by_method(program)
    refusals.refuse_bad_budget(fit)
    cache = refusals.cache_options(cache_dtype, rolling_cache, caller_cache)
    theirs = user_passes.by_method(transform_passes, programs)
    if any(map(user_passes.target_cortex_m, theirs.values())):
        own_partitioners, backend = [], "portable"
        compile_config = compile_config or user_passes.cortex_m_config()
    donated = donation.resolve(programs, donate)
    spared = partitioning.nodes_by_method(programs, keep_portable)
    given = own_partitioners if partitioners is None else partitioners

    config = backend_config or ExecutorchBackendConfig()
    if caller_cache:
        config = planners.leaving_state_to_the_caller(config, programs)
    build = Build({}, config)
    for name, method in programs.items():
        chosen = partitioning.sparing(partitioning.for_method(given, name), spared[name])
        target = Target(
            name,
            chosen,
            build.config,
            exact,
            partitioning.taken_before_xnnpack(method, chosen),
            share_state=share_state,
            allow_training=allow_training,
            compile_config=compile_config,
            input_names=preparation.input_names(programs),
            donated=donated[name],
            budget=fit,
            quantized_io=quantized_io,
            store_zero_state=store_zero_state,
            in_place_kernels=in_place_kernels,
            cache=cache,
            is_watched=bool(theirs[name]) or generate_etrecord,
        )
        build.methods[name] = Work(target, method)

    announce = progress or (lambda _: None)
    with refusals.with_all_other_operators(build.methods.values()):
        announce("Rewriting updates and attention")
        with refusals.explained("making the program functional"):
            pipeline.run(pipeline.EXPORTED, build)
        pipeline.run(pipeline.ATEN, build)

        announce("Removing copies and partitioning")
        if build.constant_methods:
            constant_methods = build.constant_methods | (constant_methods or {})
        works = build.methods.items()
        with refusals.explained("lowering to Edge"):
            build.edge = to_edge_transform_and_lower(
                build.programs,
                {name: [*theirs[name], hooks.EdgePhase(build, work)] for name, work in works},
                {name: list(map(sharing_passes, work.target.partitioners)) for name, work in works},
                constant_methods,
                compat.without_verifier(copy.deepcopy(compile_config)),
                generate_etrecord,
            )
            pipeline.run(pipeline.PARTITIONED, build)

        announce("Planning memory" if fit is None else "Tiling and planning memory")
        with refusals.explained("emitting the program", map(build.edge.exported_program, programs)):
            build.manager = build.edge.to_executorch(hooks.backend_config(build))

        announce("Checking")
        pipeline.run(pipeline.FILE, build)
    report = _report(backend, build)
    refusals.refuse_overrun(report.stats.arena, fit)
    _tell_of_unusable(report.donations, strict_donation)
    signatures = {name: _signature(programs[name], build, name) for name in programs}
    return Lowered(build.buffer, report, build.manager, signatures, caches=tuple(build.caches))


def _report(backend: str, build: Build) -> Report:
    works, emitted = build.methods.items(), build.emitted
    installed = {name: versions.installed(name) for name in ("executorch", "torch")}
    return Report(
        backend,
        {"unclone": versions.own(), **installed},
        inspect_pte(build.buffer),
        [dataclasses.replace(one, method=name) for name, work in works for one in work.record],
        [
            outcome
            for name, work in works
            if work.plan
            for outcome in donation.outcomes(name, emitted[name], work.plan, work.target.donated)
        ],
        build.requirements,
        [work.fit for _, work in works if work.fit],
        build.integer_ends,
        caches=list(map(_described, build.caches)),
    )


def _described(cache: PagedCache) -> StoredCache:
    dtype, layout = str(cache.dtype).removeprefix("torch."), cache.layout
    return StoredCache(cache.name, dtype, layout.slots, layout.paged(cache.kept_slots))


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


def _signature(original: ExportedProgram, build: Build, method: str) -> Signature:
    lowered, paged = build.manager.exported_program(method), build.methods[method].paged_inputs
    names = donation.input_names(lowered)
    mutated = [
        names.index(str(spec.target))
        for spec in lowered.graph_signature.output_specs
        if spec.kind == OutputKind.USER_INPUT_MUTATION
    ]
    spec, ranges = original.call_spec, dict(original.range_constraints)
    given = donation.input_names(original)
    return Signature(spec.in_spec, spec.out_spec, given, mutated, ranges, paged)
