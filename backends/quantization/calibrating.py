"""Runs the float model on samples, and collects what each layer gets, for GPTQ."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unclone.backends.quantization.kept import KeptResults
from unclone.backends.quantization.layers import CONVOLUTION, Layer
from unclone.backends.quantization.progress import Progress, numbered
from unclone.backends.quantization.sensitivity import backward_pass
from unclone.backends.quantization.trust import SeenInputs
from unclone.backends.quantization.watching import Apply, Watching
from unclone.backends.quantization.workload import Workload
from unclone.fx_passes.core import ops
from unclone.fx_passes.core.errors import UncloneError

# Takes a layer and what it got, or None if it is too wide or there are no samples.
Use = Callable[[Layer, SeenInputs | None], None]

# The moments that are held at a time.
_MOST_MOMENT_BYTES = 1 << 30
# Of each call of a convolution. Neighbouring patches are too alike to be worth the time.
_PATCHES = 256


class _AllSeen(Exception):
    """Ends a pass early."""


def calibrate(
    workload: Workload,
    samples: Sequence[Any],
    layers: Sequence[Layer],
    wanted: Collection[Layer],
    use: Use,
    progress: Progress,
) -> None:
    """Calls `use` once for each wanted layer. Which those are does not change what one gets."""

    def checked(layer: Layer, seen: SeenInputs | None) -> None:
        if seen and seen.overflows:
            raise UncloneError(
                f"On these samples, the inputs of {layer.name} are too large to square in "
                "float32. Check the samples, or keep that layer with --keep-float."
            )
        if layer in wanted:
            use(layer, seen)

    left = [layer for layer in layers if samples and _has_moments(layer)]
    for layer in (layer for layer in layers if layer not in left):
        checked(layer, None)
    is_one_pass = _moment_bytes(left) <= _MOST_MOMENT_BYTES
    if workload.has_texts and not is_one_pass and any(layer in wanted for layer in left):
        effects = _effects(workload, samples, left, progress)
        own = {layer: effect for layer, effect in effects.items() if layer in wanted}
        missed = _layer_by_layer(workload, samples, own, checked)
        left = [layer for layer in left if layer not in effects or layer in missed]
    for group in _groups(left):
        if any(layer in wanted for layer in group):
            seen = _sample_by_sample(workload, samples, group, progress)
            for layer in group:
                checked(layer, seen.pop(layer))


def _has_moments(layer: Layer) -> bool:
    """A convolution's outputs must all read the same patch."""
    uses = [node for _, node in layer.uses if layer.role == CONVOLUTION]
    is_split = any(ops.arguments(n)["groups"] > 1 or "transpose" in ops.kind(n) for n in uses)
    return not is_split and _moment_bytes([layer]) <= _MOST_MOMENT_BYTES


def _moment_bytes(layers: Sequence[Layer]) -> int:
    return sum(4 * layer.width**2 for layer in layers)


def _groups(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """Each takes one pass over the samples."""
    group: list[Layer] = []
    for layer in layers:
        if _moment_bytes([*group, layer]) > _MOST_MOMENT_BYTES:
            yield group
            group = []
        group.append(layer)
    yield group


def _effect(gradient: Tensor) -> Tensor:
    """A row counts by how much the results depend on it, so padding does not count at all."""
    return gradient.norm(dim=-1, keepdim=True)


def _rows(layer: Layer, x: Tensor, gradient: Tensor | None, random: torch.Generator) -> Tensor:
    """What the weight's rows are multiplied with. Of a convolution, some of its input's patches."""
    if layer.role != CONVOLUTION:
        return x if gradient is None else x * _effect(gradient)
    kernel = layer.weight.shape[2:]
    dilation = (ops.arguments(layer.uses[0][1])["dilation"] * len(kernel))[: len(kernel)]
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    x = x if x.dim() == layer.weight.dim() else x[None]
    # One patch is centred on each position.
    patches = functional.pad(x, [n for s in reversed(spans) for n in ((s - 1) // 2, s // 2)])
    for dim, (span, step) in enumerate(zip(spans, dilation, strict=True), start=2):
        patches = patches.unfold(dim, span, 1)[..., ::step]
    positions = x[:, 0].shape
    picked = torch.randperm(positions.numel(), generator=random)[:_PATCHES]
    places = torch.unravel_index(picked, positions)
    rows = patches.movedim(1, len(positions))[places].flatten(1)
    return rows if gradient is None else rows * _effect(gradient.view_as(x).movedim(1, -1)[places])


def _effects(
    workload: Workload, texts: Sequence[Tensor], layers: Sequence[Layer], progress: Progress
) -> dict[Layer, Tensor]:
    """By text and token, for the layers that get all of a text at once. A recurrence's do not."""

    def make() -> list[Tensor | None]:
        # One block for all. A small tensor for each text and layer would pin a megabyte of heap.
        tokens = texts[0].numel()
        found = dict(zip(layers, torch.zeros(len(layers), len(texts), tokens, 1), strict=True))
        sizes: dict[Layer, list[int]] = {layer: [] for layer in layers}

        def listen(layer: Layer, _: Tensor, gradient: Tensor) -> None:
            effect, own = _effect(gradient).reshape(-1, 1), sizes[layer]
            if len(effect) == tokens and len(own) < len(texts):
                found[layer][len(own)] = effect
            own.append(len(effect))

        run = backward_pass(workload, layers, listen, None)
        for _, text in numbered(texts, "calibrating", progress):
            run(text)
        return [found[x].clone() if sizes[x] == [tokens] * len(texts) else None for x in layers]

    def key() -> Any:
        return "effects", workload.identity(texts), [layer.digest for layer in layers]

    found = KeptResults().get_or_make(key, make)
    return {layer: own for layer, own in zip(layers, found, strict=True) if own is not None}


def _layer_by_layer(
    workload: Workload, texts: Sequence[Tensor], effects: Mapping[Layer, Tensor], use: Use
) -> Collection[Layer]:
    """One pass with all texts as a batch. It holds one layer's moments at a time.

    Gives the layers that did not get a row for each token, such as one that projects positions.
    """
    waiting, missed = dict(effects), set(effects)

    def visit(layer: Layer, apply: Apply, x: Tensor, weight: Tensor) -> Tensor:
        effect = waiting.pop(layer, None)
        if effect is not None and effect.numel() == x.shape[:-1].numel():
            missed.remove(layer)
            seen = SeenInputs(x.shape[-1])
            for number, rows in enumerate(x.reshape(*effect.shape[:2], -1)):
                seen.add(rows * effect[number], number + 1)
            use(layer, seen)
        # The logits of so many tokens would take gigabytes.
        if not waiting:
            raise _AllSeen
        return apply(x, weight)

    with contextlib.suppress(_AllSeen), torch.no_grad(), Watching(effects, visit):
        if waiting:
            workload.float_model()(torch.cat([*texts]))
    return missed


def _sample_by_sample(
    workload: Workload, samples: Sequence[Any], layers: Sequence[Layer], progress: Progress
) -> dict[Layer, SeenInputs]:
    seen, current = {layer: SeenInputs(layer.width) for layer in layers}, 0
    random = torch.Generator().manual_seed(0)

    def add_by_effect(layer: Layer, x: Tensor, gradient: Tensor) -> None:
        seen[layer].add(_rows(layer, x, gradient, random), current)

    def add_evenly(layer: Layer, apply: Apply, x: Tensor, weight: Tensor) -> Tensor:
        seen[layer].add(_rows(layer, x, None, random), current)
        return apply(x, weight)

    def run_all(run: Callable[[Any], object]) -> None:
        nonlocal current
        for number, sample in numbered(samples, "calibrating", progress):
            current = number
            run(sample)

    run_all(backward_pass(workload, layers, add_by_effect, None))
    if unreached := [layer for layer in layers if seen[layer].is_empty]:
        model = workload.float_model()
        with torch.no_grad(), Watching(unreached, add_evenly):
            run_all(model)
    return seen
