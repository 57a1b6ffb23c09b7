"""Rewrites connected operators that work in any layout, so that data moves only where it must.

A reshape or a transpose only changes what is known of where a value's elements lie. Any other
operator runs in the layout that moves the least, counting what its result's next reader wants.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import POINTWISE, Costs
from unclone.backends.xnnpack.relayout import frames, layouts
from unclone.backends.xnnpack.relayout.frames import Frame
from unclone.backends.xnnpack.relayout.layouts import ONE, Layout, Shape
from unclone.backends.xnnpack.relayout.sizes import Shapes, enclosing

VIEWS = (xnn.TRANSPOSE, xnn.RESHAPE)


class Infeasible(Exception):
    """The rewrite would need more dimensions, or more dynamic ones, than XNNPACK supports."""


class Policy(enum.Enum):
    """Where a transpose goes that cannot be avoided. Each is tried, and the cheapest is kept."""

    LATE = enum.auto()
    EARLY = enum.auto()
    AS_WRITTEN = enum.auto()
    # As LATE, and reshapes are late too. Reshaping a tensor that has several readers copies it.
    UNSHAPED = enum.auto()


class _Version(NamedTuple):
    """A tensor that holds a value's elements, and how they lie in it."""

    tensor: XnnTensor
    layout: Layout


class _Wish(NamedTuple):
    """The layout in which the nearest reader outside the region needs a value."""

    # How many operators lie between the value and the reader that has the wish.
    distance: int
    layout: Layout
    shape: Shape


class Rewrite:
    """New operators for a region, under one policy. `exits` are the results read outside it."""

    def __init__(
        self,
        region: Sequence[Operator],
        exits: Collection[XnnTensor],
        shapes: Shapes,
        policy: Policy,
        costs: Costs,
    ) -> None:
        self._shapes, self._policy, self._costs = shapes, policy, costs
        self._stored: dict[XnnTensor, list[_Version]] = {}
        self._views: dict[tuple[Any, ...], XnnTensor] = {}
        self._made: set[XnnTensor] = set()
        self._wishes = _wishes(region, exits, shapes)
        # What takes the place of each operator, and of each exit.
        self.operators: dict[Operator, list[Operator]] = {operator: [] for operator in region}
        self.exits: dict[XnnTensor, XnnTensor] = {}
        for self._at in region:
            result = self._at.result
            self._stored[result] = self._view() if self._at.kind in VIEWS else [self._compute()]
            if result in exits:
                self._leave(result)

    def _versions(self, value: XnnTensor) -> list[_Version]:
        return self._stored.setdefault(
            value, [_Version(value, layouts.packed(self._shapes[value]))]
        )

    def _view(self) -> list[_Version]:
        (source,), shape = self._at.operands, self._shapes[self._at.result]
        if self._at.kind == xnn.TRANSPOSE:
            order = self._at.settings["perm"]
            return [
                _Version(t, layouts.transposed(old, order)) for t, old in self._versions(source)
            ]
        viewed = [(t, layouts.reshaped(old, shape)) for t, old in self._versions(source)]
        if found := [_Version(tensor, layout) for tensor, layout in viewed if layout is not None]:
            return found
        packed = self._fetch(source, layouts.packed(self._shapes[source]), shape)
        return [_Version(packed, layouts.packed(shape))]

    def _compute(self) -> _Version:
        operator = self._at
        layout, frame = self._choose()
        inputs = {}
        # XNNPACK gives a result the highest rank among its operands.
        largest = max(operator.operands, key=lambda tensor: (not tensor.is_constant, tensor.nbytes))
        for (name, operand), shape in zip(operator.inputs.items(), frame.shapes, strict=False):
            own = layouts.resized(layout, self._shapes[operand])
            assert own is not None
            may_be_shorter = operator.kind in POINTWISE and operand is not largest
            inputs[name] = self._fetch(operand, own, shape, may_be_shorter=may_be_shorter)
        result = self._new(operator.result, frame.shapes[-1])
        settings = _settings(operator, frame)
        self._add(
            replace(operator, inputs=inputs, outputs={"output_id": result}, settings=settings)
        )
        own = layouts.resized(layout, self._shapes[operator.result])
        assert own is not None
        return _Version(result, own)

    def _choose(self) -> tuple[Layout, Frame]:
        operator, wish = self._at, self._wishes.get(self._at.result)
        shapes = [self._shapes[tensor] for tensor in operator.tensors]
        whole = enclosing(shapes)
        by_size = sorted(operator.operands, key=lambda t: (t.is_constant, -t.nbytes))
        lying = [stored.layout for operand in by_size for stored in self._versions(operand)]
        wished = [wish.layout] if wish else []
        by_policy = {Policy.AS_WRITTEN: [], Policy.EARLY: wished + lying}
        offered = by_policy.get(self._policy, lying + wished)
        options = []
        for layout in dict.fromkeys(layouts.resized(one, whole) for one in [*offered, ()]):
            if layout is None:
                continue
            own = [layouts.resized(layout, shape) for shape in shapes]
            moving = [
                operand
                for operand, needed in zip(operator.operands, own, strict=False)
                if needed not in [stored.layout for stored in self._versions(operand)]
            ]
            if None in own or any(operand.is_constant for operand in moving):
                continue
            moving += [operator.result] if wish and wish.layout != own[-1] else []
            had = [self._shapes[stored.tensor] for stored in self._versions(by_size[0])]
            wanted = [wish.shape] if wish and wish.layout == own[-1] else []
            hints = [*had, *wanted] if self._policy is Policy.UNSHAPED else [*wanted, *had]
            hints.append(whole)
            hints = [whole] if self._policy is Policy.AS_WRITTEN else hints
            if frame := next(frames.frames(layout, shapes, _special(operator), hints), None):
                bounds = [[size.bound for size in shape] for shape in frame.shapes]
                moved = self._costs.transposed * sum(tensor.nbytes for tensor in moving) / 4
                options.append((moved + self._costs.of_runs(operator.kind, bounds), layout, frame))
        if not options:
            raise Infeasible
        return min(options, key=lambda option: option[0])[1:]

    def _leave(self, value: XnnTensor) -> None:
        shape = self._shapes[value]
        tensor = self._fetch(value, layouts.packed(shape), shape, is_output=value.is_external)
        if value.is_external:
            if tensor not in self._made:
                tensor = self._viewed("Copy", tensor, shape, {})
                del self._views[next(reversed(self._views))]
            self._made.remove(tensor)
            tensor.fields = value.fields
        self.exits[value] = tensor

    def _fetch(
        self,
        value: XnnTensor,
        layout: Layout,
        shape: Shape,
        may_be_shorter: bool = False,
        is_output: bool = False,
    ) -> XnnTensor:
        versions = self._versions(value)
        ready = [stored.tensor for stored in versions if stored.layout == layout]
        for tensor in ready:
            lacks = len(shape) - len(self._shapes[tensor]) if may_be_shorter else 0
            if (*[ONE] * lacks, *self._shapes[tensor]) == shape:
                return tensor
        if ready:
            tensor = self._reshaped(ready[0], shape)
        else:
            tensor = self._transposed(value, layout, shape, is_output)
        versions.append(_Version(tensor, layout))
        return tensor

    def _transposed(
        self, value: XnnTensor, layout: Layout, shape: Shape, is_output: bool
    ) -> XnnTensor:
        for source, old in self._versions(value):
            axes, had = layouts.move(old, layout), self._shapes[source]
            if axes:
                for before, order in frames.transposes(axes, had, shape, is_output):
                    after = tuple(before[dim] for dim in order)
                    if _can_reshape(had, before) and _can_reshape(after, shape):
                        settings = {"num_dims": len(order), "perm": order}
                        shaped = self._reshaped(source, before)
                        moved = self._viewed(xnn.TRANSPOSE, shaped, after, settings)
                        return self._reshaped(moved, shape)
        raise Infeasible

    def _reshaped(self, source: XnnTensor, shape: Shape) -> XnnTensor:
        if self._shapes[source] == shape:
            return source
        if source.is_constant:
            stored = self._new(source, shape)
            stored.fields["constant_buffer_idx"] = source.fields["constant_buffer_idx"]
            return stored
        if not _can_reshape(self._shapes[source], shape):
            raise Infeasible
        sizes = [0 if size.is_dynamic else size.bound for size in shape]
        return self._viewed(
            xnn.RESHAPE, source, shape, {"num_dims": len(sizes), "new_shape": sizes}
        )

    def _viewed(
        self, kind: str, source: XnnTensor, shape: Shape, settings: dict[str, Any]
    ) -> XnnTensor:
        key = (kind, source, repr(settings))
        if key not in self._views:
            result = self._views[key] = self._new(source, shape)
            self._add(Operator.unary(kind, source, result, self._at, **settings))
        return self._views[key]

    def _new(self, model: XnnTensor, shape: Shape) -> XnnTensor:
        tensor = model.like([size.bound for size in shape])
        self._shapes[tensor] = shape
        return tensor

    def _add(self, operator: Operator) -> None:
        self.operators[self._at].append(operator)
        self._made.add(operator.result)


def _can_reshape(old: Shape, new: Shape) -> bool:
    return old == new or sum(size.is_dynamic for size in new) <= 1


def _special(operator: Operator) -> list[int]:
    """The dimensions that it slices, pads or joins."""
    if operator.kind in POINTWISE:
        return []
    sizes = zip(operator.operands[0].dims, operator.result.dims, strict=True)
    return [dim for dim, (old, new) in enumerate(sizes) if old != new]


def _settings(operator: Operator, frame: Frame) -> dict[str, Any]:
    settings, result = dict(operator.settings), frame.shapes[-1]
    dim_at = {position: dim for dim, position in frame.positions.items()}
    for name in settings.keys() & {"offsets", "pre_paddings", "post_paddings"}:
        old = settings[name]
        settings[name] = [old[dim_at[at]] if at in dim_at else 0 for at in range(len(result))]
    if operator.kind == xnn.SLICE:
        settings |= {"num_dims": len(result), "sizes": [size.bound for size in result]}
    if operator.kind.startswith(xnn.JOIN):
        settings["axis"] = frame.positions[settings["axis"]]
    return settings


def _wishes(
    region: Sequence[Operator], exits: Collection[XnnTensor], shapes: Shapes
) -> dict[XnnTensor, _Wish]:
    wishes = {value: _Wish(0, layouts.packed(shapes[value]), shapes[value]) for value in exits}
    for operator in reversed(region):
        wish = wishes.get(operator.result)
        if wish:
            for operand in operator.operands:
                distance, layout = wish.distance, None
                if operator.kind == xnn.TRANSPOSE:
                    order = operator.settings["perm"]
                    layout = layouts.transposed(wish.layout, list(map(order.index, sorted(order))))
                elif operator.kind == xnn.RESHAPE:
                    layout = layouts.reshaped(wish.layout, shapes[operand])
                else:
                    distance, layout = distance + 1, layouts.resized(wish.layout, shapes[operand])
                if layout is not None and distance <= wishes.get(operand, (distance,))[0]:
                    wishes[operand] = _Wish(distance, layout, wish.shape)
    return wishes
