"""From an exported program to a checked `.pte`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from unclone.backends import registry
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
from unclone.backends.lowering.guarded_partitioner import GuardedPartitioner
from unclone.backends.lowering.target import Target
from unclone.backends.lowering.work import Build, Work
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.report import Donation, Report, StoredCache
from unclone.fx_passes import preparation
from unclone.fx_passes.attention.cache_storage import PagedCache
from unclone.fx_passes.conditions import data_sizes
from unclone.fx_passes.core import collector, compat, versions
from unclone.fx_passes.core.errors import DonationWarning, UncloneError
from unclone.fx_passes.core.programs import by_method
from unclone.fx_passes.tracing import steps


def lower(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    *,
    backend: str = "xnnpack",
    fallback: str | None = None,
    processor: str = "arm",
    weight_growth: int | None = None,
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
    max_data_size: int | Mapping[str, int] | None = None,
    quantized_io: bool = False,
    cache_dtype: str | torch.dtype | None = None,
    rolling_cache: bool = False,
    caller_cache: bool = False,
    share_state: bool = False,
    allow_training: bool = False,
) -> Lowered:
    """Lower one program, or several methods by name. The programs are left unchanged.

    `fallback` takes what `backend` leaves. `partitioners` replace their own.
    `transform_passes` run before ours. `processor` is the family that the file should be fast on.
    `fit` is a budget for the arena, and `weight_growth` for faster convolutions, both in bytes.
    `max_data_size` bounds the sizes that depend on data: all that have no bound, or some by name.
    Raises `UncloneError` rather than return a program that the checker cannot prove.
    """
    programs, named = by_method(program), registry.chosen(backend, fallback)
    refusals.refuse_bad_budget(fit)
    data_sizes.require_valid(max_data_size, programs)
    refusals.refuse_bad_growth(weight_growth)
    # A budget means that memory is short, and faster convolutions take more outside the arena.
    if fit and weight_growth is None:
        weight_growth = 0
    cache = refusals.cache_options(cache_dtype, rolling_cache, caller_cache)
    by_name = isinstance(transform_passes, Mapping)
    theirs = {
        name: user_passes.as_list(transform_passes.get(name) if by_name else transform_passes)
        for name in programs
    }
    # The pass manager of a backend stands for that backend.
    implied = user_passes.backends_of(one for listed in theirs.values() for one in listed)
    passes = {
        name: [*theirs[name], *user_passes.of_backends(() if implied else named)]
        for name in programs
    }
    named = implied or named
    named[0].require_suitable(
        {
            "rolling_cache": rolling_cache,
            "cache_dtype": cache_dtype,
            "fit": fit,
            "keep_portable": keep_portable,
        }
    )
    compile_config = compile_config or named[0].edge_config
    donated = donation.resolve(programs, donate)
    spared = partitioning.nodes_by_method(programs, keep_portable)
    if partitioners is None:
        partitioners = partitioning.of_backends(named)
    config = backend_config or ExecutorchBackendConfig()
    if caller_cache:
        config = planners.leaving_state_to_the_caller(config, programs)
    targets = [
        Target(
            name,
            partitioning.delegation(name, method, named, partitioners, spared[name], processor),
            config,
            exact,
            share_state=share_state,
            allow_training=allow_training,
            weight_growth=weight_growth,
            compile_config=compile_config,
            passes=passes[name],
            input_names=preparation.input_names(programs),
            donated=donated[name],
            budget=fit,
            max_data_size=max_data_size,
            quantized_io=quantized_io,
            store_zero_state=store_zero_state,
            in_place_kernels=in_place_kernels,
            cache=cache,
            has_etrecord=generate_etrecord,
        )
        for name, method in programs.items()
    ]
    refusals.refuse_bad_processor(processor, (b for one in targets for b in one.backends))
    build = functools.partial(_lowered, named[0].name, programs, constant_methods)
    lowered = build(targets, progress or (lambda _: None))
    refusals.refuse_overrun(lowered.report.stats.arena, fit)
    _tell_of_unusable(lowered.report.donations, strict_donation)
    absent = {one.title: None for target in targets for one in target.backends if not one.runs_here}
    if not absent:
        return lowered
    rehearse = functools.partial(build, [one.rehearsed() for one in targets], lambda _: None)
    return dataclasses.replace(
        lowered, absent_backends=tuple(absent), rehearse=functools.cache(rehearse)
    )


@collector.slowed()
def _lowered(
    backend: str,
    programs: dict[str, ExportedProgram],
    constant_methods: dict[str, Any] | None,
    targets: Sequence[Target],
    announce: Callable[[str], None],
) -> Lowered:
    first = targets[0]
    build = Build({one.method: Work(one, programs[one.method]) for one in targets}, first.config)
    works = build.methods.items()
    with refusals.with_all_other_operators(build.methods.values()):
        announce("Rewriting updates and attention")
        with refusals.explained("making the program functional"):
            pipeline.run(pipeline.EXPORTED, build)
        pipeline.run(pipeline.ATEN, build)

        announce("Removing copies and partitioning")
        if build.constant_methods:
            constant_methods = build.constant_methods | (constant_methods or {})
        with refusals.explained("lowering to Edge"):
            build.edge = steps.to_edge_transform_and_lower(
                build.programs,
                {
                    name: [*work.target.passes, hooks.edge_phase(build, work)]
                    for name, work in works
                },
                {name: _partitioners(build, work) for name, work in works},
                constant_methods,
                compat.without_verifier(copy.deepcopy(first.compile_config)),
                first.has_etrecord,
            )
            pipeline.run(pipeline.PARTITIONED, build)

        announce("Planning memory" if first.budget is None else "Tiling and planning memory")
        with refusals.explained("emitting the program", map(build.edge.exported_program, programs)):
            build.manager = steps.to_executorch(build.edge, hooks.backend_config(build))

        announce("Checking")
        pipeline.run(pipeline.FILE, build)
    signatures = {name: _signature(programs[name], build, name) for name in programs}
    report = _report(backend, build)
    return Lowered(
        build.buffer,
        report,
        build.manager,
        signatures,
        caches=tuple(build.caches),
        max_data_size=first.max_data_size,
    )


def _partitioners(build: Build, work: Work) -> list[Any]:
    # No other method, and not the app, could reach state that lies inside a delegate.
    is_private = len(build.methods) == 1 and work.target.hides_state

    def as_asked(partitioner: Any) -> Any:
        backend = registry.of_partitioner(partitioner)
        if backend.is_known:
            return backend.hasten(partitioner)
        return GuardedPartitioner(partitioner, is_private and backend.holds_zero_state)

    return list(map(as_asked, work.target.delegation.partitioners))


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
            if (plan := work.request.plan)
            for outcome in donation.outcomes(name, emitted[name], plan, work.target.donated)
        ],
        build.requirements,
        [work.request.fit for _, work in works if work.request.fit],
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
            warnings.warn(message, DonationWarning, stacklevel=3)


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
