"""Rounds all layers' weights: to the precisions that flags ask for, or to a mix for a size."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization import calibrating, choice, sensitivity
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.kept import KeptResults
from unclone.backends.quantization.layers import EMBEDDING, Layer, ancestors
from unclone.backends.quantization.plan import QuantizationPlan
from unclone.backends.quantization.progress import Countdown, Progress
from unclone.backends.quantization.rounding import Precision, Rounded, round_weight, rounded_by_rows
from unclone.backends.quantization.sensitivity import Change
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.static import Activations
from unclone.backends.quantization.trust import SeenInputs
from unclone.fx_passes.core import programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.lazy_weights import pieces
from unclone.fx_passes.core.values import digest

# What a file holds besides tensors: a header, and each operator with its share of padding.
_FILE_BYTES, _OPERATOR_BYTES, _LAYER_BYTES = 4096, 256, 1536


def require_finite(layers: Sequence[Layer]) -> None:
    for layer in layers:
        if not all(torch.stack([*x.aminmax()]).isfinite().all() for _, x in pieces(layer.weight)):
            raise UncloneError(
                f"The weight of {layer.name} has NaN or infinity, which no integer stands for. "
                "Keep that layer with --keep-float."
            )


def round_layers(
    precisions: Mapping[Layer, Sequence[Precision]],
    workload: workloads.Workload,
    samples: Sequence[object],
    progress: Progress,
) -> dict[Layer, list[Rounded]]:
    """Each layer in each of its precisions. Each is kept as soon as it is done."""
    # Fitting weights to random inputs would make them worse on real ones.
    real = () if workload.source == workloads.RANDOM else samples
    linears = [layer for layer in precisions if layer.role != EMBEDDING]
    kept, rounded = KeptResults(), {}
    fitted = functools.cache(lambda: real and [workload.identity(real), *map(_named, linears)])

    def entry(layer: Layer) -> Path | None:
        return kept.entry(lambda: [_named(layer), repr(precisions[layer]), fitted()])

    def is_kept(layer: Layer) -> bool:
        if found := kept.get(entry(layer)):
            rounded[layer] = [Rounded(p, *x) for p, x in zip(precisions[layer], found, strict=True)]
        return bool(found)

    def add(layer: Layer, seen: SeenInputs | None) -> None:
        text = f"rounding layer {len(rounded) + 1} of {len(precisions)}"
        countdown().starting(text, layer.weight.numel())
        coarsest = min(precisions[layer], key=lambda one: one.bits)
        inputs = seen.statistics(layer.weight, coarsest) if seen else None
        # Precisions that differ only in how the input is rounded have the same integers.
        kinds = {one[:2]: one for one in precisions[layer]}
        made = {kind: round_weight(layer.weight, one, inputs) for kind, one in kinds.items()}
        rounded[layer] = [made[one[:2]]._replace(precision=one) for one in precisions[layer]]
        kept.put(entry(layer), [(one.integers, one.scales) for one in rounded[layer]])

    wanted = {layer for layer in linears if not is_kept(layer)}
    tables = [layer for layer in precisions if layer.role == EMBEDDING]
    work = sum(layer.weight.numel() for layer in (*wanted, *tables) if layer.tied not in wanted)
    countdown = functools.cache(lambda: Countdown(progress, work))
    calibrating.calibrate(workload, real, linears, wanted, add, progress)
    for table in tables:
        # One table serves a tied pair, so the embedding takes the integers of its head.
        head = rounded.get(table.tied, []) if table.tied else []
        shared = {one.precision[:2]: one for one in head if one.precision.bits == 8}
        if all(precision[:2] in shared for precision in precisions[table]):
            rounded[table] = [shared[p[:2]]._replace(precision=p) for p in precisions[table]]
        elif not is_kept(table):
            add(table, None)
    return {layer: rounded[layer] for layer in precisions}


def _named(layer: Layer) -> str:
    return f"{layer.role} {layer.digest}"


def costs_of(
    rounded: Mapping[Layer, Sequence[Rounded]],
    workload: workloads.Workload,
    samples: Sequence[object],
    progress: Progress,
    doing: str,
) -> dict[Layer, list[float]]:
    """What each rounding alone would add to the error, for the layers that a gradient reaches."""

    def key() -> Any:
        own = [
            (_named(layer), [(repr(r.precision), *r[1:]) for r in rounded[layer]])
            for layer in rounded
        ]
        return ["costs", workload.identity(samples), own]

    def make() -> list[list[float] | None]:
        changes = {
            layer: [
                Change(one.values, rounded_by_rows if one.precision.is_dynamic else None)
                for one in own
            ]
            for layer, own in rounded.items()
        }
        found = sensitivity.costs(workload, samples, changes, progress, doing)
        return list(map(found.get, rounded))

    costs = KeptResults().get_or_make(key, make) if rounded else []
    return {layer: own for layer, own in zip(rounded, costs, strict=True) if own is not None}


class Mixer:
    """Rounds every layer in every precision once, and then gives the best mix for any size."""

    def __init__(
        self,
        methods: Mapping[str, ExportedProgram],
        layers: Sequence[Layer],
        static: Sequence[Layer],
        settings: Quantization,
    ) -> None:
        self._precisions = choice.candidates(layers, static, settings)
        self._rest = _size_without(methods, list(self._precisions))
        free = {layer: [0.0] * len(own) for layer, own in self._precisions.items()}
        self._options = choice.options(self._precisions, free)
        self._calibrates = not settings.no_calibration
        self._activations: Activations | None = None
        self._rounded: dict[Layer, list[Rounded]] = {}
        self._costs: dict[Layer, list[float]] = {}
        # An estimate, like every size here, and rather too large than too small.
        self.least_size = self._rest + choice.least_size(self._options)
        require_finite(list(self._precisions))

    def prepare(
        self, workload: workloads.Workload, activations: Activations | None, progress: Progress
    ) -> None:
        self._activations = activations
        # GPTQ looks better than it is on the samples that it was fitted to.
        fitting, weighing = workloads.split(workload.calibration or workload.held_out)
        fitting = fitting if self._calibrates else ()
        self._rounded = rounded = round_layers(self._precisions, workload, fitting, progress)
        self._costs = costs_of(rounded, workload, weighing, progress, "weighing precisions")
        costs = {
            layer: self._costs.get(layer) or [_relative_error(layer, one) for one in own]
            for layer, own in rounded.items()
        }
        if activations:
            static = {layer: own[0] for layer, own in rounded.items() if own[0].precision.is_static}
            for layer, cost in activations.plan(static, {}).costs.items():
                costs[layer] = [costs[layer][0] + cost]
        self._options = choice.options(self._precisions, costs)

    def mix(self, size: int) -> tuple[QuantizationPlan, int]:
        """With the size that is expected of the file."""
        chosen = choice.best_within(self._options, size - self._rest)
        picks = {
            layer: self._precisions[layer].index(precision)
            for option in chosen
            for layer, precision in option.precisions.items()
        }
        rounded = {layer: self._rounded[layer][at] for layer, at in picks.items()}
        costs = {
            layer: self._costs[layer][at] for layer, at in picks.items() if layer in self._costs
        }
        plan = (
            self._activations.plan(rounded, costs)
            if self._activations
            else QuantizationPlan(rounded, costs)
        )
        return plan, self._rest + sum(option.size for option in chosen)


def _relative_error(layer: Layer, rounded: Rounded) -> float:
    """For a layer without a gradient: as if the result were off by as much as the weight is."""
    values, sums = rounded.values(), torch.zeros(2)
    for rows, own in pieces(layer.weight):
        sums += torch.stack([(values[rows] - own).square().sum(), own.float().square().sum()])
    return float(sums[0] / sums[1].clamp(min=1e-30))


def _size_without(methods: Mapping[str, ExportedProgram], layers: Sequence[Layer]) -> int:
    """The size of the file, but for these layers' weights."""
    uses = [node for layer in layers for _, node in layer.uses]
    replaced = {
        source for layer in layers for weight in layer.sources for source in ancestors(weight)
    }
    tensors = {
        digest(tensor): tensor.nbytes
        for method in methods.values()
        for node, _, tensor in programs.stored(method)
        # A large state of zeros is not stored.
        if isinstance(tensor, Tensor) and node.users and node not in replaced
        if tensor.nbytes < _FILE_BYTES or tensor.any()
    }
    nodes = (
        node for method in methods.values() for node in programs.all_nodes(method.graph_module)
    )
    operators = sum(node.op == "call_function" for node in nodes)
    return (
        _FILE_BYTES + sum(tensors.values()) + operators * _OPERATOR_BYTES + len(uses) * _LAYER_BYTES
    )
