"""Chooses a scheme for each layer of a file, within a budget of bytes, and writes it."""

from __future__ import annotations

import contextlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unclone.backends.pte.xnnpack_operators import Operator
from unclone.backends.report import FASTER_FOR
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.winograd.layers import FLOATS, DenseLayer, layers_of
from unclone.backends.xnnpack.winograd.prices import price
from unclone.backends.xnnpack.winograd.schemes import Scheme, schemes_for, sketched
from unclone.backends.xnnpack.winograd.sketch import Unwritable

_SHARE_OF_GROWTH, _LEAST_GROWTH = 0.15, 4_000_000
# In float32, a smaller gain turns into a loss with AVX-512, where multiplying is cheaper. Float16
# is fast only on Arm, so there it has only to exceed the error of the prices.
_LEAST_GAIN = {"fp32": 0.25, "fp16": 0.1}
# In the file, each operator with its result, and each constant beside its data, take at most this.
_OPERATOR_BYTES, _CONSTANT_BYTES = 260, 400
# XNNPACK's time to load a delegate grows with the square of its operators.
_MOST_OPERATORS = 4000
# A layer that takes less time than starting this many is not worth pricing.
_FEWEST_OPERATORS = 20


class Offer(NamedTuple):
    """A scheme, with what it would cost. The direct convolution has none."""

    scheme: Scheme | None
    price: float
    operators: int
    # The bytes of the weights, and of all else that the file would gain.
    weights: int
    overhead: int


@dataclass(eq=False)
class _SharedLayers:
    """Layers that share a weight. They get one scheme, so that they still do."""

    layers: list[DenseLayer]
    # The first is the direct convolution.
    offers: list[Offer]
    # The bytes that the file loses with the direct convolution.
    freed: int
    chosen: Offer

    def growth(self, offer: Offer) -> int:
        return max(offer.weights + offer.overhead - self.freed, 1) if offer.scheme else 0


def multiply_less(delegates: Sequence[DelegateData]) -> None:
    groups = _groups(delegates)
    if not groups:
        return
    given = delegates[0].owner.weight_growth
    budget = _default_budget(delegates) if given is None else given
    starting = groups[0].layers[0].delegate.costs.operator_on_all_threads
    while max(_spend(groups, budget, starting).values()) > _MOST_OPERATORS:
        starting *= 2

    new: dict[DelegateData, dict[Operator, list[Operator]]] = defaultdict(dict)
    for group in groups:
        _record(group, starting)
        if scheme := group.chosen.scheme:
            for layer in group.layers:
                new[layer.delegate][layer.operator] = _written(layer, scheme)
    for delegate, operators in new.items():
        delegate.substitute(operators)


def _default_budget(delegates: Sequence[DelegateData]) -> int:
    weights = {name: len(one.data(name)) for one in delegates for name in one.names_read()}
    return max(int(_SHARE_OF_GROWTH * sum(weights.values())), _LEAST_GROWTH)


def _groups(delegates: Sequence[DelegateData]) -> list[_SharedLayers]:
    alike: dict[tuple[object, ...], list[DenseLayer]] = defaultdict(list)
    for delegate in (one for one in delegates if not one.owner.exact):
        for layer in layers_of(delegate):
            kernel = [(window.taps, window.stride) for window in layer.windows]
            kinds = layer.operator.kind, layer.image.dtype
            key = delegate.name(layer.stored), *layer.stored.dims, *kernel, *kinds
            alike[key].append(layer)
    if not alike:
        return []
    operators = ((d, one) for d in delegates for one in d.graph.operators)
    readers = Counter(d.name(t) for d, one in operators for t in one.operands if t.is_constant)
    priced: dict[tuple[object, ...], dict[Scheme | None, Offer]] = {}
    groups = []
    for (name, *_), layers in alike.items():
        for layer in layers:
            if layer.geometry not in priced:
                priced[layer.geometry] = {offer.scheme: offer for offer in offers_for(layer)}
        each = [priced[layer.geometry] for layer in layers]
        offers = [
            _together([own[p] for own in each]) for p in each[0] if all(p in own for own in each)
        ]
        freed = layers[0].stored.nbytes * (readers[str(name)] == len(layers))
        groups.append(_SharedLayers(layers, offers, freed, offers[0]))
    return groups


def offers_for(layer: DenseLayer) -> Iterator[Offer]:
    costs = layer.delegate.costs
    stored = {tensor for tensor in layer.operator.operands if tensor.is_constant}
    direct = price([layer.operator], stored, costs)
    yield Offer(None, direct, 1, 0, 0)
    if direct < _FEWEST_OPERATORS * costs.operator_on_all_threads:
        return
    for scheme in schemes_for(layer):
        with contextlib.suppress(Unwritable):
            sketch = sketched(layer, scheme)
            count, weights = len(sketch.operators), sketch.weights
            shared = sum(t.nbytes for t, stored in weights.items() if stored.is_trained)
            overhead = (
                sum(t.nbytes + _CONSTANT_BYTES for t in weights) - shared + count * _OPERATOR_BYTES
            )
            yield Offer(
                scheme, price(sketch.operators, set(weights), costs), count, shared, overhead
            )


def _together(offers: Sequence[Offer]) -> Offer:
    _, prices, operators, weights, overheads = zip(*offers, strict=True)
    return Offer(offers[0].scheme, sum(prices), sum(operators), max(weights), sum(overheads))


def _time(offer: Offer, starting: float) -> float:
    return offer.price + offer.operators * starting


def _worthwhile(group: _SharedLayers, starting: float) -> list[Offer]:
    most = (1 - _LEAST_GAIN[group.layers[0].image.dtype]) * _time(group.offers[0], starting)
    return [offer for offer in group.offers if _time(offer, starting) <= most]


def _spend(groups: Sequence[_SharedLayers], budget: int, starting: float) -> Counter[DelegateData]:
    """Take the step that saves most time for each byte, again and again.

    Gives how many operators each delegate gains.
    """
    steps: list[tuple[float, int, int, Offer]] = []

    def propose(number: int) -> None:
        group, found = groups[number], []
        for offer in _worthwhile(group, starting):
            saved = _time(group.chosen, starting) - _time(offer, starting)
            more = group.growth(offer) - group.growth(group.chosen)
            if saved > 0 and more <= budget:
                found.append((-saved / max(more, 1), number, more, offer))
        if found:
            heapq.heappush(steps, min(found, key=lambda step: step[0]))

    for number, group in enumerate(groups):
        group.chosen = group.offers[0]
        propose(number)
    while steps:
        _, number, more, offer = heapq.heappop(steps)
        if more <= budget:
            groups[number].chosen, budget = offer, budget - more
        propose(number)
    added: Counter[DelegateData] = Counter()
    for group in groups:
        for layer in group.layers:
            added[layer.delegate] += group.chosen.operators // len(group.layers) - 1
    return added


def _record(group: _SharedLayers, starting: float) -> None:
    offer, action, wording = group.chosen, "rewritten", "as {}, it is {}"
    if not offer.scheme:
        if not (missed := _worthwhile(group, starting)):
            return
        offer, action = min(missed, key=group.growth), "declined"
        wording = "as {} it would be {}, which `weight_growth` does not leave"
    speed = _time(group.offers[0], starting) / _time(offer, starting)
    growth = math.ceil(group.growth(offer) / len(group.layers))
    gain = f"an estimated {speed:.1f} {FASTER_FOR} {growth:,} more bytes"
    reason = wording.format(offer.scheme, gain)
    for layer in group.layers:
        layer.delegate.note([layer.operator], reason, action, bytes=growth)


def _written(layer: DenseLayer, scheme: Scheme) -> list[Operator]:
    sketch, dtype, constants = sketched(layer, scheme), layer.image.dtype, {}
    for tensor, stored in sketch.weights.items():
        data = np.asarray(stored.compute(), FLOATS[dtype]).tobytes()
        constants[tensor] = layer.delegate.constant(layer.stored, tensor.dims, data)
        constants[tensor].fields["datatype"] = tensor.fields["datatype"]
    return [operator.reading(constants) for operator in sketch.operators]
