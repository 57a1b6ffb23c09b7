"""Which precision each layer gets: as the flags say, or the best mix for a size."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from unclone.backends import registry
from unclone.backends.quantization.layers import CONVOLUTION, EMBEDDING, LINEAR, Layer
from unclone.backends.quantization.rounding import Precision
from unclone.backends.quantization.settings import Quantization, is_named
from unclone.fx_passes.core.errors import UncloneError

# XNNPACK's groups of 4-bit weights are multiples of this.
_GROUP = 32
_LARGER_GROUPS = (128, 96, 64)
# Below this share of the weights, convolutions are not worth static int8's work for a target size.
_LEAST_CONVOLUTIONS = 0.1
STATIC = Precision(8, is_static=True)


class WayToStore(NamedTuple):
    """One way to store a layer, or a tied pair of them. No precision means float."""

    size: int
    cost: float
    precisions: dict[Layer, Precision]


def require_known_names(layers: Sequence[Layer], settings: Quantization) -> None:
    modules = [module for layer in layers for module in layer.modules]
    for pattern in (*settings.keep_float, *settings.keep_8bit):
        if not any(is_named(module, [pattern]) for module in modules):
            some = ", ".join([*dict.fromkeys(filter(None, modules))][:3])
            hint = f" The layers have paths such as {some}." if some else ""
            raise UncloneError(f"No layer is called {pattern!r}, so it cannot be kept.{hint}")


def is_kept(layer: Layer, patterns: Sequence[str]) -> bool:
    return any(is_named(module, patterns) for module in layer.modules)


def asked(layers: Sequence[Layer], settings: Quantization) -> list[Layer]:
    return [layer for layer in layers if not is_kept(layer, settings.keep_float)]


def _eight_bits(layer: Layer) -> Precision:
    return STATIC if layer.role == CONVOLUTION else Precision(8, 0, layer.role == LINEAR)


def static_roles(layers: Sequence[Layer], settings: Quantization) -> tuple[str, ...]:
    """The kinds of layer that get static int8 where they can."""
    if settings.quantize:
        return CONVOLUTION, LINEAR
    sizes = [layer.weight.numel() for layer in layers if layer.role == CONVOLUTION]
    matter = sum(sizes) > _LEAST_CONVOLUTIONS * sum(layer.weight.numel() for layer in layers)
    is_mixed = settings.target_size is not None and not settings.no_calibration
    return (CONVOLUTION,) if is_mixed and matter else ()


def for_static(
    layers: Sequence[Layer], static: Sequence[Layer], settings: Quantization, backend: str
) -> dict[Layer, list[Precision]]:
    """The fastest first. A linear may round its input in each call instead, or not at all."""
    found = {layer: [one] for layer, one in by_flags(layers, settings).items()}
    found |= {layer: [STATIC] for layer in static}
    for layer in asked(layers, settings):
        if layer.role == LINEAR and "qlinear 8da8w" not in registry.named(backend).refuses:
            found.setdefault(layer, []).append(_eight_bits(layer))
            found[layer] += [Precision(8)] * (layer in static)
    return found


def by_flags(layers: Sequence[Layer], settings: Quantization) -> dict[Layer, Precision]:
    chosen: dict[Layer, Precision] = {}
    for role, flag in ((EMBEDDING, "qembedding"), (LINEAR, "qlinear")):
        scheme, group = getattr(settings, flag), getattr(settings, f"{flag}_group_size")
        if not scheme:
            continue
        for layer in layers:
            if layer.role != role or is_kept(layer, settings.keep_float):
                continue
            width, is_dynamic = layer.weight.shape[1], scheme.startswith("8da")
            wanted = Precision(int(scheme[-2]), group or 0, is_dynamic)
            if group is None and wanted.bits == 4:
                wanted = (
                    Precision(8, 0, is_dynamic) if width % _GROUP else wanted._replace(group=_GROUP)
                )
            # With the same integers as its embedding, a head takes no room in the file.
            shares_table = layer.tied is not None and chosen.get(layer.tied) == Precision(8)
            if shares_table or not layer.takes_four_bits or is_kept(layer, settings.keep_8bit):
                wanted = Precision(8, 0, is_dynamic)
            if wanted.group and width % wanted.group:
                raise UncloneError(
                    f"Groups of {group} do not divide layers of width {width}. "
                    f"Give --{flag}_group_size a divisor, or 0 for one group per row."
                )
            chosen[layer] = wanted
    return chosen


def candidates(
    layers: Sequence[Layer], static: Collection[Layer], settings: Quantization
) -> dict[Layer, list[Precision]]:
    """The precisions among which a target size chooses, besides float."""
    found = {}
    for layer in layers:
        pair = [layer, *filter(None, [layer.tied])]
        is_free = not any(one.stays_stored or is_kept(one, settings.keep_float) for one in pair)
        if not is_free or (layer.role == CONVOLUTION and layer not in static):
            continue
        found[layer] = [_eight_bits(layer)]
        # A tied table in 4 bits would be stored twice, which is more than once in 8.
        if layer.takes_four_bits and not (layer.tied or is_kept(layer, settings.keep_8bit)):
            width = layer.weight.shape[1]
            larger = next((group for group in _LARGER_GROUPS if not width % group), _GROUP)
            groups = [group for group in sorted({_GROUP, larger}) if not width % group]
            found[layer] += [Precision(4, group, layer.role == LINEAR) for group in groups]
    return found


def stored_size(layer: Layer, precision: Precision | None) -> int:
    """Bytes in the file. A tied head counts only for what it adds to its embedding."""
    rows, count = len(layer.weight), layer.weight.numel()
    is_shared = layer.tied is not None and layer.role == LINEAR
    if precision is None:
        return 0 if is_shared else layer.weight.nbytes
    scales = count // precision.group if precision.group else rows
    scale_size = 2 if precision.has_short_scales else 4
    return scales * scale_size + (0 if is_shared else count * precision.bits // 8)


def options(
    precisions: Mapping[Layer, Sequence[Precision]], costs: Mapping[Layer, Sequence[float]]
) -> list[list[WayToStore]]:
    """For each layer or tied pair, its options from the smallest on."""
    found = []
    for layer, own in precisions.items():
        if layer.tied and layer.role == LINEAR:
            continue
        pair = [layer, *filter(None, [layer.tied])]
        ways = [WayToStore(sum(stored_size(one, None) for one in pair), 0.0, {})]
        for number in range(len(own)):
            chosen = {one: precisions[one][number] for one in pair}
            size = sum(stored_size(*one) for one in chosen.items())
            ways.append(WayToStore(size, sum(costs[one][number] for one in pair), chosen))
        found.append(sorted(ways, key=lambda way: way[:2]))
    return found


def least_size(all_options: Sequence[Sequence[WayToStore]]) -> int:
    return sum(ways[0].size for ways in all_options)


def best_within(all_options: Sequence[Sequence[WayToStore]], room: int) -> list[WayToStore]:
    """Start from the smallest, and spend the room where a byte takes the most error away."""
    chosen = [ways[0] for ways in all_options]
    room -= least_size(all_options)
    upgrades: list[tuple[float, int, int]] = []

    def offer(layer: int) -> None:
        now = chosen[layer]
        gains = [
            ((way.cost - now.cost) / (way.size - now.size), layer, number)
            for number, way in enumerate(all_options[layer])
            if 0 < way.size - now.size <= room and way.cost < now.cost
        ]
        if gains:
            heapq.heappush(upgrades, min(gains))

    for layer in range(len(chosen)):
        offer(layer)
    while upgrades:
        _, layer, number = heapq.heappop(upgrades)
        way = all_options[layer][number]
        if (more := way.size - chosen[layer].size) <= room:
            chosen[layer], room = way, room - more
        offer(layer)
    return chosen
