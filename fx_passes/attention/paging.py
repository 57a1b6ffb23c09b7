"""Stores a cache in pages of slots, each with all heads, so that its filled part is one run.

With 2 heads (a, b), 4 slots and pages of 2 slots, its rows are reordered like this:

    by head   a0 a1 a2 a3 b0 b1 b2 b3    the first two slots lie in two places
    in pages  a0 a1 b0 b1 a2 a3 b2 b3    they are the first page, which needs no copy to read

Every use of the cache, in every method, is written anew. So a buffer can also get a narrower dtype
here, or fewer slots. An input keeps its shape and dtype, and only the order of its rows changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.attention import rolling
from unclone.fx_passes.attention.cache_rounding import narrowed
from unclone.fx_passes.attention.cache_storage import CacheOptions, Layout, PagedCache
from unclone.fx_passes.attention.cache_uses import (
    FoundCache,
    Use,
    find_caches,
    slot_dim,
    why_fixed,
    written_slots,
)
from unclone.fx_passes.conditions import preconditions
from unclone.fx_passes.copies import indexing
from unclone.fx_passes.copies.broadcasts import FILLS, fill_of
from unclone.fx_passes.core import alias, builder, compat, ops, origin, programs, shapes, values
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.rewriter import Rewriter, decision

_REASON = "its slots are stored in pages, so that attention reads the filled ones where they lie"
# From the keys or values among an attention's arguments to their scales.
_TO_SCALES = 6
_FITS_FLOAT16 = preconditions.Precondition("its keys and values fit in a float16 cache")


def page_caches(
    rewriters: Mapping[str, Rewriter], options: CacheOptions, inputs: Mapping[str, Collection[str]]
) -> list[PagedCache]:
    """`rewriters` are those of all methods. Each method's `inputs` may be paged like its state."""
    is_asked = bool(options.dtype or options.is_callers)
    groups, reasons = find_caches(rewriters, inputs, any_length=is_asked)
    if is_asked or options.rolls:
        for cache, reason in reasons.items():
            _note(cache, "declined", f"it is stored as the model has it: {reason}")
    kept: dict[FoundCache, int] = {}
    dtypes: dict[FoundCache, torch.dtype | None] = {}
    for group in groups:
        count = rolling.slots_to_keep(group) if options.rolls else group[0].layout.slots
        obstacle = why_fixed(group) if options.dtype else None
        for cache in group:
            kept[cache] = cache.layout.slots if isinstance(count, str) else count
            dtypes[cache] = None if obstacle else options.dtype
            if isinstance(count, str):
                _note(cache, "declined", f"it keeps all its slots: {count}")
            if obstacle:
                _note(cache, "declined", f"it keeps its dtype: {obstacle}")
    tables = _tables_of(kept)
    pager = _Pager(_guard_rolling_caches(kept, tables))
    return [pager.rewrite(one, slots, dtypes[one], tables.get(one)) for one, slots in kept.items()]


def _note(cache: FoundCache, action: str, reason: str) -> None:
    for use in cache.uses:
        use.rewriter.record.add(decision(use.state, action, reason, bytes=0))


def _tables_of(kept: Mapping[FoundCache, int]) -> dict[FoundCache, str]:
    """The name of each rolling cache's table of positions."""
    names: dict[object, str] = {}
    return {
        cache: names.setdefault(
            (cache.layout.slots, slots, *map(rolling.history, cache.uses)),
            f"{cache.name}_unclone_positions",
        )
        for cache, slots in kept.items()
        if slots < cache.layout.slots
    }


def _guard_rolling_caches(
    kept: Mapping[FoundCache, int], tables: Mapping[FoundCache, str]
) -> dict[Use, dict[Node, Node]]:
    rings: dict[str, dict[str, rolling.Ring]] = defaultdict(dict)
    for cache, table in tables.items():
        _note(cache, "rewritten", rolling.REASON)
        for use in cache.uses:
            rings[use.method][table] = rolling.Ring(use, cache.layout.slots, kept[cache])
    places = {method: rolling.guard(own) for method, own in rings.items()}
    return {use: places[use.method][table] for cache, table in tables.items() for use in cache.uses}


class _Pager:
    """Builds once what several caches of a method have in common."""

    def __init__(self, rolled_slots: Mapping[Use, Mapping[Node, Node]]) -> None:
        self._rolled_slots = rolled_slots
        self._rows: dict[tuple[Node, int, int], Node] = {}
        self._zeros: dict[tuple[Node, int, torch.dtype], Node] = {}

    def rewrite(
        self, cache: FoundCache, kept: int, dtype: torch.dtype | None, table: str | None
    ) -> PagedCache:
        own_dtype = shapes.value(cache.uses[0].state).dtype
        if dtype and dtype.itemsize >= own_dtype.itemsize:
            dtype = None
        names = cache.name, *[f"{cache.name}_unclone_scales"] * (dtype == torch.int8)
        reads = ((use.method, origin.of(n).node, at) for use in cache.uses for n, at in use.reads)
        rounded_for = tuple(reads) if dtype else ()
        _note(cache, "rewritten", _REASON)
        for use in cache.uses:
            states = (
                [use.state] if cache.is_input else _store(use, names, cache.layout, kept, dtype)
            )
            self._rewrite_use(use, states, cache.layout, kept, dtype)
        stored_as = dtype or own_dtype
        return PagedCache(
            cache.name, cache.is_input, cache.layout, stored_as, kept, names, table, rounded_for
        )

    def _rewrite_use(
        self, use: Use, states: list[Node], layout: Layout, kept: int, dtype: torch.dtype | None
    ) -> None:
        rewriter = use.rewriter
        old = sorted(version for version in use.versions if version is not use.state)
        # Each version as one tensor for each of `states`, in any shape.
        parts = {use.state: states}
        for version in old:
            build, source = rewriter.before(version), parts[ops.first(version)]
            if ops.kind(version) == "index_put":
                rows = self._written_rows(use, version, layout)
                written = self._written_values(rewriter, version, rows, layout, dtype)
                accumulates = ops.arguments(version)["accumulate"]
                parts[version] = [
                    part if new is None else _put(build, part, rows, new, accumulates)
                    for part, new in zip(source, written, strict=True)
                ]
                rewriter.note(version, "rewritten", _REASON, parts[version][-1])
            elif ops.kind(version) == "clone":
                parts[version] = [build(aten.clone.default, part) for part in source]
            else:
                parts[version] = source
        for node, at in use.reads:
            build = rewriter.before(node)
            source = parts[alias.before_copies(node.args[at])]  # type: ignore[arg-type]
            for place, part, shape in zip(
                (at, at + _TO_SCALES), source, _shapes(layout, kept), strict=False
            ):
                node.update_arg(place, build.view(part, shape))
        for state, part in zip(states, parts[use.new_state], strict=True):
            build = rewriter.before(use.new_state)
            # The new value of state must be a tensor of its own, even where nothing changes.
            part = build(aten.clone.default, part) if part is state else part
            part = build.view(part, shapes.value(state).shape)
            programs.write_back(rewriter.program, state, part)
        for version in reversed(old):
            rewriter.graph.erase_node(version)

    def _written_rows(self, use: Use, update: Node, layout: Layout) -> Node:
        slots = written_slots(update)
        slots = self._rolled_slots[use][slots] if use in self._rolled_slots else slots
        if (key := (slots, layout.heads, layout.page)) not in self._rows:
            self._rows[key] = _rows(use.rewriter.after(slots), *key)
        return self._rows[key]

    def _written_values(
        self,
        rewriter: Rewriter,
        update: Node,
        rows: Node,
        layout: Layout,
        dtype: torch.dtype | None,
    ) -> list[Node | None]:
        """What the update writes to the rows and to their scales, or None to leave one as it is."""
        given, dim = ops.arguments(update)["values"], slot_dim(update, layout)
        source = alias.before(given, {*ops.RESHAPES, "permute", "clone"})
        if dtype and ops.kind(source) in FILLS and fill_of(source) == 0:
            if dtype == torch.int8:
                # A scale of zero makes any integers zeros.
                return [None, self._zeros_for(rewriter, rows, 1, torch.float32)]
            return [self._zeros_for(rewriter, rows, layout.width, dtype)]
        assert dim is not None
        build = rewriter.before(update)
        order = [dim, *(other for other in range(shapes.value(update).dim()) if other != dim)]
        new = build(aten.reshape.default, build.permute(given, order), [-1, layout.width])
        parts = build.trace(narrowed, new, dtype) if dtype else [new]
        if dtype == torch.float16:
            fits = build.trace(lambda rows: rows.isinf().any().logical_not(), parts[0])
            preconditions.require(build, fits, _FITS_FLOAT16)
        return parts

    def _zeros_for(self, rewriter: Rewriter, rows: Node, width: int, dtype: torch.dtype) -> Node:
        if (key := (rows, width, dtype)) not in self._zeros:
            build = rewriter.after(rows)
            self._zeros[key] = build.full([build.size(rows, 0), width], 0, dtype)
        return self._zeros[key]


def _store(
    use: Use, names: tuple[str, ...], layout: Layout, kept: int, dtype: torch.dtype | None
) -> list[Node]:
    """Give the buffer its new shape, dtype and first value, and add one for its scales."""
    program, (paged, of_scales) = use.rewriter.program, _shapes(layout, kept)
    table = programs.holder(program, names[0])
    first = table[names[0]].detach()
    with compat.unset_fake_temporarily():
        if values.bytes_of(first).any():
            rows = layout.in_pages(first)[: paged[0]].view(-1, layout.width)
            parts = narrowed(rows, dtype) if dtype else [rows.clone()]
            parts = list(map(Tensor.view, parts, (paged, of_scales)))
            if (parts[0].isinf().flatten() & rows.isfinite().flatten()).any():
                raise UncloneError(f"The first values of {names[0]!r} do not fit in {dtype}.")
        elif dtype or kept < layout.slots:
            parts = [first.new_zeros(paged, dtype=dtype), torch.zeros(of_scales)]
        else:
            parts = [first.reshape(paged)]
    table[names[0]] = parts[0]
    use.state.meta["val"] = builder.fake_of(parts[0], use.state)
    use.state.meta.pop(compat.TENSOR_META, None)
    scales = zip(names[1:], parts[1:], strict=False)
    return [use.state, *(use.rewriter.add_state(name, part, use.state) for name, part in scales)]


def _shapes(layout: Layout, kept: int) -> tuple[list[int], list[int]]:
    """Of the rows, and of their scales."""
    pages, heads, page, _ = paged = layout.paged(kept)
    return paged, [pages, heads, 1, page]


def _put(build: Builder, part: Node, rows: Node, new: Node, accumulates: bool) -> Node:
    width = shapes.value(new).shape[1]
    base = build.view(part, [shapes.value(part).numel() // width, width])
    return build(aten.index_put.default, base, [rows], new, accumulates)


def _rows(build: Builder, slots: Node, heads: int, page: int) -> Node:
    """The row of each head of each slot. A negative or too large slot gives a row that is, too."""
    slots = build.cast(slots, torch.int64)
    starts = build.trace(lambda slots: slots + slots // page * ((heads - 1) * page), slots)
    steps = indexing.arange(build, heads, 0, page)
    return build.trace(lambda starts, steps: (starts[:, None] + steps).reshape(-1), starts, steps)
