"""From an exported program to a checked `.pte`."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import TreeSpec

from unclone.backends import checker, donation, refusals
from unclone.backends.method_planner import MethodPlanner, planners_for
from unclone.backends.partitioner import CopyAwarePartitioner
from unclone.backends.reference import operator_namespaces
from unclone.backends.report import Donation, Report
from unclone.backends.runner import load_kernels
from unclone.backends.stats import inspect_pte
from unclone.backends.xnnpack_forms import JoinPartitions
from unclone.fx_passes import compat, passes, values, versions
from unclone.fx_passes.errors import DonationWarning, UncloneError
from unclone.fx_passes.preparation import functional_methods, rewrite_method
from unclone.fx_passes.rewriter import Options

BACKENDS = ("xnnpack", "portable")


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a method's flat inputs and outputs map to the module's."""

    in_spec: TreeSpec | None
    out_spec: TreeSpec | None
    input_names: list[str]
    # These inputs come back first among the outputs.
    mutated_inputs: list[int]


@dataclasses.dataclass(frozen=True)
class Lowered:
    buffer: bytes = dataclasses.field(repr=False)
    report: Report = dataclasses.field(repr=False)
    manager: ExecutorchProgramManager
    signatures: dict[str, Signature] = dataclasses.field(repr=False)


def lower(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    *,
    backend: str = "xnnpack",
    donate: Iterable[str | int] = (),
    strict_donation: bool = False,
    exact: bool = False,
    constant_methods: dict[str, Any] | None = None,
    partitioners: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    transform_passes: Sequence[Any] | Mapping[str, Sequence[Any]] = (),
    compile_config: EdgeCompileConfig | None = None,
    backend_config: ExecutorchBackendConfig | None = None,
    generate_etrecord: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Lowered:
    """Lower one program, or several methods by name. The programs are left unchanged.

    `partitioners` replace the backend's own. `transform_passes` run before ours.
    Raises `UncloneError` rather than return a program that the checker cannot prove.
    """
    if backend not in BACKENDS:
        raise UncloneError(f"Unknown backend {backend!r}. Use 'xnnpack' or 'portable'.")
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    if not programs:
        raise UncloneError("There is nothing to lower: the dict of programs is empty.")
    for method in programs.values():
        passes.require_program(method)
        refusals.refuse_what_cannot_run(method)
    donated = donation.resolve(programs, donate)
    dynamic = [size for p in programs.values() for size in refusals.dynamic_sizes(p)]
    announce = progress or (lambda _: None)
    namespaces = set().union(*(operator_namespaces(p.graph_module) for p in programs.values()))
    load_kernels(namespaces)
    config = backend_config or ExecutorchBackendConfig()
    # Weights in a separate file can be swapped, so nothing may be computed from them here.
    options = Options(exact, values.LITERALS) if config.external_constants else Options(exact)

    announce("Rewriting updates and attention")
    with refusals.explained("making the program functional"):
        methods = functional_methods(programs)
    planners = planners_for(methods, config, donated)
    for name, method in methods.items():
        rewrite_method(method, planners[name].record, options)

    announce("Removing copies and partitioning")
    edge_passes = {
        name: [
            *_for_method(transform_passes, name),
            *_edge_passes(planner, options, backend == "xnnpack" and partitioners is None),
        ]
        for name, planner in planners.items()
    }
    if partitioners is None:
        partitioners = [CopyAwarePartitioner()] if backend == "xnnpack" else []
    with refusals.explained("lowering to Edge"):
        edge = to_edge_transform_and_lower(
            methods,
            transform_passes=edge_passes,
            partitioner={name: _for_method(partitioners, name) for name in methods},
            constant_methods=constant_methods,
            compile_config=copy.deepcopy(compile_config),
            generate_etrecord=generate_etrecord,
        )

    announce("Planning memory")
    ours = all(planner.is_ours for planner in planners.values())
    config = dataclasses.replace(
        config,
        memory_planning_pass=planners,
        # Our planner does both, and asks first whether it is safe.
        remove_view_copy=config.remove_view_copy and not ours,
        run_reinplace_pass=config.run_reinplace_pass and not ours,
        # torchao's operators have no kernels until they are fused.
        do_quant_fusion_and_const_prop=config.do_quant_fusion_and_const_prop
        or "torchao" in namespaces,
    )
    with refusals.explained("emitting the program"):
        manager = edge.to_executorch(config)

    announce("Checking")
    refusals.refuse_lost_dynamism(dynamic)
    _check(manager.buffer, planners)
    report = _report(backend, manager, planners, donated)
    _tell_of_unusable(report.donations, strict_donation)
    signatures = {
        name: _signature(programs[name], manager.exported_program(name)) for name in programs
    }
    return Lowered(manager.buffer, report, manager, signatures)


def _for_method(given: Sequence[Any] | Mapping[str, Sequence[Any]], name: str) -> list[Any]:
    return list(given.get(name, ()) if isinstance(given, Mapping) else given)


def _edge_passes(planner: MethodPlanner, options: Options, xnnpack: bool) -> list[passes.CopyPass]:
    kinds = [passes.RemoveCopies, JoinPartitions] if xnnpack else [passes.RemoveCopies]
    chosen = [kind(record=planner.record) for kind in kinds]
    for one in chosen:
        one.options = dataclasses.replace(options, growth=one.growth)
    return chosen


def _check(buffer: bytes, planners: Mapping[str, MethodPlanner]) -> None:
    refusals.refuse_missing_kernels(buffer)
    intents = {name: planner.intent for name, planner in planners.items() if planner.intent}
    if findings := checker.check(buffer, intents):
        listed = "\n".join(f"  {finding}" for finding in findings[:5])
        raise UncloneError(f"The checker could not prove the lowered program right:\n{listed}")


def _report(
    backend: str,
    manager: ExecutorchProgramManager,
    planners: Mapping[str, MethodPlanner],
    donated: Mapping[str, list[int]],
) -> Report:
    return Report(
        backend,
        {
            "unclone": versions.own(),
            "executorch": compat.EXECUTORCH_VERSION,
            "torch": compat.TORCH_VERSION,
        },
        inspect_pte(manager.buffer),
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
            warnings.warn(message, DonationWarning, stacklevel=3)


def _signature(original: ExportedProgram, lowered: ExportedProgram) -> Signature:
    names = donation.input_names(lowered)
    mutated = [
        names.index(str(spec.target))
        for spec in lowered.graph_signature.output_specs
        if spec.kind == OutputKind.USER_INPUT_MUTATION
    ]
    spec = original.call_spec
    return Signature(spec.in_spec, spec.out_spec, donation.input_names(original), mutated)
