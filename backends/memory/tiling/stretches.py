"""Which operators of a run of instructions go band by band, and along which axis each does."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property

from unclone.backends.memory import outgraph
from unclone.backends.memory.model import Step, Value
from unclone.backends.memory.tiling import cortex_m, cuts, prices
from unclone.backends.memory.tiling.cuts import Operation
from unclone.backends.memory.tiling.reach import ArgumentPlace, Cut, Reach
from unclone.fx_passes.core import compat, ops, quantization, shapes
from unclone.fx_passes.core.facts import Copy

_RULES = {**cuts.RULES, **cortex_m.RULES}

# A value, and the axis along which it is cut.
Stream = tuple[Value, int]


@dataclass(frozen=True, eq=False)
class Tiled:
    """An operator that yields its results in bands along `axis`."""

    step: Step
    axis: int
    cut: Cut
    reads: list[tuple[ArgumentPlace, Stream, Reach]]
    read_whole: list[Value]

    @cached_property
    def size(self) -> int:
        return self.step.results[0].fake.shape[self.axis]

    @cached_property
    def streams(self) -> list[Stream]:
        is_split = ops.facts_of(self.step.node).copy is Copy.SPLIT
        return [(value, self.axis) for value in self.step.results[: None if is_split else 1]]

    @cached_property
    def price(self) -> int:
        """The method memory that each band takes."""
        step = self.step
        return prices.of_results(step) + (0 if len(step.moves) == 1 else prices.of_call(step))


@dataclass
class Stretch:
    """Steps `first` to `last` of the order. Those that are not cut run ahead of those that are."""

    first: int
    last: int
    tiled: list[Tiled] = field(default_factory=list)
    ahead: list[Step] = field(default_factory=list)
    # The results that are needed after the stretch, so that their bands are joined again.
    sinks: set[Value] = field(default_factory=set)
    # In order, the operators that read each value in bands.
    readers: dict[Stream, list[tuple[Tiled, Reach]]] = field(
        default_factory=lambda: defaultdict(list)
    )


def is_run(stream: Stream) -> bool:
    """Whether a band is one run of bytes, and so can be placed in its whole."""
    value, axis = stream
    order = list(value.spec.dim_order)
    return math.prod(value.fake.shape[dim] for dim in order[: order.index(axis)]) == 1


def row_bytes(stream: Stream) -> int:
    return stream[0].nbytes // stream[0].fake.shape[stream[1]]


class Stretches:
    def __init__(self, order: list[Step], exact: bool) -> None:
        self.order = order
        self.position = {step: position for position, step in enumerate(order)}
        # Quantizing would turn a small rounding difference into a whole integer step.
        self._exact = exact or any(
            quantization.takes_part(step.node) or ops.kind(step.node).startswith(cortex_m.NAMESPACE)
            for step in order
        )
        self.tiled = cache(self._tiled)

    def _tiled(self, step: Step, axis: int) -> Tiled | None:
        node, rule = step.node, _RULES.get(ops.kind(step.node))
        tensors = [value.fake for value in (*step.reads, *step.results)]
        if rule is None or not outgraph.out_names(node) or not all(map(shapes.is_static, tensors)):
            return None
        result = step.results[0]
        if axis >= result.fake.dim() or result.fake.shape[axis] < 2 or not result.nbytes:
            return None
        call = Operation(node)
        # A number that is computed at run time has no spec, and no rule allows for one.
        if not all(map(outgraph.specs, outgraph.operands(node))):
            return None
        cut = rule(call, axis)
        if cut is None or (self._exact and cuts.may_round_differently(call, axis)):
            return None
        values = {id(value.spec): value for value in step.reads}
        given = {place: values[id(n.meta[compat.SPEC])] for place, n in call.tensors().items()}
        reads = [(at, (given[at], reach.axis), reach) for at, reach in cut.reaches.items()]
        whole = [value for place, value in given.items() if place not in cut.reaches]
        tiled = Tiled(step, axis, cut, reads, whole)
        extras = step.results[len(tiled.streams) :]
        streams = [*tiled.streams, *(stream for _, stream, _ in reads)]
        # The kernels that slice and join are right in the contiguous order alone.
        can_cut = all(s[0].nbytes and (s[0].has_default_order or is_run(s)) for s in streams)
        return tiled if can_cut and not any(v.readers or v.outlives_call for v in extras) else None

    def between(self, first: int, last: int, axis: int) -> Stretch | None:
        """The stretch whose last operator is cut along `axis`, if its first one is cut too."""
        stretch = Stretch(first, last)
        wanted: dict[Value, set[int | None]] = {}
        rank = self.order[last].results[0].fake.dim()
        for step in reversed(self.order[first : last + 1]):
            if is_barrier(step):
                return None
            axes = set().union(*(wanted.get(value, ()) for value in step.results))
            if not axes and step.results and step.results[0].fake.dim() == rank:
                axes = {axis}
            own = axes.pop() if len(axes) == 1 else None
            tiled = None if own is None else self.tiled(step, own)
            if tiled is None:
                stretch.ahead.insert(0, step)
            else:
                stretch.tiled.insert(0, tiled)
                stretch.sinks.update(v for v, _ in tiled.streams if self.is_needed_after(v, last))
                for _, (value, dim), reach in reversed(tiled.reads):
                    stretch.readers[value, dim].insert(0, (tiled, reach))
                    wanted.setdefault(value, set()).add(dim)
            for value in step.reads if tiled is None else tiled.read_whole:
                wanted.setdefault(value, set()).add(None)
        ends = [tiled.step for tiled in stretch.tiled[:1] + stretch.tiled[-1:]]
        return stretch if ends == [self.order[first], self.order[last]] else None

    def is_needed_after(self, value: Value, position: int) -> bool:
        return value.outlives_call or any(self.position[r] > position for r in value.readers)


def is_barrier(step: Step) -> bool:
    """No stretch crosses a write in place: its later bands would read the changed tensor."""
    return bool(step.bodies) or any(value.previous for value in step.results)
