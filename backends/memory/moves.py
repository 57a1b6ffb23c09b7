"""Recognises the instructions that only move whole runs of bytes."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.model import Move, Step, Value
from unclone.fx_passes.copies.regions import Region
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.facts import Copy


def find_moves(step: Step, operands: list[Value]) -> list[Move]:
    """`operands` are the step's tensor arguments, in order."""
    if (kept := outgraph.kept_copies(step.node)) is None:
        return _moves(step, operands)
    moves = _moves(step, operands) if operands[0].has_default_order else _by_address(step, operands)
    if moves:
        for position in kept:
            moves[position].required = "tiling keeps these rows for the next piece"
    return moves


def _by_address(step: Step, operands: list[Value]) -> list[Move]:
    """Tiling slices and joins channels-last tensors along their outermost dimension alone."""
    result, args = step.results[0], ops.arguments(step.node)
    if ops.kind(step.node) == "slice":
        start = result.nbytes // result.fake.shape[args["dim"]] * args["start"]
        moves = [Move(step, operands[0], result, result.nbytes, source_offset=start)]
    else:
        moves = _end_to_end(step, result, operands, joins=True)
    for move in moves:
        move.is_by_address = move.source.needs_address = move.target.needs_address = True
    return moves


def _moves(step: Step, operands: list[Value]) -> list[Move]:
    kind, way = ops.kind(step.node), ops.facts_of(step.node).copy
    if way is None or not operands or not step.results:
        return []
    if way is Copy.JOIN:
        return _pieces(step, step.results[0], operands, joins=True)
    if way is Copy.SPLIT:
        return _pieces(step, operands[0], step.results, joins=False)
    source, target = operands[-1 if kind in ("copy", "copy_") else 0], step.results[0]
    if source.fake.dtype != target.fake.dtype:
        return []
    if _keeps_all_bytes(step, source, target):
        sizes = _view_sizes(step, target)
        same_tensor = step.is_write_back or is_interchangeable(source, target)
        if sizes is not None or same_tensor or shapes.is_static(target.fake):
            return [Move(step, source, target, target.nbytes, view_sizes=sizes)]
    elif kind == "slice" and (cut := _leading_sizes(step, source, target)):
        whole = list(source.fake.shape)
        return [Move(step, source, target, target.nbytes, view_sizes=whole, cut_sizes=cut)]
    elif kind in ("slice", "select") and _is_plain(source) and _is_plain(target):
        region = Region.whole(source.fake.shape).through(step.node) if source.nbytes else None
        if region and region.is_contiguous() and not region.terms:
            offset = region.offset * source.fake.element_size()
            return [Move(step, source, target, target.nbytes, source_offset=offset)]
    return []


def is_interchangeable(a: Value, b: Value) -> bool:
    """Whether one runtime tensor can serve as both."""
    return (
        a.fake.dtype == b.fake.dtype
        and shapes.same_sizes(a.fake.shape, b.fake.shape)
        and tuple(a.spec.dim_order) == tuple(b.spec.dim_order)
    )


def _is_plain(value: Value) -> bool:
    return shapes.is_static(value.fake) and shapes.is_contiguous(value.fake)


def _keeps_all_bytes(step: Step, source: Value, target: Value) -> bool:
    way, old, new = ops.facts_of(step.node).copy, source.fake, target.fake
    if source.nbytes != target.nbytes:
        return False
    if way is Copy.SAME_SHAPE:
        return shapes.same_sizes(old.shape, new.shape) and shapes.same_layout(old, new)
    if not shapes.is_contiguous(old) or not shapes.is_contiguous(new):
        return False
    if way is Copy.PERMUTE:
        return shapes.moves_no_data(old.shape, ops.permutation(step.node))
    return way is Copy.RESHAPE or (
        ops.kind(step.node) in ("expand", "repeat") and shapes.equal(old.numel(), new.numel())
    )


def _leading_sizes(step: Step, source: Value, target: Value) -> list[Any] | None:
    """The target's sizes, if it is the source's first rows, up to all of them."""
    args, shape = ops.arguments(step.node), list(source.fake.shape)
    dim, end = args["dim"] % len(shape), args["end"]
    if not _is_plain(source) or not source.nbytes == target.nbytes > 0 or not isinstance(end, Node):
        return None
    is_leading = args["start"] in (None, 0) and args["step"] == 1 and math.prod(shape[:dim]) == 1
    ends_there = shapes.equal(target.fake.shape[dim], shapes.scalar(end))
    fits = is_leading and ends_there and shapes.is_contiguous(target.fake)
    return [*shape[:dim], end, *shape[dim + 1 :]] if fits else None


def _view_sizes(step: Step, target: Value) -> list[Any] | None:
    sizes = shapes.view_sizes(target.fake.shape)
    if sizes is None and ops.kind(step.node) == "view":
        return list(step.node.args[1])  # type: ignore[arg-type]
    return sizes


def _pieces(step: Step, whole: Value, pieces: list[Value], joins: bool) -> list[Move]:
    if not all(_is_plain(v) and v.fake.dtype == whole.fake.dtype for v in (whole, *pieces)):
        return []
    dim = ops.arguments(step.node)["dim"] % max(whole.fake.dim(), 1)
    is_outermost = math.prod(whole.fake.shape[:dim]) == 1
    return _end_to_end(step, whole, pieces, joins) if is_outermost and whole.nbytes else []


def _end_to_end(step: Step, whole: Value, pieces: list[Value], joins: bool) -> list[Move]:
    moves, offset = [], 0
    for piece in pieces:
        if joins:
            moves.append(Move(step, piece, whole, piece.nbytes, target_offset=offset))
        else:
            moves.append(Move(step, whole, piece, piece.nbytes, source_offset=offset))
        offset += piece.nbytes
    return moves
