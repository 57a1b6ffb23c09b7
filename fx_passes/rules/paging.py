"""Stores a cache in pages of slots, each with all heads, so that its filled part is one run.

With 2 heads (a, b), 4 slots and pages of 2 slots, its rows are reordered like this:

    by head   a0 a1 a2 a3 b0 b1 b2 b3    the first two slots lie in two places
    in pages  a0 a1 b0 b1 a2 a3 b2 b3    they are the first page, which needs no copy to read

The buffer keeps its name and shape, and only the order of its rows changes. So every use of it, in
every method, has to be one that is rewritten here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from unclone.fx_passes.core import alias, filled_attention, ops, programs, regions, shapes, values
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter, decision
from unclone.fx_passes.rules import indexing

# Large pages make a call read more unfilled slots, and small pages cost more operators.
_BEST_PAGE, _PAGE_SIZES = 64, range(16, 129)
_REASON = "its slots are stored in pages, so that attention reads the filled ones where they lie"


@dataclass(frozen=True)
class _Layout:
    heads: int
    slots: int
    width: int
    slots_first: bool

    @property
    def page(self) -> int | None:
        fitting = (size for size in _PAGE_SIZES if self.slots % size == 0)
        return min(fitting, key=lambda size: abs(size - _BEST_PAGE), default=None)


@dataclass
class _Uses:
    """Of one buffer, in all methods."""

    updates: list[tuple[Rewriter, Node]] = field(default_factory=list)
    # Each attention, with the position of the buffer among its arguments.
    reads: list[tuple[Rewriter, Node, int]] = field(default_factory=list)
    placeholders: list[tuple[Rewriter, Node]] = field(default_factory=list)
    has_others: bool = False


def page_caches(rewriters: Sequence[Rewriter]) -> None:
    """`rewriters` are those of all methods. Nothing else may read their reordered buffers."""
    uses: dict[str, _Uses] = defaultdict(_Uses)
    for rewriter in rewriters:
        program = rewriter.program
        written = programs.write_backs(program.graph, program.graph_signature)
        for node, spec in programs.updated_buffers(program).items():
            _collect(rewriter, node, written[node], uses[str(spec.target)])
    layouts = {name: layout for name, found in uses.items() if (layout := _layout_of(found))}
    # An attention's keys (argument 1) and values (2) are either both in pages, or neither is.
    while True:
        reads = {(node, at) for name in layouts for _, node, at in uses[name].reads}
        alone = [n for n in layouts if any((r, 3 - at) not in reads for _, r, at in uses[n].reads)]
        if not alone:
            break
        layouts = {name: layout for name, layout in layouts.items() if name not in alone}
    rows: dict[tuple[Node, int, int], Node] = {}
    for name, layout in layouts.items():
        _rewrite(name, uses[name], layout, rows)


def _collect(rewriter: Rewriter, state: Node, new_state: Node, uses: _Uses) -> None:
    uses.placeholders.append((rewriter, state))
    versions, pending = {state}, [state]
    while pending:
        version = pending.pop()
        for user in version.users:
            kind, places = ops.kind(user), [i for i, a in enumerate(user.args) if a is version]
            is_carried = kind in ops.RESHAPES or kind in ("clone", "index_put")
            if is_carried and places == [0] and shapes.is_contiguous(shapes.value(user)):
                uses.updates += [(rewriter, user)] * (kind == "index_put")
                versions.add(user)
                pending.append(user)
            elif kind == filled_attention.KIND and set(places) <= {1, 2}:
                uses.reads += [(rewriter, user, at) for at in places]
            elif kind != "output":
                uses.has_others = True
    returned = [result for _, result in programs.outputs(rewriter.program) if result in versions]
    uses.has_others |= returned != [new_state]


def _layout_of(uses: _Uses) -> _Layout | None:
    layouts = set()
    for _, node, at in uses.reads:
        first, second, *_, width = shape = shapes.value(node.args[at]).shape  # type: ignore[arg-type]
        slots_first = len(shape) == 4
        heads, slots = (second, first) if slots_first else (first, second)
        layouts.add(_Layout(heads, slots, width, slots_first))
    if uses.has_others or len(layouts) != 1:
        return None
    (layout,) = layouts
    writes_slots = all(_slot_dim(update, layout) is not None for _, update in uses.updates)
    return layout if layout.page and writes_slots else None


def _slot_dim(update: Node, layout: _Layout) -> int | None:
    """The dimension along which the update writes whole slots, if it does."""
    args, shape = ops.arguments(update), shapes.value(update).shape
    *skipped, index = args["indices"]
    dim = len(skipped)
    if any(skipped) or not shapes.is_tensor(index) or shapes.value(index).dim() != 1:
        return None
    wanted = [*shape[:dim], shapes.value(index).shape[0], *shape[dim + 1 :]]
    fits = (
        regions.is_integer_index(shapes.value(index))
        and shapes.same_sizes(shapes.value(args["values"]).shape, wanted)
        and shape[dim] == layout.slots
        and math.prod(shape[:dim]) == (1 if layout.slots_first else layout.heads)
    )
    return dim if fits else None


def _rewrite(
    name: str, uses: _Uses, layout: _Layout, rows: dict[tuple[Node, int, int], Node]
) -> None:
    assert layout.page is not None
    paged = [layout.slots // layout.page, layout.heads, layout.page, layout.width]
    for rewriter, node, at in uses.reads:
        old = ops.nodes_in(node.args)[at]
        node.update_arg(at, rewriter.before(node).view(alias.before_copies(old), paged))
        rewriter.erase_unused(old)
    for rewriter, update in uses.updates:
        args, dim = ops.arguments(update), _slot_dim(update, layout)
        assert dim is not None
        index, build = args["indices"][dim], rewriter.before(update)
        if (key := (index, layout.heads, layout.page)) not in rows:
            rows[key] = _rows(rewriter.before(_after(index)), *key)
        order = [dim, *(other for other in range(shapes.value(update).dim()) if other != dim)]
        new = build(aten.reshape.default, build.permute(args["values"], order), [-1, layout.width])
        base = build.view(ops.first(update), [layout.slots * layout.heads, layout.width])
        updated = build(update.target, base, [rows[key]], new, args["accumulate"])
        whole = build.view(updated, shapes.value(update).shape)
        replaced = rewriter.replace(update, whole, "rewritten", _REASON)
        assert replaced
    for rewriter, node in uses.placeholders:
        rewriter.record.add(decision(node, "rewritten", _REASON, bytes=0))
        for table in (rewriter.program.state_dict, rewriter.program.constants):
            if name in table and values.bytes_of(table[name]).any():
                table[name] = _in_pages(table[name], layout, paged)


def _after(node: Node) -> Node:
    while node.next.op == "placeholder":
        node = node.next
    return node.next


def _rows(build: Builder, slots: Node, heads: int, page: int) -> Node:
    """The row of each head of each slot. A negative or too large slot gives a row that is, too."""
    slots = build.cast(slots, torch.int64)
    pages = build(aten.div.Scalar_mode, slots, page, rounding_mode="floor")
    starts = build(aten.add.Tensor, slots, build(aten.mul.Scalar, pages, (heads - 1) * page))
    steps = indexing.arange(build, heads, 0, page)
    table = build(aten.add.Tensor, build(aten.unsqueeze.default, starts, 1), steps)
    return build(aten.reshape.default, table, [-1])


def _in_pages(tensor: torch.Tensor, layout: _Layout, paged: list[int]) -> torch.Tensor:
    pages, heads, page, width = paged
    if layout.slots_first:
        arranged = tensor.reshape(pages, page, heads, width).transpose(1, 2)
    else:
        arranged = tensor.reshape(heads, pages, page, width).transpose(0, 1)
    return arranged.reshape(tensor.shape)
