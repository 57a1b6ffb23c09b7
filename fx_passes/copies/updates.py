"""Makes a partial update cost what it changes.

Functionalization writes `x[i, j] = v` as scatters nested inside one another, and decomposition
turns each into a pass over the whole tensor. Here a nest becomes one `index_put` that the planner
can run in place, and a chain of views that reads from an updated tensor becomes one small read.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from unclone.fx_passes.copies import indexing, regions
from unclone.fx_passes.copies.regions import Region
from unclone.fx_passes.core import alias, facts, ops, shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten
from unclone.fx_passes.core.facts import Copy
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.size_bounds import is_at_least

_VIEW_SCATTERS = facts.copying(Copy.SCATTER_AT_VIEW)
_INDEX_SCATTERS = facts.copying(Copy.SCATTER_AT_INDEX)
_PARTS_OF_A_NEST = _VIEW_SCATTERS | _INDEX_SCATTERS | ops.STRIDED_VIEWS
_REASON = "an update that touches only what it changes"


@dataclass(frozen=True)
class _Patch:
    """A value that is the part `view` of `root`, once `scatter`'s values are put at `region`."""

    root: Node
    view: Region
    region: Region
    scatter: Node
    nested: bool = False


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def rewrite_updates(rewriter: Rewriter) -> None:
    _drop_unchanged(rewriter)
    patches = _find_patches(rewriter)
    updated = {patch.root for patch in patches.values()}
    # Outermost first: the scatters inside a nest are then left without users.
    for node in reversed(list(rewriter.calls(*_PARTS_OF_A_NEST))):
        if node.users and (new := _rewrite(rewriter, node, patches.get(node))):
            rewriter.replace(node, new, "rewritten", _REASON)
    updated.update(rewriter.calls("index_put"))
    for node in reversed(list(rewriter.calls(*ops.STRIDED_VIEWS, "index"))):
        if node.users and updated:
            _narrow_read(rewriter, node, updated)


def _target(scatter: Node, view: Region) -> Region | None:
    """The region that `scatter` writes when its base is `view`."""
    args, kind = ops.arguments(scatter), ops.kind(scatter)
    if not view.sizes:
        return None
    if kind == "select_scatter":
        return view.select(args["dim"], args["index"])
    if kind == "slice_scatter":
        return view.slice(args["dim"], args["start"], args["end"], args["step"])
    if kind == "diagonal_scatter":
        return view.diagonal(args["offset"], args["dim1"], args["dim2"])
    if kind == "index_put":
        return view.index(args["indices"])
    index = args["index"]
    return view.index([None] * (args["dim"] % len(view.sizes)) + [index])


def _through_copies(node: Node) -> Node:
    """The source of a `copy` that neither casts nor broadcasts."""
    while ops.kind(node) == "copy":
        source = ops.arguments(node)["src"]
        if not shapes.is_tensor(source):
            break
        old, new = shapes.value(source), shapes.value(node)
        if old.dtype != new.dtype or not shapes.same_sizes(old.shape, new.shape):
            break
        node = source
    return node


def _drop_unchanged(rewriter: Rewriter) -> None:
    """`x[i] += v` ends by assigning `x[i]` to itself."""
    unchanged: dict[Node, Node] = {}
    for scatter in rewriter.calls(*_VIEW_SCATTERS):
        base, source = ops.first(scatter), _through_copies(ops.arguments(scatter)["src"])
        here, there = regions.locate(base), regions.locate(unchanged.get(source, source))
        target = _target(scatter, here[1]) if here else None
        if here and there and target and here[0] is there[0] and target.picks_same_as(there[1]):
            unchanged[scatter] = base
    for scatter in reversed(unchanged):
        if scatter.users:
            rewriter.forward(scatter, ops.first(scatter), "it writes back what is already there")


def _find_patches(rewriter: Rewriter) -> dict[Node, _Patch]:
    patches: dict[Node, _Patch] = {}
    for node in rewriter.calls(*_PARTS_OF_A_NEST):
        if ops.kind(node) in ops.STRIDED_VIEWS:
            patch = patches.get(ops.first(node))
            view = patch.view.through(node) if patch else None
            if patch and view and view.numel == patch.view.numel:
                patches[node] = replace(patch, view=view)
            continue
        located = regions.locate(ops.first(node))
        target = _target(node, located[1]) if located else None
        if not located or not target or not target.numel:
            continue
        root, view = located
        inner = None
        if ops.kind(node) in _VIEW_SCATTERS:
            inner = patches.get(_through_copies(ops.arguments(node)["src"]))
        if inner and inner.root is root and inner.view.picks_same_as(target):
            patches[node] = replace(inner, view=view, nested=True)
        else:
            patches[node] = _Patch(root, view, target, node)
    return patches


def _rewrite(rewriter: Rewriter, node: Node, patch: _Patch | None) -> Node | None:
    build = rewriter.before(node)
    is_scatter = ops.kind(node) not in ops.STRIDED_VIEWS
    if patch and not rewriter.stays_valid(patch.root, patch.root):
        return None
    spans_root = patch is not None and _is_whole(patch.view, patch.root)
    if is_scatter and not (patch and patch.nested and spans_root):
        return _on_its_own(build, node)
    # A view only needs rewriting where it undoes a permute under the scatter.
    undoes_permute = not shapes.is_contiguous(shapes.value(ops.first(node)))
    if patch is None or not spans_root or not (is_scatter or undoes_permute):
        return None
    values = _values(build, patch.scatter, patch.region.sizes)
    updated = indexing.write(build, patch.root, patch.region, values, _accumulates(patch.scatter))
    return build.laid_out_like(build.view(updated, patch.view.sizes), node)


def _is_whole(view: Region, root: Node) -> bool:
    return view.is_contiguous() and view.numel == shapes.value(root).numel()


def _on_its_own(build: Builder, scatter: Node) -> Node | None:
    """A scatter that is no part of a nest. The kernel needs its base contiguous."""
    base, tensor = build.contiguous(ops.first(scatter)), shapes.value(scatter)
    updated = _along_one_dim(build, scatter, base)
    if updated is None and shapes.is_static(tensor) and tensor.numel():
        region = _target(scatter, Region.whole(tensor.shape))
        if region is not None and region.numel:
            values = _values(build, scatter, region.sizes)
            updated = indexing.write(build, base, region, values, _accumulates(scatter))
    return updated and build.laid_out_like(updated, scatter)


def _accumulates(scatter: Node) -> bool:
    return ops.kind(scatter) == "index_add" or bool(ops.arguments(scatter).get("accumulate"))


def _values(build: Builder, scatter: Node, sizes: Any) -> Node:
    """What `scatter` writes, in its base's dtype and in the shape of the region."""
    args, dtype = ops.arguments(scatter), shapes.value(scatter).dtype
    values = next(args[name] for name in ("src", "values", "source", "value") if name in args)
    # These read their first operand for its shape alone.
    while shapes.is_tensor(values) and ops.kind(values) in ("copy", "fill"):
        if shapes.value(values).dtype != dtype:
            break
        values = values.args[1]
    if not shapes.is_tensor(values):
        return build.full(sizes, values, dtype)
    if ops.kind(scatter) in ("index_copy", "index_add") and not shapes.value(args["index"]).dim():
        values = build.view(values, sizes)
    values = build.cast(values, dtype)
    if args.get("alpha", 1) != 1:
        values = build(aten.mul.Scalar, values, args["alpha"])
    return build.expand(build.with_rank(values, len(sizes)), sizes)


def _slice_start(start: Any, size: shapes.Size) -> Extent | None:
    if start is None:
        return 0
    if isinstance(start, int) and isinstance(size, int):
        return range(size)[start:].start
    return start if is_at_least(shapes.scalar(start), 0) else None


def _along_one_dim(build: Builder, scatter: Node, base: Node) -> Node | None:
    """A scatter with one index needs no view of its base, so its shape may be dynamic."""
    args, kind = ops.arguments(scatter), ops.kind(scatter)
    shape = shapes.value(base).shape
    if kind == "diagonal_scatter" or not shape:
        return None
    if kind == "index_put":
        given = [(dim, index) for dim, index in enumerate(args["indices"]) if index is not None]
        if len(given) != 1:
            return None
        dim, index = given[0]
    else:
        dim, index = args["dim"] % len(shape), args.get("index")

    if kind == "slice_scatter":
        start = _slice_start(args["start"], shape[dim])
        count = shapes.value(args["src"]).shape[dim]
        if start is None or not isinstance(args["step"], int) or shapes.equal(count, 0):
            return None
        picked = [build.size(args["src"], dim)]
        index = indexing.arange(build, picked[0], start, args["step"])
    elif kind == "select_scatter":
        if isinstance(index, int):
            index = index % shape[dim] if isinstance(shape[dim], int) else index
        picked = []
    elif regions.is_integer_index(shapes.value(index)):
        picked = build.sizes(index)
    else:
        return None

    if isinstance(index, Node):
        index = regions.index_source(index)
    index = indexing.as_index(build, index)
    sizes = build.sizes(base)
    values = _values(build, scatter, [*sizes[:dim], *picked, *sizes[dim + 1 :]])
    values = build.view(values, [*sizes[:dim], build.size(index, 0), *sizes[dim + 1 :]])
    return indexing.put(build, base, dim, index, values, _accumulates(scatter))


def _narrow_read(rewriter: Rewriter, node: Node, updated: set[Node]) -> None:
    """Edge copies at every view of a chain, so `x[i, j]` would cost a row, and `x.t()[i]` all."""
    operand = ops.first(node)
    located = regions.locate(operand)
    if located is None or not shapes.is_static(shapes.value(node)):
        return
    root, view = located
    if alias.before(root, ["clone"]) not in updated or not rewriter.stays_valid(root, root):
        return
    if ops.kind(node) == "index":
        region = view.index(ops.arguments(node)["indices"])
    else:
        region = view.through(node)
    if region is None or _is_whole(view, root) or not 0 < region.numel < view.numel:
        return
    if ops.aliased(node) and not rewriter.stays_valid(node, node):
        return
    build = rewriter.before(node)
    part = build.laid_out_like(indexing.read(build, root, region), node)
    rewriter.replace(node, part, "rewritten", "one read of only what is needed")
