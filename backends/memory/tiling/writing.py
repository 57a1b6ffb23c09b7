"""Writes a stretch into the graph band by band, with the slices and joins between its operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.backends.memory.tiling.bands import Bands
from unclone.backends.memory.tiling.estimates import Option, is_copied_in, takes_arena
from unclone.backends.memory.tiling.reach import Band
from unclone.backends.memory.tiling.stretches import Stream, Tiled, is_run, row_bytes
from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.facts import Copy


class _Part(NamedTuple):
    low: int
    high: int
    node: Node


def write(module: GraphModule, options: Sequence[Option], alignment: int) -> None:
    """`module` has the graph that the options were found in, or a copy of it."""
    nodes = {node.name: node for node in module.graph.nodes}
    for option in options:
        _BandWriter(option, nodes, alignment).write()


class _Pieces:
    """Adds the nodes for the pieces of a stretch, each on behalf of one of its operators."""

    def __init__(self, position: Node, model: Tensor) -> None:
        self._position = position
        self.fake = cache(partial(shapes.fake_like, model))

    def inserter(self, model: Node) -> Inserter:
        return Inserter(self._position, model, is_piece=True)

    def resized(self, tensor: Tensor, order: Sequence[int], axis: int, rows: int) -> Tensor:
        shape = (*tensor.shape[:axis], rows, *tensor.shape[axis + 1 :])
        return self.fake(shape, tuple(order), tensor.dtype)

    def slice(self, model: Node, part: _Part, axis: int, low: int, high: int) -> _Part:
        if (low, high) == part[:2]:
            return part
        order = outgraph.label(part.node)
        fake = self.resized(shapes.value(part.node), order, axis, high - low)
        args = [part.node, axis, low - part.low, high - part.low]
        return _Part(low, high, self._seam(model, aten.slice_copy.Tensor_out, args, fake, order))

    def join(self, model: Node, parts: Sequence[_Part], axis: int) -> _Part:
        if len(parts) == 1:
            return parts[0]
        low, high, order = parts[0].low, parts[-1].high, outgraph.label(parts[0].node)
        fake = self.resized(shapes.value(parts[0].node), order, axis, high - low)
        args = [[part.node for part in parts], axis]
        return _Part(low, high, self._seam(model, aten.cat.out, args, fake, order))

    def _seam(
        self, model: Node, op: Any, args: list[Any], fake: Tensor, order: Sequence[int]
    ) -> Node:
        node = self.inserter(model).call_like(op, args, fake, order)
        outgraph.mark_seam(node)
        return node


class _BandWriter:
    def __init__(self, option: Option, nodes: dict[str, Node], alignment: int) -> None:
        self._stretch, self._turns = option.stretch, len(option.pace)
        self._alignment = alignment
        self._bands = Bands(option.stretch, [option.pace])
        assert self._bands.are_allowed().all()
        self._kept_from = cache(self._bands.kept_from)
        self._nodes = nodes
        self._node = {tiled: nodes[tiled.step.node.name] for tiled in self._stretch.tiled}
        last = self._node[self._stretch.tiled[-1]]
        self._pieces = _Pieces(last, shapes.results(last)[0])
        # The rows that exist of each stream, in order, and the band that came in this turn.
        self._held: dict[Stream, list[_Part]] = {s: [] for t in self._node for s in t.streams}
        self._fresh: dict[Stream, Node] = {}
        self._results: dict[Stream, list[_Part]] = {stream: [] for stream in self._held}
        self._sources: dict[Stream, _Part] = {}
        self._early: dict[tuple[Stream, int, int], _Part] = {}

    def write(self) -> None:
        self._open_sources()
        for turn in range(self._turns):
            self._fresh.clear()
            for tiled in self._node:
                self._run(tiled, turn)
        self._join_sinks()
        for node in reversed(self._node.values()):
            outgraph.erase(node)

    def _open_sources(self) -> None:
        """Slice the stretch's inputs up front, where a slice is only an address and no copy.

        Nothing then reads the whole any more, so each band's bytes are free once it is used.
        """
        for tiled, node in self._node.items():
            for (name, index), stream, reach in tiled.reads:
                if stream in self._held:
                    continue
                (value, axis), given = stream, ops.arguments(node)[name]
                if stream not in self._sources:
                    whole = given if index is None else given[index]
                    if is_copied_in(stream):
                        whole = self._pieces.inserter(node).clone(whole)
                    self._sources[stream] = _Part(0, value.fake.shape[axis], whole)
                if not is_run(stream) or not (takes_arena(value) or is_copied_in(stream)):
                    continue
                for low, high in zip(*map(list, self._bands.needed[tiled, reach]), strict=True):
                    if low < high and not low * row_bytes(stream) % self._alignment:
                        key = (stream, int(low), int(high))
                        self._early[key] = self._rows(node, *key)

    def _run(self, tiled: Tiled, turn: int) -> None:
        node, bands = self._node[tiled], self._bands
        low, high = int(bands.low[tiled][turn]), int(bands.high[tiled][turn])
        args = ops.arguments(node)
        if low < high:
            for (name, index), stream, reach in tiled.reads:
                start, end = (int(rows[turn]) for rows in bands.needed[tiled, reach])
                operand, given = self._rows(node, stream, start, end).node, args[name]
                args[name] = (
                    operand if index is None else [*given[:index], operand, *given[index + 1 :]]
                )
        for stream in dict.fromkeys(stream for _, stream, _ in tiled.reads):
            if stream in self._held and self._stretch.readers[stream][-1][0] is tiled:
                self._let_go(node, stream, int(self._kept_from(stream)[turn]))
        if low == high:
            return
        first, last = map(int, tiled.cut.leading.computed(low, high))
        is_padded = bool(tiled.cut.leading.is_padded(low, high))
        for stream, result in self._call(tiled, args, last - first, is_padded):
            band = self._pieces.slice(node, _Part(first, last, result), tiled.axis, low, high)
            self._held[stream].append(band)
            self._results[stream].append(band)
            self._fresh[stream] = band.node

    def _call(
        self, tiled: Tiled, args: dict[str, Any], rows: int, is_padded: bool
    ) -> list[tuple[Stream, Node]]:
        node = self._node[tiled]
        add, values = self._pieces.inserter(node), tiled.step.results[: len(outgraph.specs(node))]
        orders = [value.spec.dim_order for value in values]
        fakes = [
            self._pieces.resized(v.fake, v.spec.dim_order, tiled.axis, rows) if v.nbytes else v.fake
            for v in values
        ]
        if ops.facts_of(node).copy is Copy.SPLIT:
            return self._split(tiled, add, args, fakes)
        args |= tiled.cut.adapt(Band(list(fakes[0].shape), is_padded))
        for name in [name for name, given in args.items() if given in outgraph.scratch(node)]:
            fake = self._pieces.fake((args[name].meta[compat.SPEC].nbytes(),), (0,), torch.uint8)
            args[name] = add.alloc(fake, outgraph.new_spec(fake))
        return [(tiled.streams[0], add.again(node, args, fakes, orders))]

    def _split(
        self, tiled: Tiled, add: Inserter, args: dict[str, Any], fakes: list[Tensor]
    ) -> list[tuple[Stream, Node]]:
        found, start, dim = [], 0, args["dim"]
        for stream, fake in zip(tiled.streams, fakes, strict=True):
            bounds = [args["self"], dim, start, start + fake.shape[dim]]
            if stream[0].readers or stream[0].outlives_call:
                found.append((stream, add.call_like(aten.slice_copy.Tensor_out, bounds, fake)))
            start += fake.shape[dim]
        return found

    def _rows(self, reader: Node, stream: Stream, low: int, high: int) -> _Part:
        axis = stream[1]
        if stream in self._sources:
            early = self._early.get((stream, low, high))
            return early or self._pieces.slice(reader, self._sources[stream], axis, low, high)
        wanted = [part for part in self._held[stream] if part.low < high and low < part.high]
        # Join all of this turn's band, since only then can its kernel write straight into the join.
        is_fresh = len(wanted) > 1 and wanted[-1].node is self._fresh.get(stream)
        end = wanted[-1].high if is_fresh and is_run(stream) else high
        parts = [
            self._pieces.slice(reader, part, axis, max(low, part.low), min(end, part.high))
            for part in wanted
        ]
        joined = self._pieces.join(reader, parts, axis)
        assert joined[:2] == (low, end)
        if len(parts) > 1:
            # Copy the older rows. If each band lay behind the last, they would fill a whole tensor.
            outgraph.mark_seam(joined.node, range(len(parts) - is_fresh))
            self._fresh.pop(stream, None)
        return self._pieces.slice(reader, joined, axis, low, high)

    def _let_go(self, reader: Node, stream: Stream, kept_from: int) -> None:
        held = self._held[stream] = [part for part in self._held[stream] if part.high > kept_from]
        if held and held[0].low < kept_from and stream[0] not in self._stretch.sinks:
            held[0] = self._pieces.slice(reader, held[0], stream[1], kept_from, held[0].high)
            outgraph.mark_seam(held[0].node, [0])

    def _join_sinks(self) -> None:
        for tiled, node in self._node.items():
            for stream in tiled.streams:
                if stream[0] in self._stretch.sinks:
                    whole = self._pieces.join(node, self._results[stream], tiled.axis).node
                    if is_copied_in(stream):
                        whole = self._pieces.inserter(node).clone(whole)
                    outgraph.mark_whole(whole)
                    assert stream[0].node is not None
                    self._nodes[stream[0].node.name].replace_all_uses_with(whole)
