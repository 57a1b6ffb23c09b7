"""Choose the shapes worth most that fit in an arena too small for all of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from unclone.backends.memory.packing.first_fit import FirstFit, is_sparse
from unclone.backends.memory.packing.geometry import Shape, area, height, in_sections, loads
from unclone.backends.memory.packing.packer import pack_shapes


def select(
    shapes: Sequence[Shape],
    weights: Sequence[int],
    pinned: Mapping[int, int],
    candidates: Sequence[int],
    capacity: int,
) -> dict[int, int]:
    """The bases, by index, of all pinned shapes and the chosen candidates.

    `pinned` is a plan for the pinned shapes that fits the capacity. They may be moved.
    """
    members = [*pinned, *(index for index in candidates if height(shapes[index]) <= capacity)]
    own_shapes, own_weights = [shapes[i] for i in members], [weights[i] for i in members]
    selection = _Selection(own_shapes, own_weights, dict(enumerate(pinned.values())))
    return {members[position]: base for position, base in selection.plan(capacity).items()}


class _Selection:
    def __init__(
        self, shapes: Sequence[Shape], weights: Sequence[int], pinned: dict[int, int]
    ) -> None:
        self._shapes, self._sections = in_sections(shapes)
        self._weights = weights
        self._pinned = pinned
        candidates = [index for index in range(len(shapes)) if index not in pinned]
        # Each order corrects the other's mistake. By density, a small hot shape can shut out a
        # large one that is worth more; by weight, one large shape can shut out many small ones.
        self._orders = [
            sorted(candidates, key=lambda i: -weights[i] / max(1, area(shapes[i]))),
            sorted(candidates, key=lambda i: -weights[i]),
        ]

    def plan(self, capacity: int) -> dict[int, int]:
        packed = self._pack_best_subset(capacity)
        if len(packed) == len(self._shapes) or not is_sparse(self._shapes):
            return packed
        first_fit = FirstFit(self._shapes)
        plans = [
            first_fit.place([index for index in order if index not in fixed], fixed, capacity)
            for fixed in (packed, self._pinned)
            for order in self._orders
        ]
        return max(plans, key=self._worth)

    def _worth(self, chosen: Iterable[int]) -> int:
        return sum(self._weights[index] for index in chosen)

    def _pack_best_subset(self, capacity: int) -> dict[int, int]:
        """Admit shapes by the bytes live, under a limit that falls until they also pack."""
        limit, cut = capacity, 0
        while limit > 0:
            chosen = max((self._admit(order, limit) for order in self._orders), key=self._worth)
            shapes = [self._shapes[index] for index in chosen]
            # Reordering pays where it may avoid a spill; later rounds only need a quick answer.
            bases, size = pack_shapes(shapes, reorder=not cut)
            if size <= capacity:
                return dict(zip(chosen, bases, strict=True))
            cut = max(size - capacity, 2 * cut, capacity // 32)
            limit -= cut
        return self._pinned

    def _admit(self, order: Iterable[int], limit: int) -> list[int]:
        chosen = list(self._pinned)
        pinned_loads = loads((self._shapes[index] for index in chosen), self._sections)
        live = np.array(pinned_loads, dtype=np.int64)
        for index in order:
            shape = self._shapes[index]
            for start, stop, low, high in shape:
                live[start:stop] += high - low
            if all(live[box.start : box.stop].max() <= limit for box in shape):
                chosen.append(index)
            else:
                for start, stop, low, high in shape:
                    live[start:stop] -= high - low
        return sorted(chosen)
