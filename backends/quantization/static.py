"""Prepares programs for static int8, and learns from the samples what each activation needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.quantization import choice, equalizing, placing, ranges
from unclone.backends.quantization.folding import WeightEditor
from unclone.backends.quantization.layers import (
    LINEAR,
    Layer,
    bias_of,
    find_layers,
    known_values,
    passed_operands,
)
from unclone.backends.quantization.placing import Group, RoundedValues
from unclone.backends.quantization.plan import Activation, Grid, QuantizationPlan
from unclone.backends.quantization.progress import Progress, numbered
from unclone.backends.quantization.rounding import Rounded
from unclone.backends.quantization.sensitivity import backward_pass
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.workload import Workload
from unclone.fx_passes import state
from unclone.fx_passes.control_flow import recurrence
from unclone.fx_passes.core import ops, origin, programs

# What XNNPACK allows of the factor from an operator's integers to its result's, with a margin.
_LARGEST_FACTOR = 2.0**7
_LEAST_FACTORS = {"add": 2.0**-9, "mul": 2.0**-15}
# It holds a bias as an int32, in steps of the input's scale times the weight's.
_MOST_BIAS_STEPS = 2.0**30


class Activations:
    """`methods` are copies that compute the same, and `workload` runs those."""

    def __init__(
        self,
        methods: Mapping[str, ExportedProgram],
        roles: Collection[str],
        settings: Quantization,
        workload: Workload,
        progress: Progress,
    ) -> None:
        self._roles, self._settings = roles, settings
        self._recurrent = {
            (name, node.name)
            for name, method in methods.items()
            for node in method.graph.nodes
            if node.target in recurrence.CELLS
        }
        self.methods = {n: state.functionalize(m, prefers_loops=True) for n, m in methods.items()}
        # The products with a number that could not be stored, which stay float.
        self._numbers: set[Node] = set()
        self._find_layers()
        self._fold()
        self._equalize(workload, progress)
        self.workload = workload.with_programs(self.methods)
        self._observe(progress)

    def _find_layers(self) -> None:
        self.layers = find_layers(self.methods)
        modules = [method.graph_module for method in self.methods.values()]
        self._nodes = [node for module in modules for node in programs.all_nodes(module)]
        self._passed = {k: v for module in modules for k, v in passed_operands(module).items()}
        self._values = {name: known_values(method) for name, method in self.methods.items()}
        self._known = {
            node
            for name, method in self.methods.items()
            for node in method.graph.nodes
            if node in self._values[name]
        }
        asked = [x for x in choice.asked(self.layers, self._settings) if x.role in self._roles]
        # For each layer that cannot be static, the reason.
        self.reasons = {layer: reason for layer in asked if (reason := self._why_not(layer))}
        self.static = [layer for layer in asked if layer not in self.reasons]

    def _why_not(self, layer: Layer) -> str | None:
        for name, node in layer.uses:
            is_recurrent = (name, origin.of(node).node) in self._recurrent
            if layer.role == LINEAR and (is_recurrent or layer.is_in_a_body):
                return "it is in a loop or a branch"
            if reason := placing.why_not_static(layer, node):
                return reason
            if (bias := bias_of(node)) and self._passed.get(bias, bias) not in self._known:
                return "its bias changes"
        return None

    def _fold(self) -> None:
        editors = {name: WeightEditor(method) for name, method in self.methods.items()}
        for layer in (layer for layer in self.static if not layer.is_in_a_body):
            for name, node in layer.uses:
                editors[name].fold(node, layer)
        self._find_layers()
        products = self.placed(self.static).results
        for name, method in self.methods.items():
            for node in method.graph.nodes:
                if placing.is_product_with_number(node) and node in products:
                    editors[name].store_number(node)
            editors[name].finish()
        self._find_layers()
        self._numbers = {node for node in self._nodes if placing.is_product_with_number(node)}

    def _equalize(self, workload: Workload, progress: Progress) -> None:
        alone = [one for one in self.static if len(one.uses) == 1 and not one.stays_stored]
        layers = {
            layer.uses[0][1]: layer for layer in alone if not layer.tied and not layer.is_in_a_body
        }
        if not (streams := list(equalizing.streams(layers))):
            return
        wanted = {one for stream in streams for one in stream.values}
        wanted &= self.placed(self.static).readers.keys()
        largest: dict[Node, Tensor] = {}

        def observe(node: Node, value: Any) -> Any:
            if node in wanted and value.numel():
                own = equalizing.largest_by_channel(value)
                largest[node] = own.maximum(largest.get(node, own))
            return value

        model = workload.with_programs(self.methods, observe).float_model()
        with torch.no_grad():
            for _, sample in numbered(workload.calibration, "measuring channels", progress):
                model(sample)
        for method in self.methods.values():
            editor = WeightEditor(method)
            own = [stream for stream in streams if stream.values[0].graph is method.graph]
            equalizing.equalize(editor, layers, own, largest)
            editor.finish()
        self._find_layers()

    def _observe(self, progress: Progress) -> None:
        placement, samples = self.placed(self.static), self.workload.calibration
        self._histograms: dict[Node, ranges.Histogram] = defaultdict(ranges.Histogram)
        # For each value, the mean number of elements in a sample.
        self.elements: dict[Node, float] = defaultdict(float)

        def observe(node: Node, value: Any) -> Any:
            if isinstance(value, Tensor):
                self.elements[node] += value.numel() / len(samples)
            return self._histograms[node].add(value) if node in placement.readers else value

        observed = self.workload.with_programs(self.methods, observe)
        run = backward_pass(observed, self.static, lambda *_: None, None)
        for _, sample in numbered(samples, "measuring activations", progress):
            run(sample)
        for layer in self.static:
            ends = (x for _, node in layer.uses for x in (ops.first(node), placement.results[node]))
            if not all(self._histograms[value].has_a_range for value in ends):
                self.reasons[layer] = "no sample shows the range of its input and of its result"
        self.static = [layer for layer in self.static if layer not in self.reasons]

    def placed(self, layers: Collection[Layer], spared: Collection[Node] = ()) -> RoundedValues:
        uses = {node for layer in layers for _, node in layer.uses}
        return RoundedValues(self._nodes, uses, self._known, {*spared, *self._numbers})

    def grids(self, placement: RoundedValues) -> list[tuple[Group, Grid, float]]:
        """Each group of values, with its range and with what that adds to the error."""
        found = []
        for group in placement.groups:
            # What is only moved is rounded already.
            own = (
                self._histograms[value] for value in group.values if value not in placement.moved
            )
            grid, error = ranges.best_grid(own)
            found.append((group, grid, error / len(self.workload.calibration)))
        return found

    def plan(
        self,
        weights: Mapping[Layer, Rounded],
        costs: Mapping[Layer, float],
        spared: Collection[Node] = (),
    ) -> QuantizationPlan:
        """Adds the activations of the static layers, each with its cost at the nearest layer."""
        static = {layer: one for layer, one in weights.items() if one.precision.is_static}
        placement = self.placed(static, spared)
        found = self.grids(placement)
        grids = {value: grid for group, grid, _ in found for value in group.values}
        by_use = {node: layer for layer in static for _, node in layer.uses}
        for layer, rounded in static.items():
            static[layer] = self._with_room_for_bias(layer, rounded, grids)
        if unfit := {
            node
            for node, result in placement.results.items()
            if not _fits(node, grids, result, static[by_use[node]] if node in by_use else None)
        }:
            floats = {by_use[node] for node in unfit if node in by_use}
            left = {layer: one for layer, one in weights.items() if layer not in floats}
            return self.plan(left, costs, {*spared, *unfit})
        totals = defaultdict(float, {layer: costs[layer] for layer in weights if layer in costs})
        for group, _, error in found:
            near = [by_use[node] for node in group.operators if node in by_use]
            for layer in near if error else ():
                totals[layer] += error / len(near)
        activations = {v: Activation(grids[v], tuple(r)) for v, r in placement.readers.items()}
        return QuantizationPlan({**weights, **static}, dict(totals), activations)

    def _with_room_for_bias(
        self, layer: Layer, rounded: Rounded, grids: Mapping[Node, Grid]
    ) -> Rounded:
        """A norm can all but silence a channel's weights, and leave its bias."""
        for name, node in layer.uses:
            if bias := bias_of(node):
                largest = self._values[name].compute(self._passed.get(bias, bias)).abs()[:, None]
                least = largest / (grids[ops.first(node)].scale * _MOST_BIAS_STEPS)
                rounded = rounded.with_scales(rounded.scales.maximum(least))
        return rounded


def _fits(node: Node, grids: Mapping[Node, Grid], result: Node, weight: Rounded | None) -> bool:
    kind, scales = ops.kind(node), [grids[one].scale for one in placing.operands(node)]
    if weight:
        scales = [scales[0] * float(weight.scales.max())]
    elif kind == "mul":
        scales = [scales[0] * scales[-1]]
    least = _LEAST_FACTORS.get(kind, 0.0)
    return all(least <= scale / grids[result].scale < _LARGEST_FACTOR for scale in scales)
