"""Learns from the float model's gradients what each layer's rounding would cost.

Trying one layer at a time would take a run of the model for each layer and precision. Instead, one
backward pass gives the gradient of `measures.probe` at every weight and input. A rounding error
times that gradient, squared, estimates what the error adds to the measure.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unclone.backends.quantization import measures
from unclone.backends.quantization.layers import Layer
from unclone.backends.quantization.trust import SeenInputs
from unclone.backends.quantization.watching import Watching
from unclone.backends.quantization.workload import Workload
from unclone.fx_passes.core.errors import UncloneError, first_line

Progress = Callable[[str], None]
# Gets a layer, its input or its weight, and the gradient there.
_Listener = Callable[[Layer, Tensor, Tensor], None]

# The moments that are held at a time. More take another pass over the samples.
_MOST_MOMENT_BYTES = 1 << 30
# How autograd says that a built-in or a custom operator has no derivative.
_NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula")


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
        ctx.listen(gradient.float())
        return gradient, torch.zeros(()), None


def _backward_pass(
    workload: Workload, layers: Sequence[Layer], at_input: _Listener, at_weight: _Listener | None
) -> Callable[[Any], None]:
    """Takes samples in turn. Nothing is heard of a layer that no gradient leads to."""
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

    @torch.enable_grad()
    def run(sample: Any) -> None:
        try:
            with Watching(layers, visit):
                outputs = model(sample)
            # Integer results have no gradient.
            if (total := measures.probe(outputs, workload.measure, generator)).requires_grad:
                torch.autograd.grad(total, anchor, allow_unused=True)
        except RuntimeError as error:
            if not _NO_DERIVATIVE.search(str(error)):
                raise UncloneError(
                    "Quantization weighs each layer by the float model's gradients, and computing "
                    f"them fails: {first_line(error)}"
                ) from error

    return run


def _numbered(samples: Sequence[Any], progress: Progress) -> Iterator[tuple[int, Any]]:
    for number, sample in enumerate(samples, start=1):
        progress(f"sample {number} of {len(samples)}")
        yield number, sample


def seen_inputs(
    workload: Workload, samples: Sequence[Any], layers: Sequence[Layer], progress: Progress
) -> Iterator[tuple[Layer, SeenInputs | None]]:
    """For each of these linear layers, unless it is too wide or there are no samples."""
    batches: list[list[Layer]] = [[]]
    for layer in layers:
        if not samples or _moment_bytes([layer]) > _MOST_MOMENT_BYTES:
            yield layer, None
        elif _moment_bytes([*batches[-1], layer]) > _MOST_MOMENT_BYTES:
            batches.append([layer])
        else:
            batches[-1].append(layer)
    for batch in filter(None, batches):
        seen = _watched(workload, samples, batch, progress)
        for layer in batch:
            if seen[layer].overflows:
                raise UncloneError(
                    f"On these samples, the inputs of {layer.name} are too large to square in "
                    "float32. Check the samples, or keep that layer with --keep-float."
                )
            yield layer, seen.pop(layer)


def _moment_bytes(layers: Sequence[Layer]) -> int:
    return sum(4 * layer.weight.shape[1] ** 2 for layer in layers)


def _watched(
    workload: Workload, samples: Sequence[Any], layers: Sequence[Layer], progress: Progress
) -> dict[Layer, SeenInputs]:
    seen, current = {layer: SeenInputs(layer.weight.shape[1]) for layer in layers}, 0

    def add_by_effect(layer: Layer, x: Tensor, gradient: Tensor) -> None:
        # A row counts by how much the results depend on it, so padding does not count at all.
        seen[layer].add(x * gradient.norm(dim=-1, keepdim=True), current)

    def add_evenly(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        seen[layer].add(x, current)
        return x, weight

    def run_all(run: Callable[[Any], object]) -> None:
        nonlocal current
        for number, sample in _numbered(samples, progress):
            current = number
            run(sample)

    run_all(_backward_pass(workload, layers, add_by_effect, None))
    if unreached := [layer for layer in layers if seen[layer].is_empty]:
        model = workload.float_model()
        with torch.no_grad(), Watching(unreached, add_evenly):
            run_all(model)
    return seen


def costs(
    workload: Workload,
    samples: Sequence[Any],
    changes: Mapping[Layer, Sequence[Change]],
    progress: Progress,
) -> dict[Layer, list[float]]:
    """What each change alone would add to the error.

    Layers without a gradient are left out, and so are those whose gradient is NaN or infinite.
    """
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

    run = _backward_pass(workload, list(changes), at_input, at_weight)
    for _, sample in _numbered(samples, progress):
        run(sample)
    return {layer: own for layer, own in totals.items() if all(map(math.isfinite, own))}


def _squares(values: Tensor) -> float:
    return float(values.square().sum())
