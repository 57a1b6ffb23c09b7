"""Writes the operator of `filled_attention` out as a loop over blocks of tokens.

Each turn finds the last slot that its tokens see, and attends over the pages up to there. A few
tokens go one by one instead, since a block is padded to its size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.backends.lowering import attention_block
from unclone.backends.lowering.attention_block import STEEPNESS, Block
from unclone.backends.memory.late_graphs import LateGraph
from unclone.backends.memory.outgraph import aten
from unclone.fx_passes.core import filled_attention, ops, origin, shapes

_FEW_TOKENS = 4
_BLOCK_ROWS, _BLOCK_TOKENS = 128, (16, 32, 64)

Lowerer = Callable[[Block], ExportedProgram]
Operands = dict[str, Node]


def expand_attention(module: GraphModule, partitioners: Sequence[Any]) -> None:
    """For a graph in out-variant form."""

    @functools.cache
    def lowered(block: Block, delegated: bool) -> ExportedProgram:
        return attention_block.lower_block(block, partitioners if delegated else ())

    for node in [n for n in module.graph.nodes if ops.kind(n) == filled_attention.KIND]:
        spared = any(origin.of(node).node in one.keep_portable for one in partitioners)
        arguments = ops.arguments(node)
        out, window = arguments.pop("out"), arguments.pop("window")
        operands = {name: operand for name, operand in arguments.items() if operand is not None}
        expansion = _Expansion(window, functools.partial(lowered, delegated=not spared))
        node.replace_all_uses_with(expansion.choose(LateGraph(module, node), operands))
        module.graph.erase_node(node)
        module.graph.erase_node(out)
    module.recompile()


class _Expansion:
    def __init__(self, window: int, lowered: Lowerer) -> None:
        self._window, self._lowered = window, lowered

    def choose(self, graph: LateGraph, operands: Operands) -> Node:
        tokens, _, group, _ = shapes.value(operands["query"]).shape
        most = shapes.upper_bound(tokens)
        size = min(_BLOCK_TOKENS, key=lambda size: abs(math.log(size * group / _BLOCK_ROWS)))
        few, many = (functools.partial(self._loop, n) for n in (1, min(size, most)))
        if most <= _FEW_TOKENS or isinstance(tokens, int):
            return (few if most <= _FEW_TOKENS else many)(graph, operands)
        is_few = graph.scalar("le", graph.size(operands["query"], 0), _FEW_TOKENS)
        return graph.cond(is_few, few, many, operands)

    def _loop(self, size: int, graph: LateGraph, operands: Operands) -> Node:
        tokens = graph.size(operands["query"], 0)
        turns = (
            tokens
            if size == 1
            else graph.scalar("floordiv", graph.scalar("add", tokens, size - 1), size)
        )
        padded = graph.scalar("mul", turns, size)
        rows = graph.call(aten.arange.out, [padded], [padded], torch.int64)
        if size > 1:
            # The last block is filled up with the last token.
            rows = graph.call(
                aten.clamp.out, [rows, None, graph.scalar("sub", tokens, 1)], [padded]
            )
        stack = graph.map(self._turn, graph.view(rows, [turns, size]), operands)
        shape = shapes.value(stack).shape[2:]
        result = graph.view(stack, [padded, *shape])
        if shapes.equal(shapes.scalar(padded), shapes.scalar(tokens)):
            return result
        return graph.call(aten.slice_copy.Tensor_out, [result, 0, 0, tokens], [tokens, *shape])

    def _turn(self, graph: LateGraph, rows: Node, operands: Operands) -> Node:
        block = _block_of(shapes.value(rows).shape[0], operands)
        page = block.page or 1

        def of_block(name: str) -> Node:
            shape = [block.tokens, *shapes.value(operands[name]).shape[1:]]
            return graph.call(aten.index_select.out, [operands[name], 0, rows], shape)

        def page_of(ends: Node, extreme: Any) -> Any:
            slot = graph.item(graph.call(extreme, [ends, [0]], []), block.most_pages * page - 1)
            return graph.scalar("floordiv", slot, page)

        ends = {name: of_block(name) for name in ("last", "first") if name in operands}
        stop = graph.within(
            graph.scalar("add", page_of(ends["last"], aten.amax.out), 1), block.most_pages
        )
        start, pages = 0, stop
        # Leading pages can be skipped only by a copy, which a narrow window repays.
        if block.has_first and (
            block.page is None or 0 < 2 * self._window <= block.most_pages * page
        ):
            start = page_of(ends["first"], aten.amin.out)
            pages = graph.within(graph.scalar("sub", stop, start), block.most_pages)
        span = [graph.scalar("mul", edge, page) for edge in (start, stop)]
        wanted = attention_block.input_shapes(block, pages, graph.scalar("mul", pages, page))

        def part(whole: Node, name: str, dim: int, *edges: Any) -> Node:
            return graph.call(aten.slice_copy.Tensor_out, [whole, dim, *edges], wanted[name])

        def steep(numbers: Node, name: str) -> Node:
            shape = shapes.value(numbers).shape
            scaled = graph.call(aten.mul.Scalar_out, [numbers, STEEPNESS], shape, torch.float32)
            return graph.view(scaled, wanted[name])

        given = {"query": of_block("query")}
        for name in ("keys", "values"):
            given[name] = part(operands[name], name, int(block.page is None), start, stop)
        if "ones" in wanted:
            given["ones"] = graph.call(
                aten.full.out, [wanted["ones"], 1], wanted["ones"], torch.float32
            )
        if "bias" in wanted:
            given["bias"] = part(of_block("bias"), "bias", 3, *span)
        else:
            slots = graph.call(aten.arange.start_out, span, wanted["slots"], torch.float32)
            given |= {name: steep(n, name) for name, n in (("slots", slots), *ends.items())}
        inputs = [given[name] for name in wanted]
        return graph.inline(self._lowered(block), inputs, attention_block.EXAMPLE_PAGES, pages)


def _block_of(tokens: int, operands: Operands) -> Block:
    query, keys, values = (shapes.value(operands[name]) for name in ("query", "keys", "values"))
    is_paged = keys.dim() == 4
    bias = shapes.value(operands["bias"]).shape if "bias" in operands else None
    return Block(
        tokens=tokens,
        heads=query.shape[1],
        group=query.shape[2],
        key_width=keys.shape[-1],
        value_width=values.shape[-1],
        dtype=keys.dtype,
        page=keys.shape[2] if is_paged else None,
        most_pages=keys.shape[0 if is_paged else 1],
        has_first="first" in operands,
        bias=None if bias is None else (bias[1], bias[2]),
    )
