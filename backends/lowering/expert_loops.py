"""Writes the operator of `expert_product` out as a loop over blocks of rows.

Each block has rows of one expert. A tree of branches leads to that expert's own delegate, which
packed its weight when the file was loaded. So a call reads only the experts that it uses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule, Node

from unclone.backends.backend import Backend
from unclone.backends.lowering.attention_block import delegated
from unclone.backends.memory import late_graphs
from unclone.backends.memory.late_graphs import NamedNodes
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import compat, expert_product, ops, origin, programs, shapes
from unclone.fx_passes.core.errors import UncloneError

# An expert's last block is filled up, so larger ones would waste more than they gain.
_MOST_ROWS = 16


class _RowBlocks(NamedTuple):
    # Each row's expert, the rows of each block, and each row's place among those.
    experts: Node
    rows: Node
    places: Node


class _Expert(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor, scales: Tensor | None, *how: Any) -> None:
        super().__init__()
        self._how = how
        self.register_buffer("weight", weight.clone())
        scaling = () if scales is None else expert_product.with_zero_points(scales.clone())
        for number, tensor in enumerate(scaling):
            self.register_buffer(f"scaling_{number}", tensor)

    def forward(self, rows: Tensor) -> Tensor:
        weight, *scaling = self.buffers()
        return expert_product.linear(rows, weight, tuple(scaling), *self._how)


def expand_experts(
    module: GraphModule,
    signature: ExportGraphSignature,
    program: ExportedProgram,
    backend: Backend,
    store: Callable[[str, bytes], None],
) -> None:
    """`module` is `program` in out-variant form. `store` puts a delegate's weight into the file."""
    assert backend.with_other_weights
    specs = programs.specs_of(module.graph, signature)
    models: dict[object, Any] = {}
    blocks: dict[object, _RowBlocks] = {}
    stacks: set[Node] = set()

    def value(stored: Node | None) -> Any:
        name = stored and str(specs[stored].target)
        return programs.holder(program, name)[name].detach() if name else None

    for node in [n for n in module.graph.nodes if ops.kind(n) == expert_product.KIND]:
        rows, indices, *stored, bits, is_dynamic, out = ops.arguments(node).values()
        stacks.update(filter(None, stored))
        weights, scales = map(value, stored)
        with compat.unset_fake_temporarily():
            own = [None] * len(weights) if scales is None else scales.unbind()
            dtype, how = shapes.value(rows).dtype, (bits, is_dynamic)
            key = weights.shape[1:], scales is not None and scales.shape[1:], dtype, how
            if key not in models:
                models[key] = _lowered(_Expert(weights[0], own[0], *how), dtype, backend, node)
            delegates = backend.with_other_weights(
                models[key], zip(weights, own, strict=True), store
            )
        add = Inserter(node)
        if (routing := (indices, len(weights))) not in blocks:
            blocks[routing] = _in_blocks(add, indices, len(weights))
        node.replace_all_uses_with(
            _product(add, rows, blocks[routing], delegates, weights.shape[1])
        )
        module.graph.erase_node(node)
        module.graph.erase_node(out)
    for stack in (one for one in stacks if not one.users):
        # In place, since the emitter holds the same list.
        signature.input_specs.remove(specs[stack])
        module.graph.erase_node(stack)
    module.recompile()


def _lowered(expert: _Expert, dtype: torch.dtype, backend: Backend, node: Node) -> Any:
    """The delegate of one expert, which serves as a model for all of that shape."""
    example, sizes = (
        torch.zeros(2, expert.weight.shape[1], dtype=dtype),
        {0: Dim("rows", min=1, max=_MOST_ROWS)},
    )
    program = delegated(torch.export.export(expert, (example,), dynamic_shapes=(sizes,)), backend)
    nodes = program.graph.nodes
    delegates = [getattr(program.graph_module, n.target) for n in nodes if n.op == "get_attr"]
    if len(delegates) != 1 or any(shapes.is_tensor(n) and ops.schema(n) for n in nodes):
        raise UncloneError(
            f"{backend.title} has no kernel for the experts of {origin.describe(node)} in this "
            "precision. Use 8da4w, 8da8w or 8w with the usual groups, or --keep-float."
        )
    return delegates[0]


def _in_blocks(add: Inserter, indices: Node, count: int) -> _RowBlocks:
    """Sorts the rows by counting. A block is filled up with row 0, whose results are not read."""
    size, most = add.size(indices, 0), shapes.upper_bound(shapes.value(indices).shape[0])

    def largest(numbers: Node) -> Node:
        return add.call(aten.amax.out, [numbers, [0]], [])

    def each(op: Any, *args: Any, **kwargs: Any) -> Node:
        return add.call_like(op, args, add.fake(shapes.value(args[0]).shape, torch.int64), **kwargs)

    numbers = add.call(aten.arange.out, [count], [count], torch.int64)
    # This fails for an index that is out of range, and counts a negative one from the end.
    experts = add.call(aten.index.Tensor_out, [numbers, [indices]], [size])
    column = add.reshape(experts, [size, 1])
    so_far = each(
        aten.cumsum.out,
        add.call(aten.eq.Tensor_out, [column, numbers], [size, count], torch.bool),
        0,
    )
    totals = add.call(aten.amax.out, [so_far, [0]], [count])
    widest = min(most, _MOST_ROWS)
    width = add.within(
        add.item(each(aten.clamp.out, largest(totals), None, widest), widest), widest
    )
    rounded_up = each(aten.add.Scalar_out, totals, add.scalar("sub", width, 1))
    needed = each(aten.div.Scalar_mode_out, rounded_up, width, rounding_mode="trunc")
    ends, most_turns = each(aten.cumsum.out, needed, 0), min(most, count + most // _MOST_ROWS)
    turns = add.within(add.item(largest(ends), most_turns), most_turns)
    starts = each(aten.mul.Scalar_out, each(aten.sub.out, ends, needed), width)
    ranks = add.reshape(add.call(aten.gather.out, [so_far, 1, column], [size, 1]), [size])
    own_starts = add.call(aten.index_select.out, [starts, 0, experts], [size])
    places = each(aten.sub.Scalar_out, each(aten.add.out, own_starts, ranks), 1)
    room = add.scalar("mul", turns, width)
    zeros = add.call(aten.full.out, [[room], 0], [room], torch.int64)
    rows = each(
        aten.scatter.src_out,
        zeros,
        0,
        places,
        add.call(aten.arange.out, [size], [size], torch.int64),
    )
    return _RowBlocks(experts, add.reshape(rows, [turns, width]), places)


def _product(
    add: Inserter, rows: Node, blocks: _RowBlocks, delegates: Sequence[Any], outputs: int
) -> Node:
    def choose(first: int, stop: int, add: Inserter, given: NamedNodes) -> Node:
        if stop - first == 1:
            block = shapes.value(given["block"])
            fake = add.fake([block.shape[0], outputs], block.dtype)
            return late_graphs.call_delegate(add, delegates[first], [given["block"]], fake)
        middle = (first + stop) // 2
        low, high = (functools.partial(choose, *span) for span in ((first, middle), (middle, stop)))
        return late_graphs.cond(add, add.scalar("lt", given["expert"], middle), low, high, given)

    def turn(add: Inserter, own: Node, given: NamedNodes) -> Node:
        first = add.call(aten.slice_copy.Tensor_out, [own, 0, 0, 1], [1])
        expert = add.item(
            add.call(aten.index_select.out, [given["experts"], 0, first], [1]), len(delegates) - 1
        )
        shape = [*shapes.value(own).shape, shapes.value(rows).shape[1]]
        block = add.call(aten.index_select.out, [given["rows"], 0, own], shape)
        return choose(0, len(delegates), add, {"block": block, "expert": expert})

    stack = late_graphs.for_each(add, turn, blocks.rows, {"rows": rows, "experts": blocks.experts})
    room = add.scalar("mul", *add.sizes(blocks.rows))
    picked = [add.reshape(stack, [room, outputs]), 0, blocks.places]
    return add.call(aten.index_select.out, picked, [*shapes.value(blocks.places).shape, outputs])
