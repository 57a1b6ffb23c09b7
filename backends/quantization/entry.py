"""From a float program to a quantized, verified `.pte`, with a measure of what it lost."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from unclone.backends import registry
from unclone.backends.budget import Budget
from unclone.backends.lowered import Lowered
from unclone.backends.quantization import choice, coverage, weights
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.camera import CameraInput
from unclone.backends.quantization.layers import (
    CONVOLUTION,
    Layer,
    find_layers,
    with_recurrent_linears,
)
from unclone.backends.quantization.loss import Programs, error_between, loss_of
from unclone.backends.quantization.plan import QuantizationPlan
from unclone.backends.quantization.progress import Progress
from unclone.backends.quantization.ranking import by_share
from unclone.backends.quantization.relaxing import Relaxation, Relaxed
from unclone.backends.quantization.settings import NOISE, Quantization
from unclone.backends.quantization.static import Activations
from unclone.backends.quantization.workload import Workload
from unclone.backends.quantization.writing import written
from unclone.backends.verify.diagnosis import lower_verified
from unclone.fx_passes.copies.experts import with_experts
from unclone.fx_passes.core import programs, quantization
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record

Methods = dict[str, ExportedProgram]
Lower = Callable[[Methods], Lowered]


@dataclass(frozen=True)
class Quantized:
    lowered: Lowered
    programs: Methods
    plan: QuantizationPlan
    # Whether the weights are those of programs that were prepared for static int8.
    is_static: bool


def lower_quantized(
    program: Programs,
    samples: Any = None,
    *,
    measure: str = NOISE,
    max_error: float | None = None,
    labels: Iterable[Any] | None = None,
    **options: Any,
) -> Lowered:
    """Quantize, then `lower_verified`, then measure the loss into `report.loss`.

    `options` are the fields of `Quantization` and the arguments of `lower`. `samples` is a list of
    input tuples. Its last quarter measures the loss, and the rest calibrates. `labels` has each
    one's class, for the accuracy.
    """
    own = {one.name: options.pop(one.name) for one in fields(Quantization) if one.name in options}
    settings, methods, budget = (
        Quantization(**own),
        programs.by_method(program),
        Budget(error=max_error),
    )
    if not settings.is_asked and not options.get("cache_dtype"):
        raise UncloneError(
            "Give `qlinear`, `qembedding`, `quantize`, `target_size` or `cache_dtype`."
        )
    settings.require_backend(backend := options.get("backend", "xnnpack"))
    options["weight_growth"] = settings.weight_growth(options.get("weight_growth"))

    def workload() -> workloads.Workload:
        made = workloads.of_programs(methods, samples, measure, calibrates=True, labels=labels)
        budget.require_evidence(made.source, len(made.held_out))
        return made

    progress = options.get("progress") or (lambda _: None)
    lowered = quantize_and_lower(
        methods,
        settings,
        workload,
        partial(lower_verified, **options),
        progress,
        max_error,
        backend,
    ).lowered
    if overrun := budget.overrun(lowered.report):
        raise UncloneError(f"Over budget.\n{overrun}")
    return lowered


def with_experts_for(backend: str, methods: Methods) -> Methods:
    """With each mixture's experts as one layer, if that backend can pick them."""
    if not registry.named(backend).with_other_weights:
        return methods
    return {name: with_experts(method, Record()) for name, method in methods.items()}


def quantize_and_lower(
    methods: Methods,
    settings: Quantization,
    make_workload: Callable[[], workloads.Workload],
    lower: Lower,
    progress: Progress,
    max_error: float | None,
    backend: str,
) -> Quantized:
    """Making the workload can take minutes, so all that can be refused without it is first."""
    progress("finding the layers")
    modules = (method.graph_module for method in methods.values())
    if settings.is_asked and any(map(quantization.is_used_by, modules)):
        raise UncloneError("The model is quantized already. Give the float one.")
    as_written = methods
    given = methods = with_experts_for(backend, methods)
    if settings.rounds_linears:
        methods = {name: with_recurrent_linears(method) for name, method in methods.items()}
    layers = find_layers(methods)
    coverage.require_layers(methods, layers, settings)
    choice.require_known_names(layers, settings)
    roles = choice.static_roles(layers, settings)
    job = _Chooser(methods, layers, settings, lower, progress)
    if settings.target_size is not None:
        job.mixer([layer for layer in layers if layer.role in roles])
    weights.require_finite([*choice.by_flags(layers, settings)])
    weights.require_finite(
        [layer for layer in choice.asked(layers, settings) if layer.role in roles]
    )
    camera = CameraInput(methods, settings) if settings.uint8_image else None

    workload = make_workload()
    if any(given[name] is not method for name, method in as_written.items()):
        original = workload.original or workload.float_model
        workload = replace(workload.with_programs(given), original=original)
    coverage.require_finite_inputs(layers, workload, settings)
    obstacle = coverage.why_no_static(layers, workload)
    if obstacle and settings.quantize:
        raise UncloneError(obstacle)
    if roles and not obstacle:
        checked = camera.checking(workload) if camera else workload
        activations = Activations(given, roles, settings, checked, progress)
        job = _Chooser(
            activations.methods, activations.layers, settings, lower, progress, activations
        )
    if settings.target_size is not None:
        return job.for_a_size(workload)
    return job.statically(workload, camera, max_error, backend) if roles else job.by_flags(workload)


class _Chooser:
    """The three ways to choose a plan. Each ends in a file with its loss."""

    def __init__(
        self,
        methods: Methods,
        layers: Sequence[Layer],
        settings: Quantization,
        lower: Lower,
        progress: Progress,
        activations: Activations | None = None,
    ) -> None:
        self._activations = activations
        self._methods, self._layers, self._settings = methods, layers, settings
        self._lower, self._progress, self._record = lower, progress, Record()

    def by_flags(self, workload: Workload) -> Quantized:
        precisions = {k: [one] for k, one in choice.by_flags(self._layers, self._settings).items()}
        samples = () if self._settings.no_calibration else workload.calibration
        rounded = weights.round_layers(precisions, workload, samples, self._progress)
        held_out, progress = workload.held_out, self._progress
        costs = weights.costs_of(rounded, workload, held_out, progress, "ranking layers")
        plan = QuantizationPlan(
            {k: one for k, (one,) in rounded.items()}, {k: c for k, (c,) in costs.items()}
        )
        self._note_floats()
        return self._with_loss(self._lowered(plan), workload)

    def mixer(self, static: Sequence[Layer]) -> weights.Mixer:
        mixer = weights.Mixer(self._methods, self._layers, static, self._settings)
        if (target := self._settings.target_size or 0) < mixer.least_size:
            raise _too_small(target, mixer.least_size, self._layers, static)
        return mixer

    def for_a_size(self, workload: Workload) -> Quantized:
        activations = self._activations
        static = activations.static if activations else []
        mixer, target = self.mixer(static), self._settings.target_size or 0
        mixer.prepare(
            activations.workload if activations else workload, activations, self._progress
        )
        self._note_floats()
        aim = target
        while True:
            plan, expected = mixer.mix(aim)
            result = self._lowered(plan)
            if (size := len(result.lowered.buffer)) <= target:
                return self._with_loss(result, workload)
            if expected <= mixer.least_size:
                raise _too_small(target, size, self._layers, static)
            # Lowering stored more than was expected, so leave that much room.
            aim = max(expected - (size - target), mixer.least_size)

    def statically(
        self, workload: Workload, camera: CameraInput | None, max_error: float | None, backend: str
    ) -> Quantized:
        activations = self._activations
        assert activations
        precisions = choice.for_static(self._layers, activations.static, self._settings, backend)
        own, progress = activations.workload, self._progress
        # GPTQ looks better than it is on the samples that it was fitted to.
        fitting, weighing = workloads.split(own.calibration)
        rounded = weights.round_layers(precisions, own, fitting, progress)
        costs = weights.costs_of(rounded, own, weighing, progress, "ranking layers")
        relaxation = Relaxation(activations, rounded, costs)
        self._note_floats()

        def finished(step: Relaxed) -> Quantized:
            result = self._lowered(relaxation.plan(step), camera)
            notes = relaxation.notes(step)
            return self._with_loss(result, camera.driving(workload) if camera else workload, notes)

        if max_error is None:
            return finished(relaxation.steps(workload.measure)[-1])

        def is_within(step: Relaxed) -> bool:
            progress(f"trying a plan that takes {step.time:.0%} more time")
            tried = own.with_programs(written(self._methods, relaxation.plan(step)))
            return error_between(tried, own, weighing) <= max_error

        steps = relaxation.steps(None)
        at, stride = bisect.bisect(steps, False, hi=len(steps) - 1, key=is_within), 1
        # The samples that measure may disagree with those that chose.
        while True:
            result = finished(steps[at])
            if not Budget(error=max_error).overrun(result.lowered.report) or at == len(steps) - 1:
                return result
            at, stride = min(at + stride, len(steps) - 1), 2 * stride

    def _note_floats(self) -> None:
        activations = self._activations
        if self._settings.rounds_linears:
            usual = "convolutions take --quantize int8, or --target-size with samples"
            convolutions = (layer for layer in self._layers if layer.role == CONVOLUTION)
            reasons = {
                layer: activations.reasons.get(layer, "") if activations else usual
                for layer in convolutions
            }
            coverage.note_what_stays_float(self._methods, self._layers, reasons, self._record)

    def _lowered(self, plan: QuantizationPlan, camera: CameraInput | None = None) -> Quantized:
        quantized = written(self._methods, plan)
        if camera:
            camera.add_to(quantized)
        return Quantized(self._lower(quantized), quantized, plan, self._activations is not None)

    def _with_loss(
        self, result: Quantized, workload: Workload, notes: Sequence[str] = ()
    ) -> Quantized:
        # In float16 every layer rounds, and only the finished programs tell how.
        is_ranked = all(layer.weight.itemsize > 2 for layer in self._layers)
        unranked = {} if is_ranked else result.programs
        loss = loss_of(result.lowered, self._methods, unranked, workload, self._progress)
        if is_ranked:
            costs = {k: (result.plan.weights[k].name, c) for k, c in result.plan.costs.items()}
            loss = replace(loss, layers=by_share(costs), notes=[*loss.notes, *notes])
        report = result.lowered.report
        report = replace(report, decisions=[*self._record, *report.decisions], loss=loss)
        return replace(result, lowered=replace(result.lowered, report=report))


def _too_small(
    target: int, least: int, layers: Sequence[Layer], static: Sequence[Layer]
) -> UncloneError:
    floats = (layer for layer in layers if layer.role == CONVOLUTION and layer not in static)
    hint = " Convolutions are most of it. In int8 they need a float32 model and --samples."
    is_most = 2 * sum(layer.weight.nbytes for layer in floats) > least
    return UncloneError(
        f"No mix of precisions fits in {target:,} bytes. The smallest target size for this model "
        f"is {least:,} bytes.{hint if is_most and not static else ''}"
    )
