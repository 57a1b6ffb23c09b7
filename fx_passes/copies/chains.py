"""Merges chains of views and of permutes, and turns a permute that moves no data into a view."""

from __future__ import annotations

from torch.fx import Node

from unclone.fx_passes.copies.clones import keep_as_clone, remove_copy
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.ANY, exact=True)
def merge_chains(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*ops.PERMUTES, *ops.RESHAPES):
        if rewriter.must_stay_whole(node):
            continue
        if ops.kind(node) in ops.PERMUTES:
            _merge_permutes(rewriter, node)
        else:
            _merge_views(rewriter, node, ops.first(node))


def _can_skip(rewriter: Rewriter, link: Node, kinds: frozenset[str]) -> bool:
    return (
        ops.kind(link) in kinds
        and not rewriter.must_stay_whole(link)
        and rewriter.stays_valid(ops.first(link), link)
        and rewriter.stays_valid(link, link)
    )


def _merge_permutes(rewriter: Rewriter, node: Node) -> None:
    source, order = ops.first(node), ops.permutation(node)
    if _can_skip(rewriter, source, ops.PERMUTES):
        inner = ops.permutation(source)
        source, order = ops.first(source), [inner[dim] for dim in order]
    if order == sorted(order):
        if not remove_copy(rewriter, node, source, "the permutes cancel") and rewriter.edge:
            keep_as_clone(rewriter, node, source, "the permutes cancel, leaving a clone")
    elif shapes.moves_no_data(shapes.value(source).shape, order):
        _merge_views(rewriter, node, source)
    elif source is not ops.first(node):
        _swap_in(rewriter, node, rewriter.before(node).permute(source, order), "two permutes merge")


def _merge_views(rewriter: Rewriter, node: Node, source: Node) -> None:
    """Make `node`, which holds `source`'s elements in order, one view of the chain's start."""
    if not shapes.is_contiguous(shapes.value(source)):
        return
    if _can_skip(rewriter, source, ops.RESHAPES):
        start = ops.first(source)
        source = start if shapes.is_contiguous(shapes.value(start)) else source
    shape = shapes.value(node).shape
    if shapes.same_sizes(shape, shapes.value(source).shape):
        remove_copy(rewriter, node, source, "the views cancel")
        return
    sizes = shapes.view_sizes(shape)
    if ops.kind(node) == "view":
        given = list(list(ops.arguments(node).values())[1])
        if source is ops.first(node) and (sizes is None or not ops.nodes_in(given)):
            return
        sizes = given if sizes is None else sizes
    elif not rewriter.edge and source is ops.first(node):
        return
    if sizes is None or rewriter.why_not_alias(node, source):
        return
    view = rewriter.before(node)(aten.reshape.default, source, sizes)
    _swap_in(rewriter, node, view, "one view does the same")


def _swap_in(rewriter: Rewriter, node: Node, new: Node, reason: str) -> None:
    if rewriter.why_not_alias(node, new):
        rewriter.erase_unused(new)
    else:
        rewriter.replace(node, new, "rewritten", reason)
