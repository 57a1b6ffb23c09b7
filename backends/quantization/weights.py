"""Rounds all layers' weights: to the precisions that flags ask for, or to a mix for a size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization import choice, sensitivity
from unclone.backends.quantization import workload as workloads
from unclone.backends.quantization.layers import EMBEDDING, LINEAR, Layer, ancestors
from unclone.backends.quantization.rounding import (
    InputStatistics,
    Precision,
    Rounded,
    round_weight,
    rounded_by_rows,
)
from unclone.backends.quantization.sensitivity import Change, Progress
from unclone.backends.quantization.settings import Quantization
from unclone.fx_passes.core import programs
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.values import digest

# What a file holds besides tensors: a header, and each operator with its share of padding.
_FILE_BYTES, _OPERATOR_BYTES, _LAYER_BYTES = 4096, 256, 1536


def round_layers(
    precisions: Mapping[Layer, Sequence[Precision]],
    workload: workloads.Workload,
    samples: Sequence[object],
    progress: Progress,
) -> dict[Layer, list[Rounded]]:
    """Each layer in each of its precisions."""
    for layer in precisions:
        if not layer.weight.isfinite().all():
            raise UncloneError(
                f"The weight of {layer.name} has NaN or infinity, which no integer stands for. "
                "Keep that layer with --keep-float."
            )
    rounded: dict[Layer, list[Rounded]] = {}

    def add(layer: Layer, inputs: InputStatistics | None) -> None:
        progress(f"rounding layer {len(rounded) + 1} of {len(precisions)}")
        head = rounded.get(layer.tied, []) if layer.tied else []
        # One table serves a tied pair, so the embedding takes the integers of its head.
        shared = {one.precision[:2]: one for one in head if one.precision.bits == 8}
        rounded[layer] = [
            shared[precision[:2]]._replace(precision=precision)
            if precision[:2] in shared
            else round_weight(layer.weight, precision, inputs)
            for precision in precisions[layer]
        ]

    # Fitting weights to random inputs would make them worse on real ones.
    real = () if workload.source == workloads.RANDOM else samples
    linears = [layer for layer in precisions if layer.role == LINEAR]
    for layer, seen in sensitivity.seen_inputs(
        workload, real, linears, lambda at: progress(f"calibrating on {at}")
    ):
        coarsest = min(precisions[layer], key=lambda one: one.bits)
        add(layer, seen.statistics(layer.weight, coarsest) if seen else None)
    for layer in precisions:
        if layer.role == EMBEDDING:
            add(layer, None)
    return rounded


class Mixer:
    """Rounds every layer in every precision once, and then gives the best mix for any size."""

    def __init__(
        self,
        methods: Mapping[str, ExportedProgram],
        layers: Sequence[Layer],
        settings: Quantization,
    ) -> None:
        self._precisions = choice.candidates(layers, settings)
        self._rest = _size_without(methods, list(self._precisions))
        free = {layer: [0.0] * len(own) for layer, own in self._precisions.items()}
        self._options = choice.options(self._precisions, free)
        self._rounded: dict[Layer, list[Rounded]] = {}
        # An estimate, like every size here, and rather too large than too small.
        self.least_size = self._rest + choice.least_size(self._options)

    def prepare(self, workload: workloads.Workload, progress: Progress) -> None:
        # GPTQ looks better than it is on the samples that it was fitted to.
        fitting, weighing = workloads.split(workload.calibration or workload.held_out)
        self._rounded = round_layers(self._precisions, workload, fitting, progress)
        changes = {
            layer: [
                Change(one.values, rounded_by_rows if one.precision.is_dynamic else None)
                for one in own
            ]
            for layer, own in self._rounded.items()
        }
        costs = sensitivity.costs(
            workload, weighing, changes, lambda at: progress(f"weighing precisions on {at}")
        )
        for layer in changes.keys() - costs.keys():
            costs[layer] = [_relative_error(layer, one) for one in self._rounded[layer]]
        self._options = choice.options(self._precisions, costs)

    def mix(self, size: int) -> tuple[dict[Layer, Rounded], int]:
        """The layers that are not left in float, and the size that is expected of the file."""
        chosen = choice.best_within(self._options, size - self._rest)
        rounded = {
            layer: self._rounded[layer][self._precisions[layer].index(precision)]
            for option in chosen
            for layer, precision in option.precisions.items()
        }
        return rounded, self._rest + sum(option.size for option in chosen)


def _relative_error(layer: Layer, rounded: Rounded) -> float:
    """For a layer without a gradient: as if the result were off by as much as the weight is."""
    weight = layer.weight.float()
    return float(
        (rounded.values() - weight).square().sum() / weight.square().sum().clamp(min=1e-30)
    )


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
