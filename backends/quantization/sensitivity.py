"""Learns from the float model's gradients what each layer's rounding would cost.

Trying one layer at a time would take a run of the model for each layer and precision. Instead, one
backward pass gives the gradient of `measures.probe` at every weight and input. A rounding error
times that gradient, squared, estimates what the error adds to the measure.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unclone.backends.quantization import measures
from unclone.backends.quantization.layers import Layer
from unclone.backends.quantization.rounding import InputStatistics
from unclone.backends.quantization.watching import Watching
from unclone.backends.quantization.workload import Workload

Progress = Callable[[str], None]
# Gets a layer, its input or its weight, and the gradient there.
_Listener = Callable[[Layer, Tensor, Tensor], None]

# The moments that are held at a time. More take another pass over the samples.
_MOST_MOMENT_BYTES = 1 << 30


class Change(NamedTuple):
    """What quantization does to a layer."""

    # Gives the weight that it has then. Made on demand, since all of them would fill the memory.
    weight: Callable[[], Tensor]
    round_input: Callable[[Tensor], Tensor] | None


class _Tap(torch.autograd.Function):
    """Passes a tensor on, and shows its gradient to `listen`. `anchor` makes autograd come here."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, listen: Callable[[Tensor], None]) -> Any:
        ctx.listen = listen
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.listen(gradient.float().nan_to_num(0, 0, 0))
        return gradient, torch.zeros(()), None


def _backward_passes(
    workload: Workload,
    samples: Sequence[Any],
    layers: Sequence[Layer],
    at_input: _Listener,
    at_weight: _Listener | None,
    progress: Progress,
) -> None:
    """The listeners hear nothing of a layer from which no gradient leads to the results."""
    model, generator = workload.float_model(), torch.Generator().manual_seed(0)
    anchor = torch.zeros((), requires_grad=True)

    def visit(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if x.is_floating_point():
            # A copy, since the model may overwrite `x` later.
            x = x.clone()
            x = _Tap.apply(x, anchor, partial(at_input, layer, x.detach().float()))
        if at_weight:
            weight = _Tap.apply(weight.detach(), anchor, partial(at_weight, layer, weight))
        return x, weight

    for number, sample in enumerate(samples, start=1):
        progress(f"sample {number} of {len(samples)}")
        try:
            with torch.enable_grad():
                with Watching(layers, visit):
                    outputs = model(sample)
                torch.autograd.grad(measures.probe(outputs, workload.measure, generator), anchor)
        except RuntimeError:
            # Integer results have no gradient, and some updates in place or operators forbid one.
            return


def input_statistics(
    workload: Workload, samples: Sequence[Any], layers: Sequence[Layer], progress: Progress
) -> Iterator[tuple[Layer, InputStatistics | None]]:
    """For each of these linear layers, unless it is too wide or the samples do not reach it."""
    batches: list[list[Layer]] = [[]]
    for layer in layers:
        if not samples or _moment_bytes([layer]) > _MOST_MOMENT_BYTES:
            yield layer, None
        elif _moment_bytes([*batches[-1], layer]) > _MOST_MOMENT_BYTES:
            batches.append([layer])
        else:
            batches[-1].append(layer)
    for batch in filter(None, batches):
        moments = _moments(workload, samples, batch, progress)
        for layer in batch:
            own = moments.pop(layer, None)
            yield layer, InputStatistics(own) if own is not None and own.isfinite().all() else None


def _moment_bytes(layers: Sequence[Layer]) -> int:
    return sum(4 * layer.weight.shape[1] ** 2 for layer in layers)


def _moments(
    workload: Workload, samples: Sequence[Any], layers: Sequence[Layer], progress: Progress
) -> dict[Layer, Tensor]:
    moments: dict[Layer, Tensor] = {}

    def add(layer: Layer, rows: Tensor) -> None:
        rows = rows.reshape(-1, width := rows.shape[-1]).float()
        if layer not in moments:
            moments[layer] = torch.zeros(width, width)
        moments[layer].addmm_(rows.T, rows)

    def add_by_effect(layer: Layer, x: Tensor, gradient: Tensor) -> None:
        # A row counts by how much the results depend on it, so padding does not count at all.
        add(layer, x * gradient.norm(dim=-1, keepdim=True))

    def add_evenly(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        add(layer, x)
        return x, weight

    _backward_passes(workload, samples, layers, add_by_effect, None, progress)
    if unreached := [layer for layer in layers if layer not in moments or not moments[layer].any()]:
        model = workload.float_model()
        with torch.no_grad(), Watching(unreached, add_evenly):
            for sample in samples:
                model(sample)
    return moments


def costs(
    workload: Workload,
    samples: Sequence[Any],
    changes: Mapping[Layer, Sequence[Change]],
    progress: Progress,
) -> dict[Layer, list[float]]:
    """What each change alone would add to the error. Layers without a gradient are left out."""
    totals: dict[Layer, list[float]] = defaultdict(list)

    def add(layer: Layer, amounts: list[float]) -> None:
        earlier = totals[layer] or [0.0] * len(amounts)
        totals[layer] = [a + b / len(samples) for a, b in zip(earlier, amounts, strict=True)]

    def at_input(layer: Layer, x: Tensor, gradient: Tensor) -> None:
        roundings = [change.round_input for change in changes[layer]]
        amounts = {r: _squares((r(x) - x) * gradient) for r in set(roundings) if r}
        add(layer, [amounts[rounding] if rounding else 0.0 for rounding in roundings])

    def at_weight(layer: Layer, weight: Tensor, gradient: Tensor) -> None:
        # GPTQ makes the errors within a row cancel, while those of different rows are unrelated.
        errors = (change.weight() - weight.detach() for change in changes[layer])
        add(layer, [_squares((error * gradient).flatten(1).sum(1)) for error in errors])

    _backward_passes(workload, samples, list(changes), at_input, at_weight, progress)
    return dict(totals)


def _squares(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().sum())
