"""From all layers in static int8, takes out those that lose most for the time that they save."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from unclone.backends.quantization import placing
from unclone.backends.quantization.layers import Layer
from unclone.backends.quantization.plan import QuantizationPlan
from unclone.backends.quantization.rounding import Rounded
from unclone.backends.quantization.settings import COSINE, KL, NOISE, TOP1
from unclone.backends.quantization.static import Activations
from unclone.backends.xnnpack.costs import Costs
from unclone.fx_passes.core import ops

# Without `max_error`, two estimated errors, in the units of `measures.probe`: one that must be
# reached, and one that is worth reaching while the time and the bytes grow by at most these shares.
# Inputs unlike the samples lose up to twice the estimate.
_AIMS = {KL: (0.025, 0.005), TOP1: (0.025, 0.005), COSINE: (5e-3, 1e-3), NOISE: (0.1**2, 0.03**2)}
_MOST_TIME, _MOST_BYTES = 0.12, 0.08
# There, a step must also take away this many times the share of the error that it adds to those.
_LEAST_RETURN = 2
_COSTS = Costs()


class Relaxed(NamedTuple):
    """All that has left static int8 up to here, with estimates."""

    spared: frozenset[Node]
    error: float
    # Over those of the first step.
    time: float
    size: float
    # The linears that multiply in float, with their weights still in int8.
    with_float_inputs: frozenset[Layer] = frozenset()


def _is_affordable(step: Relaxed, last: Relaxed) -> bool:
    growth = step.time - last.time + step.size - last.size
    pays = 1 - step.error / last.error >= _LEAST_RETURN * growth
    return pays and step.time <= _MOST_TIME and step.size <= _MOST_BYTES


class Relaxation:
    """A convolution or a join that leaves goes to float.

    A linear is then quantized in each call. Where outliers spoil even that, it takes floats.
    """

    def __init__(
        self,
        activations: Activations,
        rounded: Mapping[Layer, Sequence[Rounded]],
        costs: Mapping[Layer, Sequence[float]],
    ) -> None:
        """A static layer's first rounding is static. Any others are for when it leaves."""
        self._activations, self._rounded = activations, rounded
        self._costs = {layer: costs.get(layer, [0.0] * len(own)) for layer, own in rounded.items()}
        self._layers = {node: layer for layer in activations.static for _, node in layer.uses}
        placement = activations.placed(activations.static)
        self._errors = {group: error for group, _, error in activations.grids(placement)}
        self._near: dict[Node, list[placing.Group]] = defaultdict(list)
        for group in self._errors:
            for node in group.operators:
                self._near[node].append(group)
        self._times = {node: self._time(node) for node in placement.results}
        conversions = sum(self._conversion(group, frozenset()) for group in self._errors)
        self._total_time = conversions + sum(own[0] for own in self._times.values()) or 1.0
        self._total_size = sum(layer.weight.numel() for layer in rounded) or 1

    def steps(self, measure: str | None) -> list[Relaxed]:
        """With a measure they stop at its aims, and without one they go on to the end."""
        must, may = _AIMS[measure] if measure else (-math.inf, -math.inf)
        error = sum(self._errors.values()) + sum(own[0] for own in self._costs.values())
        steps = [Relaxed(frozenset(), error, 0.0, 0.0)]

        def worth(step: Relaxed) -> float:
            # A largest error asks for the fastest plan, whatever its size.
            growth = (step.size - last.size) / _MOST_BYTES if measure else 0
            return (last.error - step.error) / max(
                (step.time - last.time) / _MOST_TIME + growth, 1e-4
            )

        while (last := steps[-1]).error > may:
            offers = [self._after(last, one) for one in self._errors if one.operators - last.spared]
            left = self._layers_of(last.spared) - last.with_float_inputs
            dynamic = (x for x in self._rounded if x in left and not self._goes_to_float(x))
            offers += [self._with_floats(last, layer) for layer in dynamic]
            if measure:
                offers = [one for one in offers if one.error < last.error]
            if last.error <= must:
                offers = [one for one in offers if _is_affordable(one, last)]
            if not offers:
                break
            steps.append(max(offers, key=worth))
        return steps

    def _after(self, last: Relaxed, group: placing.Group) -> Relaxed:
        """The step at which these values are no longer rounded."""
        nodes = group.operators - last.spared
        layers = self._layers_of(nodes)
        nodes = nodes.union(node for layer in layers for _, node in layer.uses)
        spared, near = last.spared | nodes, {one for node in nodes for one in self._near[node]}
        gain = sum(self._errors[one] for one in near if one.operators <= spared)
        gain += sum(self._costs[layer][0] - sum(self._costs[layer][1:2]) for layer in layers)
        time = sum(self._times[node][1] - self._times[node][0] for node in nodes)
        time += sum(self._conversion(x, spared) - self._conversion(x, last.spared) for x in near)
        size = sum(3 * layer.weight.numel() for layer in layers if self._goes_to_float(layer))
        grown = last.time + time / self._total_time, last.size + size / self._total_size
        return Relaxed(spared, last.error - gain, *grown, last.with_float_inputs)

    def _with_floats(self, last: Relaxed, layer: Layer) -> Relaxed:
        _, dynamic, in_float = self._costs[layer]
        time = sum(self._times[node][2] - self._times[node][1] for _, node in layer.uses)
        return last._replace(
            error=last.error - dynamic + in_float,
            time=last.time + time / self._total_time,
            with_float_inputs=last.with_float_inputs | {layer},
        )

    def plan(self, step: Relaxed) -> QuantizationPlan:
        has_left = self._layers_of(step.spared)
        picks = {x: (x in has_left) + (x in step.with_float_inputs) for x in self._rounded}
        picks = {layer: at for layer, at in picks.items() if at < len(self._rounded[layer])}
        weights = {layer: self._rounded[layer][at] for layer, at in picks.items()}
        costs = {layer: self._costs[layer][at] for layer, at in picks.items()}
        return self._activations.plan(weights, costs, step.spared)

    def notes(self, step: Relaxed) -> list[str]:
        floats = [*map(self._goes_to_float, self._layers_of(step.spared))]
        counts = {
            "in float": floats.count(True),
            "with only their weights in int8": len(step.with_float_inputs),
            "quantized in each call": floats.count(False) - len(step.with_float_inputs),
        }
        if not (ways := ", ".join(f"{count} {how}" for how, count in counts.items() if count)):
            return []
        return [
            f"Layers that would lose most in static int8: {ways}. That changes the layers' time "
            f"on Arm by an estimated {round(100 * step.time):+d}%, "
            f"and their bytes by {step.size:+.0%}."
        ]

    def _layers_of(self, nodes: frozenset[Node]) -> set[Layer]:
        return {self._layers[node] for node in nodes if node in self._layers}

    def _goes_to_float(self, layer: Layer) -> bool:
        return len(self._rounded[layer]) == 1

    def _conversion(self, group: placing.Group, spared: frozenset[Node]) -> float:
        """Values are converted if some operators have them as integers, and others as floats."""
        is_mixed = group.meets_floats or not spared.isdisjoint(group.operators)
        elements = min(self._activations.elements[value] for value in group.values)
        return elements if is_mixed and not group.operators <= spared else 0.0

    def _time(self, node: Node) -> tuple[float, ...]:
        """In static int8, once it has left that, and for a linear in float."""
        elements = self._activations.elements
        given, made = sum(elements[one] for one in placing.operands(node)), elements[node]
        if not (layer := self._layers.get(node)):
            return made, made
        outputs, inputs, *kernel = layer.weight.shape
        taps = math.prod(kernel)
        if inputs == 1 and ops.arguments(node).get("groups", 1) > 1:
            static = made * (1 + taps / _COSTS.taps_per_sum)
            return static, static
        pixels = given / inputs if "transpose" in ops.kind(node) else made / outputs
        static = pixels * _COSTS.of_int8_pixel(taps, inputs, outputs)
        per_tap = inputs / _COSTS.products_per_copy + _COSTS.tap_of_an_output
        in_float = max(static, pixels * outputs * taps * per_tap)
        # Quantizing in each call reads the input twice, first for its range.
        dynamic = [] if self._goes_to_float(layer) else [static + 2 * given]
        return static, *dynamic, in_float
