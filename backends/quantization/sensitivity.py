"""Learns from the float model's gradients what each layer's rounding would cost.

Trying one layer at a time would take a run of the model for each layer and precision. Instead, one
backward pass gives the gradient of `measures.probe` at every weight and input. A rounding error
times that gradient, squared, estimates what the error adds to the measure.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unclone.backends.quantization import measures
from unclone.backends.quantization.layers import CONVOLUTION, EMBEDDING, Layer
from unclone.backends.quantization.progress import Progress, numbered
from unclone.backends.quantization.watching import Apply, Routed, Watching
from unclone.backends.quantization.workload import Workload
from unclone.fx_passes.core.errors import UncloneError, first_line
from unclone.fx_passes.core.lazy_weights import pieces

# Gets a layer, its input, and a gradient.
_Listener = Callable[[Layer, Tensor, Tensor], None]

# How autograd says that a built-in or a custom operator has no derivative.
_NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula")
# Autograd comes to whatever this is added to.
_ANCHOR = torch.zeros((), requires_grad=True)


class Change(NamedTuple):
    """What quantization does to a layer."""

    # Gives the weight that it has then. Made on demand, since all of them would fill the memory.
    weight: Callable[[], Tensor]
    round_input: Callable[[Tensor], Tensor] | None


def tapped(tensor: Tensor, listen: Callable[[Tensor], None]) -> Tensor:
    """A copy, whose gradient a `backward_pass` tells to `listen`."""
    tensor = tensor + _ANCHOR
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: listen(gradient.float()))
    return tensor


def backward_pass(
    workload: Workload, layers: Sequence[Layer], at_input: _Listener, at_result: _Listener | None
) -> Callable[[Any], None]:
    """Takes samples in turn. Nothing is heard of a layer that no gradient leads to.

    For a convolution, `at_result` hears the gradient at the weight. For experts, it also gets
    their `routing`.
    """
    model, generator = workload.float_model(), torch.Generator().manual_seed(0)

    def visit(layer: Layer, apply: Apply, x: Tensor, weight: Tensor) -> Tensor:
        # The model may overwrite `x` later.
        given = x.detach().to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)
        if x.is_floating_point():
            x = tapped(x, partial(at_input, layer, given))
        if at_result is None:
            return apply(x, weight)
        if layer.role == CONVOLUTION:
            return apply(x, tapped(weight.detach(), partial(at_result, layer, given)))
        routing = {"routing": apply} if isinstance(apply, Routed) else {}
        return tapped(apply(x, weight.detach()), partial(at_result, layer, given, **routing))

    @torch.enable_grad()
    def run(sample: Any) -> None:
        try:
            with Watching(layers, visit):
                outputs = model(sample)
            # Integer results have no gradient.
            if (total := measures.probe(outputs, workload.measure, generator)).requires_grad:
                torch.autograd.grad(total, _ANCHOR, allow_unused=True)
        except RuntimeError as error:
            if not _NO_DERIVATIVE.search(str(error)):
                raise UncloneError(
                    "Quantization weighs each layer by the float model's gradients, and computing "
                    f"them fails: {first_line(error)}"
                ) from error

    return run


def costs(
    workload: Workload,
    samples: Sequence[Any],
    changes: Mapping[Layer, Sequence[Change]],
    progress: Progress,
    doing: str = "ranking layers",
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

    def at_result(layer: Layer, x: Tensor, gradient: Tensor, routing: Routed | None = None) -> None:
        changed = [change.weight() for change in changes[layer]]
        add(layer, _of_weights(layer, changed, x, gradient, routing))

    run = backward_pass(workload, list(changes), at_input, at_result)
    for _, sample in numbered(samples, doing, progress):
        run(sample)
    return {layer: own for layer, own in totals.items() if all(map(math.isfinite, own))}


def _of_weights(
    layer: Layer, changed: Sequence[Tensor], x: Tensor, given: Tensor, routing: Routed | None
) -> list[float]:
    """GPTQ makes the errors within a row cancel, while those of different rows are unrelated."""

    def of_rows(gradient: Tensor, own: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        by_row = [(read(one) - own).mul_(gradient).flatten(1).sum(1) for one in changed]
        return torch.stack(by_row).square().sum(1)

    if layer.role == CONVOLUTION:
        return of_rows(given, layer.weight, lambda whole: whole).tolist()
    given = given.reshape(-1, given.shape[-1])
    if layer.role == EMBEDDING:
        tokens, places = x.flatten().unique(return_inverse=True)
        read = partial(functional.embedding, tokens)
        gradient = given.new_zeros(len(tokens), given.shape[1]).index_add_(0, places, given)
        return of_rows(gradient, read(layer.weight), read).tolist()
    # The gradient of a whole weight can take a gigabyte.
    x, total = x.reshape(-1, x.shape[-1]), torch.zeros(len(changed))
    if routing:
        for expert in routing.indices.unique().tolist():
            rows, got = routing.rows_of(expert), routing.indices == expert
            total += of_rows(given[got].T @ x[got], layer.weight[rows], itemgetter(rows))
    else:
        for rows, own in pieces(layer.weight):
            total += of_rows(given[:, rows].T @ x, own, itemgetter(rows))
    return total.tolist()


def _squares(values: Tensor) -> float:
    return float(values.square().sum())
