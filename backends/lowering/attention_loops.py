"""Writes the operator of `filled_attention` out as a loop over blocks of tokens.

Each turn finds the last slot that its tokens see, and attends over the pages up to there. A call
with only a few tokens takes them one by one, since padding them to a block would cost more.

A single token needs no loop, and its mask is computed once for all layers. Even those tiny
instructions are slow in each layer, because the weights have pushed the runtime's code out of the
processor's caches.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.backends import registry
from unclone.backends.backend import Backend
from unclone.backends.lowering import attention_block
from unclone.backends.lowering.attention_block import EXAMPLE_PAGES, STEEPNESS, Block
from unclone.backends.memory import late_graphs
from unclone.backends.memory.late_graphs import NamedNodes
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import filled_attention, ops, origin, shapes

_FEW_TOKENS = 4
_BLOCK_ROWS, _BLOCK_TOKENS = 128, (16, 32, 64)
_MASK = ("last", "first", "bias")
_STORED = ("keys", "values", "key_scales", "value_scales")


def expand_attention(module: GraphModule, backend: Backend) -> None:
    """Replace each of these operators in `module`, which is in out-variant form."""
    lowered: dict[tuple[Block, Backend], ExportedProgram] = {}
    sights: dict[object, NamedNodes] = {}
    for node in [n for n in module.graph.nodes if ops.kind(n) == filled_attention.KIND]:
        spared = origin.of(node).node in backend.keep_portable
        arguments = ops.arguments(node)
        out, *sizes = map(arguments.pop, ("out", "window", "slots"))
        operands = {name: operand for name, operand in arguments.items() if operand is not None}
        own = registry.named("portable") if spared else backend
        expansion = _Expansion(operands, own, lowered, *sizes)
        node.replace_all_uses_with(expansion.result(Inserter(node), sights))
        module.graph.erase_node(node)
        module.graph.erase_node(out)
    module.recompile()


class _Expansion:
    def __init__(
        self,
        operands: NamedNodes,
        backend: Backend,
        lowered: dict[tuple[Block, Backend], ExportedProgram],
        window: int,
        slots: int,
    ) -> None:
        self._operands, self._backend, self._lowered = operands, backend, lowered
        self._fakes = {name: shapes.value(operand) for name, operand in operands.items()}
        self._one = one = attention_block.block_for(self._fakes, slots, 1)
        # Skipping the first pages means copying the rest, which pays only for a narrow window.
        self._stored_pages = self._fakes["keys"].shape[one.heads_first]
        self._rolls = self._stored_pages * one.page < slots
        is_narrow = self._rolls or 0 < 2 * window <= slots
        self._skips_pages = "first" in operands and (is_narrow or one.heads_first)

    def result(self, add: Inserter, sights: dict[object, NamedNodes]) -> Node:
        tokens = self._fakes["query"].shape[0]
        if isinstance(tokens, int) and tokens > 1:
            return self._several(add, self._operands)
        key = (self._one, self._skips_pages, *map(self._operands.get, _MASK))
        if key not in sights:
            first_token = add.call(aten.arange.out, [1], [1], torch.int64)
            sights[key] = self._sight(add, self._one, first_token, self._operands)
            if not isinstance(tokens, int):
                sights[key]["is_one"] = add.scalar("le", add.size(self._operands["query"], 0), 1)
        operands = self._operands | sights[key]
        if isinstance(tokens, int):
            return self._single(add, operands)
        return late_graphs.cond(add, operands.pop("is_one"), self._single, self._several, operands)

    def _single(self, add: Inserter, operands: NamedNodes) -> Node:
        return self._attend(add, self._one, operands["query"], operands)

    def _several(self, add: Inserter, operands: NamedNodes) -> Node:
        operands = {name: operands[name] for name in self._operands}
        tokens, _, group, _ = self._fakes["query"].shape
        most = shapes.upper_bound(tokens)
        size = min(_BLOCK_TOKENS, key=lambda size: abs(math.log(size * group / _BLOCK_ROWS)))
        few, many = (functools.partial(self._loop, n) for n in (1, min(size, most)))
        if most <= _FEW_TOKENS or isinstance(tokens, int):
            return (few if most <= _FEW_TOKENS else many)(add, operands)
        is_few = add.scalar("le", add.size(operands["query"], 0), _FEW_TOKENS)
        return late_graphs.cond(add, is_few, few, many, operands)

    def _loop(self, size: int, add: Inserter, operands: NamedNodes) -> Node:
        block = attention_block.block_for(self._fakes, self._one.slots, size)

        def turn(add: Inserter, rows: Node, operands: NamedNodes) -> Node:
            sight = self._sight(add, block, rows, operands)
            return self._attend(
                add, block, _rows_of(add, operands["query"], rows), operands | sight
            )

        tokens = add.size(operands["query"], 0)
        turns = add.scalar("floordiv", add.scalar("add", tokens, size - 1), size)
        padded = add.scalar("mul", turns, size)
        rows = add.call(aten.arange.out, [padded], [padded], torch.int64)
        if size > 1:
            # The last block is filled up with the last token.
            rows = add.call(aten.clamp.out, [rows, None, add.scalar("sub", tokens, 1)], [padded])
        stack = late_graphs.for_each(add, turn, add.reshape(rows, [turns, size]), operands)
        shape = shapes.value(stack).shape[2:]
        result = add.reshape(stack, [padded, *shape])
        if shapes.equal(shapes.scalar(padded), shapes.scalar(tokens)):
            return result
        return add.call(aten.slice_copy.Tensor_out, [result, 0, 0, tokens], [tokens, *shape])

    def _sight(self, add: Inserter, block: Block, rows: Node, operands: NamedNodes) -> NamedNodes:
        """The pages that these tokens see, and the block's inputs that follow from the mask."""

        def page_of(ends: Node, extreme: Any) -> Any:
            slot = add.item(add.call(extreme, [ends, [0]], []), block.slots - 1)
            return add.scalar("floordiv", slot, block.page)

        def steep(numbers: Node, shape: list[Any]) -> Node:
            own = shapes.value(numbers).shape
            scaled = add.call(aten.mul.Scalar_out, [numbers, STEEPNESS], own, torch.float32)
            return add.reshape(scaled, shape)

        mask = {name: _rows_of(add, operands[name], rows) for name in _MASK if name in operands}
        stop = add.scalar("add", page_of(mask["last"], aten.amax.out), 1)
        start, pages = 0, add.within(stop, block.slots // block.page)
        if self._skips_pages:
            start = page_of(mask["first"], aten.amin.out)
            pages = add.within(add.scalar("sub", stop, start), block.most_pages)
        sight = {"pages": pages, "stop": stop}
        if self._rolls:
            numbers = add.call(aten.arange.start_out, [start, stop], [pages], torch.int64)
            places = [numbers, self._stored_pages]
            sight["places"] = add.call(aten.remainder.Scalar_out, places, [pages])
        elif self._skips_pages:
            sight["start"] = start
        span = [add.scalar("mul", edge, block.page) for edge in (start, stop)]
        wanted = _input_shapes(block, pages)
        if block.by_pages:
            sizes = [1, 1, pages]
            sight["row"] = add.call(aten.full.out, [sizes, 1], sizes, torch.float32)
        if "bias" in mask:
            part = [mask["bias"], 3, *span]
            return sight | {"seen": add.call(aten.slice_copy.Tensor_out, part, wanted["seen"])}
        count = [shapes.scalar(pages) * block.page]
        slots = steep(add.call(aten.arange.start_out, span, count, torch.float32), count)
        if "seen" not in wanted:
            ends = {f"{name}_slot": steep(end, wanted["last_slot"]) for name, end in mask.items()}
            return sight | ends | {"slots": slots}
        bias = None
        for name, end in mask.items():
            pair = [steep(end, [1, 1, 1, 1]), slots][:: 1 if name == "last" else -1]
            room = add.call(aten.sub.out, pair, wanted["seen"])
            shut = add.call(aten.clamp.out, [room, None, 0], wanted["seen"])
            bias = shut if bias is None else add.call(aten.add.out, [bias, shut], wanted["seen"])
        assert bias is not None
        return sight | {"seen": add.call(aten.mul.Scalar_out, [bias, STEEPNESS], wanted["seen"])}

    def _attend(self, add: Inserter, block: Block, query: Node, given: NamedNodes) -> Node:
        pages = given["pages"]
        wanted = _input_shapes(block, pages)
        inputs = given | {"query": query}
        for name in filter(wanted.__contains__, _STORED):
            if self._rolls:
                picked = [given[name], 0, given["places"]]
                inputs[name] = add.call(aten.index_select.out, picked, wanted[name])
                continue
            part = [given[name], int(block.heads_first), given.get("start", 0), given["stop"]]
            inputs[name] = add.call(aten.slice_copy.Tensor_out, part, wanted[name])
        key = block, self._backend
        if key not in self._lowered:
            self._lowered[key] = attention_block.lower_block(block, self._backend)
        operands = [inputs[name] for name in wanted]
        result = late_graphs.inline(add, self._lowered[key], operands, EXAMPLE_PAGES, pages)
        shape = [*shapes.value(query).shape[:-1], block.value_width]
        return add.call(aten.view_copy.out, [result, [-1, *shape[1:]]], shape)


def _input_shapes(block: Block, pages: Node) -> dict[str, list[Any]]:
    count = shapes.scalar(pages)
    return attention_block.input_shapes(block, count, count * block.page)


def _rows_of(add: Inserter, whole: Node, rows: Node) -> Node:
    shape = [*shapes.value(rows).shape, *shapes.value(whole).shape[1:]]
    return add.call(aten.index_select.out, [whole, 0, rows], shape)
