"""Keeps broadcast values small when their consumers broadcast anyway."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from unclone.fx_passes.copies.identities import repeated_operand
from unclone.fx_passes.core import builder, ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

FILLS = {
    **dict.fromkeys(("full", "full_like", "new_full"), None),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
# Their result is an operand broadcast, when the other one is neutral.
_NEUTRAL = ops.BROADCASTING | {"copy"}


def fill_of(node: Node) -> Any:
    """The value with which one of `FILLS` fills its result."""
    fill = FILLS[ops.kind(node)]
    return ops.arguments(node)["fill_value"] if fill is None else fill


def _repeats_unit_dims(node: Node) -> bool:
    small, large = shapes.value(ops.first(node)).shape, shapes.value(node).shape
    pairs = zip(reversed(small), reversed(large), strict=False)
    return all(shapes.equal(a, 1) or shapes.equal(a, b) for a, b in pairs)


def broadcast_source(rewriter: Rewriter, node: Node) -> Node:
    """The smallest existing value that broadcasts to `node`, or `node` itself."""
    while True:
        source = None
        if ops.kind(node) in ("expand", "clone"):
            source = ops.first(node)
        elif ops.kind(node) == "repeat":
            source = ops.first(node) if _repeats_unit_dims(node) else None
        elif ops.kind(node) in _NEUTRAL:
            source = repeated_operand(node, rewriter.known)
        if source is None or not all(rewriter.stays_valid(n, node) for n in (source, node)):
            return node
        node = source


def _compact(rewriter: Rewriter, operand: Node, user: Node) -> Node:
    """A smaller value for `operand`, of the same rank so that type promotion is unchanged."""
    if not shapes.is_tensor(operand) or shapes.equal(shapes.value(operand).numel(), 1):
        return operand
    tensor, build = shapes.value(operand), rewriter.before(user)
    source = broadcast_source(rewriter, operand)
    if ops.kind(source) in FILLS and rewriter.stays_valid(source, source):
        return build.full([1] * tensor.dim(), fill_of(source), tensor.dtype)
    small = shapes.value(source)
    if shapes.equal(small.numel(), tensor.numel()) or not shapes.is_contiguous(small):
        return operand
    return build.with_rank(source, tensor.dim()) if small.dim() == 0 else source


@rule(Dialect.EDGE, exact=True)
def spell_out_copies(rewriter: Rewriter) -> None:
    """`copy` casts and broadcasts its source, and needs its target for the shape alone."""
    for node in rewriter.calls("copy"):
        source, result = ops.arguments(node)["src"], shapes.value(node)
        if not shapes.is_contiguous(result) or not shapes.is_contiguous(shapes.value(source)):
            continue
        if not shapes.is_static(result) or shapes.value(source).dim() > result.dim():
            continue
        build = rewriter.before(node)
        new = build.expand(build.cast(source, result.dtype), result.shape)
        if new is not source:
            rewriter.replace(node, new, "rewritten", "it does not need to read its target")


@rule(Dialect.ANY, exact=True)
def remove_broadcasts(rewriter: Rewriter) -> None:
    for node in rewriter.calls(*ops.BROADCASTING):
        if not shapes.is_tensor(node) or ops.written(node) or ops.schema(node) is None:
            continue
        if ops.arguments(node).get("alpha", 1) != 1:
            continue
        # Portable kernels broadcast correctly in the default dim order only.
        if shapes.is_contiguous(shapes.value(node)):
            for operand in node.all_input_nodes:
                _shrink_operand(rewriter, node, operand)


def _shrink_operand(rewriter: Rewriter, node: Node, operand: Node) -> None:
    compact = _compact(rewriter, operand, node)
    if compact is operand:
        return
    old = shapes.value(node)
    new = builder.evaluate(node, lambda n: (compact if n is operand else n).meta["val"])
    fits = new.dtype == old.dtype and shapes.same_sizes(new.shape, old.shape)
    if fits and shapes.is_contiguous(new):
        rewriter.rewire(node, operand, compact)
        if not operand.users:
            rewriter.note(operand, "removed", "its consumers broadcast anyway", compact)
    rewriter.erase_unused(operand)
    rewriter.erase_unused(compact)
