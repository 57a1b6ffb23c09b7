"""From a float program to a quantized, verified `.pte`, with a measure of what it lost."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from unclone.backends.budget import Budget
from unclone.backends.lowered import Lowered
from unclone.backends.quantization import choice, weights
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.camera import CameraInput
from unclone.backends.quantization.layers import (
    CONVOLUTION,
    LINEAR,
    Layer,
    find_layers,
    weighted,
    with_recurrent_linears,
)
from unclone.backends.quantization.loss import Programs, loss_of
from unclone.backends.quantization.progress import Progress
from unclone.backends.quantization.ranking import by_share
from unclone.backends.quantization.rounding import Precision, Rounded
from unclone.backends.quantization.settings import NOISE, Quantization
from unclone.backends.quantization.static import statically_quantized
from unclone.backends.quantization.watching import Apply, Watching
from unclone.backends.quantization.writing import with_weights
from unclone.backends.verify.diagnosis import lower_verified
from unclone.fx_passes.core import ops, programs, quantization, shapes
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import decision

Methods = dict[str, ExportedProgram]
Lower = Callable[[Methods], Lowered]


@dataclass(frozen=True)
class Quantized:
    lowered: Lowered
    programs: Methods
    # The weights that were rounded here. PT2E's are not among them.
    rounded: dict[Layer, Rounded]
    # What each of them adds to the error, if they are all that rounds.
    costs: dict[Layer, float] | None


def lower_quantized(
    program: Programs,
    samples: Any = None,
    *,
    measure: str = NOISE,
    max_error: float | None = None,
    **options: Any,
) -> Lowered:
    """Quantize, then `lower_verified`, then measure the loss into `report.loss`.

    `options` are the fields of `Quantization` and the arguments of `lower`. `samples` is a list of
    input tuples. Its last quarter measures the loss, and the rest calibrates.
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
    settings.require_backend(options.get("backend", "xnnpack"))
    options["weight_growth"] = settings.weight_growth(options.get("weight_growth"))

    def workload() -> workloads.Workload:
        made = workloads.of_programs(methods, samples, measure, calibrates=True)
        budget.require_evidence(made.source, len(made.held_out))
        return made

    progress = options.get("progress") or (lambda _: None)
    lowered = quantize_and_lower(
        methods, settings, workload, lambda ones: lower_verified(ones, **options), progress
    ).lowered
    if overrun := budget.overrun(lowered.report):
        raise UncloneError(f"Over budget.\n{overrun}")
    return lowered


def quantize_and_lower(
    methods: Methods,
    settings: Quantization,
    make_workload: Callable[[], workloads.Workload],
    lower: Lower,
    progress: Progress,
) -> Quantized:
    """Making the workload can take minutes, so all that can be refused without it is first."""
    progress("finding the layers")
    modules = (method.graph_module for method in methods.values())
    if settings.is_asked and any(map(quantization.is_used_by, modules)):
        raise UncloneError("The model is quantized already. Give the float one.")
    if settings.rounds_linears:
        methods = {name: with_recurrent_linears(method) for name, method in methods.items()}
    layers, record = find_layers(methods), Record()
    _require_layers(methods, layers, settings)
    choice.require_known_names(layers, settings)
    _note_what_stays_float(methods, layers, settings, record)
    usable = _without_unknown_rows(layers, record) if settings.has_dynamic_activations else layers
    mixer = None if settings.target_size is None else _mixer(methods, usable, settings)
    precisions = choice.by_flags(usable, settings)
    weights.require_finite(list(precisions))

    workload = make_workload()
    _require_finite_inputs(layers, workload, settings)
    if mixer:
        mixer.prepare(workload, progress)
        result = _for_a_size(methods, usable, settings.target_size or 0, mixer, lower)
    elif settings.quantize:
        _require_static(usable, workload)
        camera = CameraInput(methods, settings) if settings.uint8_image else None
        rounded = _by_flags(precisions, settings, workload, progress)
        checked = camera.checking(workload) if camera else workload
        quantized = with_weights(methods, rounded)
        quantized = statically_quantized(quantized, settings, checked, record, progress)
        if camera:
            quantized, workload = camera.added_to(quantized), camera.driving(workload)
        result = Quantized(lower(quantized), quantized, rounded, None)
    else:
        rounded = _by_flags(precisions, settings, workload, progress)
        single = {layer: [one] for layer, one in rounded.items()}
        costs = weights.costs_of(single, workload, workload.held_out, progress, "ranking layers")
        quantized = with_weights(methods, rounded)
        result = Quantized(
            lower(quantized), quantized, rounded, {k: v for k, (v,) in costs.items()}
        )
    return _with_loss(result, methods, layers, workload, record, progress)


def _with_loss(
    result: Quantized,
    methods: Methods,
    layers: Sequence[Layer],
    workload: workloads.Workload,
    record: Record,
    progress: Progress,
) -> Quantized:
    # In float16 every layer rounds, and only the finished programs tell how.
    is_ranked = result.costs is not None and all(one.weight.itemsize > 2 for one in layers)
    loss = loss_of(
        result.lowered, methods, {} if is_ranked else result.programs, workload, progress
    )
    if is_ranked:
        costs = {k: (result.rounded[k].name, cost) for k, cost in (result.costs or {}).items()}
        loss = replace(loss, layers=by_share(costs))
    report = result.lowered.report
    report = replace(report, decisions=[*record, *report.decisions], loss=loss)
    return replace(result, lowered=replace(result.lowered, report=report))


def _require_layers(methods: Methods, layers: Sequence[Layer], settings: Quantization) -> None:
    if settings.qlinear and not any(layer.role == LINEAR for layer in layers):
        raise UncloneError("The model has no linear layers. Leave --qlinear out.")
    # A table that is read only at fixed positions is no layer, but the flag is not mistaken then.
    kinds = {ops.kind(node) for method in methods.values() for node in method.graph.nodes}
    if settings.qembedding and "embedding" not in kinds:
        raise UncloneError("The model has no embedding layers. Leave --qembedding out.")


def _require_finite_inputs(
    layers: Sequence[Layer], workload: workloads.Workload, settings: Quantization
) -> None:
    """A sample may have infinity, as a mask does, unless that reaches a layer."""
    samples = [*workload.calibration, *workload.held_out]
    if not any(one.isinf().any() for one in pytree.tree_leaves(samples) if torch.is_tensor(one)):
        return
    model, reached = workload.float_model(), []

    def visit(layer: Layer, apply: Apply, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if x.isinf().any() and not choice.is_kept(layer, settings.keep_float):
            reached.append(layer)
        return apply(x, weight)

    for number, sample in enumerate(samples, start=1):
        with torch.no_grad(), Watching(layers, visit):
            model(sample)
        if reached:
            raise UncloneError(
                f"An infinite value of sample {number} reaches {reached[0].name}, and no integer "
                "stands for it. Leave that sample out, or keep the layer with --keep-float."
            )


def _require_static(layers: Sequence[Layer], workload: workloads.Workload) -> None:
    if workload.source == workloads.RANDOM or not workload.calibration:
        raise UncloneError(
            "Static int8 takes the range of each activation from real inputs. "
            "Give --samples with at least two, and better a hundred."
        )
    if any(layer.weight.dtype != torch.float32 for layer in layers):
        raise UncloneError("Static int8 needs a float32 model.")


def _note_what_stays_float(
    methods: Methods, layers: Sequence[Layer], settings: Quantization, record: Record
) -> None:
    found = {node for layer in layers for _, node in layer.uses}
    rounds_linears = settings.rounds_linears
    for name, method in methods.items():
        for node in programs.all_nodes(method.graph_module):
            if not (how := weighted(node)) or (how.is_transposed and how.role != CONVOLUTION):
                continue
            if node.graph is not method.graph and not (rounds_linears and node in found):
                reason = "in a branch or a loop, only --qlinear reaches the outermost one's linears"
            elif rounds_linears and how.role == CONVOLUTION:
                reason = "only --quantize int8 covers convolutions"
            elif rounds_linears and node not in found:
                reason = "its weight changes or has one column, or its result is constant"
            else:
                continue
            record.add(decision(node, "declined", f"it is not quantized: {reason}", method=name))


def _without_unknown_rows(layers: Sequence[Layer], record: Record) -> list[Layer]:
    """torchao asks whether a linear has one row, and tracing cannot say if that depends on data."""
    reason = "it is not quantized: whether its input has one row depends on data"
    usable = []
    for layer in layers:
        sizes = [size for _, node in layer.uses for size in shapes.value(node).shape]
        if layer.role == LINEAR and any(map(_may_be_one_by_data, sizes)):
            record.add(decision(layer.uses[0][1], "declined", reason, method=layer.uses[0][0]))
            if layer.tied:
                layer.tied.tied, layer.tied.stays_stored = None, True
        else:
            usable.append(layer)
    return usable


def _may_be_one_by_data(size: Any) -> bool:
    return bool(free_unbacked_symbols(size)) and not statically_known_true(size != 1)


def _by_flags(
    precisions: Mapping[Layer, Precision],
    settings: Quantization,
    workload: workloads.Workload,
    progress: Progress,
) -> dict[Layer, Rounded]:
    samples = () if settings.no_calibration else workload.calibration
    single = {layer: [one] for layer, one in precisions.items()}
    rounded = weights.round_layers(single, workload, samples, progress)
    return {layer: one for layer, (one,) in rounded.items()}


def _mixer(methods: Methods, layers: Sequence[Layer], settings: Quantization) -> weights.Mixer:
    mixer, target = weights.Mixer(methods, layers, settings), settings.target_size or 0
    if target < mixer.least_size:
        raise _too_small(target, mixer.least_size, layers)
    return mixer


def _for_a_size(
    methods: Methods, layers: Sequence[Layer], target: int, mixer: weights.Mixer, lower: Lower
) -> Quantized:
    aim = target
    while True:
        rounded, expected = mixer.mix(aim)
        quantized = with_weights(methods, rounded)
        lowered = lower(quantized)
        if (size := len(lowered.buffer)) <= target:
            return Quantized(lowered, quantized, rounded, mixer.costs(rounded))
        if expected <= mixer.least_size:
            raise _too_small(target, size, layers)
        # Lowering stored more than was expected, so leave that much room.
        aim = max(expected - (size - target), mixer.least_size)


def _too_small(target: int, least: int, layers: Sequence[Layer]) -> UncloneError:
    convolutions = sum(layer.weight.nbytes for layer in layers if layer.role == CONVOLUTION)
    hint = " Convolutions are most of it, and --quantize int8 shrinks those."
    return UncloneError(
        f"No mix of precisions fits in {target:,} bytes. The smallest target size for this model "
        f"is {least:,} bytes.{hint if 2 * convolutions > least else ''}"
    )
