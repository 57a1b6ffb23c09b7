"""Proves from a mask's computation that each query sees one run of slots, and finds its ends."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from unclone.fx_passes.copies import indexing, regions
from unclone.fx_passes.copies.broadcasts import FILLS, broadcast_source, fill_of
from unclone.fx_passes.core import alias, ops, shapes, values
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter

# `a OP b` as `sign * (a - b) + constant <= 0`.
_COMPARISONS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}
_ROW_PICKERS = ("index", "index_select", "slice", "narrow", "embedding")


@dataclass(frozen=True)
class _Sum:
    """`slot` times the slot's number, plus `constant`, plus signed values that vary by row only."""

    slot: int = 0
    constant: int = 0
    rows: tuple[tuple[int, Node], ...] = ()

    def __add__(self, other: _Sum) -> _Sum:
        return _Sum(self.slot + other.slot, self.constant + other.constant, self.rows + other.rows)

    def times(self, sign: int) -> _Sum:
        return _Sum(
            sign * self.slot, sign * self.constant, tuple((sign * s, n) for s, n in self.rows)
        )


@dataclass(frozen=True)
class Visible:
    """Each query's first and last slot, as int64. They may lie outside the cache, or cross."""

    last: Node
    first: Node | None
    # The most slots that a query sees, or 0 if that is not known.
    window: int


def visible_slots(rewriter: Rewriter, build: Builder, mask: Node, slots: int) -> Visible | None:
    """None unless the mask is true, or zero, on that run and false, or -inf, everywhere else."""
    reader = _MaskReader(rewriter, build, slots)
    limits = reader.limits(mask, opens=True)
    highs = [limit.times(-1) for limit in limits or () if limit.slot == 1]
    lows = [limit for limit in limits or () if limit.slot == -1]
    if not highs:
        return None
    alike = (pair for pair in itertools.product(highs, lows) if len({*map(_sources, pair)}) == 1)
    widths = [high.constant - low.constant + 1 for high, low in alike]
    return Visible(
        _tightest(build, highs, aten.minimum.default),
        _tightest(build, lows, aten.maximum.default) if lows else None,
        max(min([*widths, *reader.table_widths], default=0), 0),
    )


def _sources(terms: _Sum) -> tuple[tuple[int, Node], ...]:
    """A mask may write `positions[:, None]` anew for each of its two ends."""
    return tuple((sign, alias.before_copies(node)) for sign, node in terms.rows)


def _tightest(build: Builder, bounds: list[_Sum], choose: object) -> Node:
    result = _total(build, bounds[0])
    for bound in bounds[1:]:
        result = build(choose, result, _total(build, bound))
    return result


def _total(build: Builder, terms: _Sum) -> Node:
    total = build.full([1], terms.constant, torch.int64) if terms.constant else None
    for sign, node in terms.rows:
        term = build.cast(indexing.as_index(build, node), torch.int64)
        term = term if sign > 0 else build(aten.neg.default, term)
        total = term if total is None else build(aten.add.Tensor, total, term)
    return total or build.full([1], 0, torch.int64)


def _keeps_rows_and_slots(node: Node) -> bool:
    """A reshape that only adds or drops leading dimensions of size 1."""
    if ops.kind(node) not in ops.RESHAPES:
        return False
    old, new = ((1, 1, *shapes.value(n).shape)[-2:] for n in (ops.first(node), node))
    return shapes.same_sizes(old, new)


class _MaskReader:
    def __init__(self, rewriter: Rewriter, build: Builder, slots: int) -> None:
        self._rewriter, self._build, self._slots = rewriter, build, slots
        self.table_widths: list[int] = []

    def limits(self, mask: Node, opens: bool) -> list[_Sum] | None:
        """Sums that are all at most 0 exactly where the mask is open, or with `opens` off, shut."""
        mask = broadcast_source(self._rewriter, mask)
        kind, tensor = ops.kind(mask), shapes.value(mask)
        if not self._is_stable(mask) or not all(shapes.equal(n, 1) for n in tensor.shape[:-2]):
            return None
        if _keeps_rows_and_slots(mask):
            return self.limits(ops.first(mask), opens)
        if kind in _ROW_PICKERS:
            return self._from_table(mask, opens)
        if tensor.dtype != torch.bool:
            return self._of_bias(mask) if opens else None
        if kind in ("logical_not", "bitwise_not"):
            return self._of_flags([ops.first(mask)], not opens)
        if kind in (("logical_and", "bitwise_and") if opens else ("logical_or", "bitwise_or")):
            return self._of_flags(list(mask.args), opens)
        if kind not in _COMPARISONS:
            return None
        left, right = map(self._sum, mask.args)
        if left is None or right is None:
            return None
        sign, constant = _COMPARISONS[kind]
        limit = (left + right.times(-1)).times(sign) + _Sum(constant=constant)
        limit = limit if opens else limit.times(-1) + _Sum(constant=1)
        return [limit] if abs(limit.slot) == 1 else None

    def _is_stable(self, node: Node) -> bool:
        return all(self._rewriter.stays_valid(n, n) for n in (node, *node.all_input_nodes))

    def _of_flags(self, operands: list, opens: bool) -> list[_Sum] | None:
        found: list[_Sum] = []
        for operand in operands:
            is_flag = shapes.is_tensor(operand) and shapes.value(operand).dtype == torch.bool
            if is_flag and self._number(operand) == opens:
                continue
            if not is_flag or (limits := self.limits(operand, opens)) is None:
                return None
            found += limits
        return found

    def _of_bias(self, bias: Node) -> list[_Sum] | None:
        if ops.kind(bias) == "where":
            flags, if_set, otherwise = bias.args
        elif ops.kind(bias) == "masked_fill":
            otherwise, flags, if_set = bias.args
        else:
            return None
        sides = self._number(if_set), self._number(otherwise)
        if sides not in ((0, -torch.inf), (-torch.inf, 0)):
            return None
        return self._of_flags([flags], sides[0] == 0)

    def _number(self, operand: object) -> float | None:
        if isinstance(operand, Node):
            operand = broadcast_source(self._rewriter, operand)
            if ops.kind(operand) in FILLS:
                operand = fill_of(operand)
        known = self._rewriter.known.peek(operand)
        is_uniform = known is not None and known.numel() and known.min() == known.max()
        return known.max().item() if known is not None and is_uniform else None

    def _sum(self, operand: object) -> _Sum | None:
        if not isinstance(operand, Node):
            return _Sum(constant=operand) if type(operand) is int else None
        if not shapes.is_tensor(operand):
            is_size = isinstance(shapes.scalar(operand), torch.SymInt)
            return _Sum(rows=((1, operand),)) if is_size else None
        operand = broadcast_source(self._rewriter, operand)
        tensor, kind = shapes.value(operand), ops.kind(operand)
        if not regions.is_integer_index(tensor) or not self._is_stable(operand):
            return None
        if kind in ("add", "sub") and ops.arguments(operand)["alpha"] == 1:
            left, right = map(self._sum, operand.args[:2])
            if left and right and (left.slot or right.slot or not right.rows):
                return left + right.times(1 if kind == "add" else -1)
        if not tensor.dim() or shapes.equal(tensor.shape[-1], 1):
            return _Sum(rows=((1, operand),))
        return self._ramp(operand)

    def _ramp(self, node: Node) -> _Sum | None:
        known = self._rewriter.known.peek(node)
        if known is None or not known.numel() == known.shape[-1] == self._slots:
            return None
        offsets = set((known.flatten() - torch.arange(self._slots)).tolist())
        return _Sum(slot=1, constant=offsets.pop()) if len(offsets) == 1 else None

    def _from_table(self, picked: Node, opens: bool) -> list[_Sum] | None:
        """For rows of a stored mask: store each row's first and last slot, and pick from those."""
        table, known = ops.first(picked), self._rewriter.known
        if table not in known or not _picks_whole_rows(picked):
            return None
        flags = _open_flags(known.compute(table), opens)
        if flags is None or flags.shape[-1] != self._slots:
            return None
        first, count = flags.byte().argmax(-1, keepdim=True), flags.sum(-1, keepdim=True)
        slots = torch.arange(self._slots)
        if not torch.equal(flags, (slots >= first) & (slots < first + count)):
            return None
        self.table_widths.append(int(count.max()))

        def rows_of(ends: Tensor) -> Node:
            stored = self._rewriter.add_constant(f"c_ends_{values.digest(ends)}", ends, table)
            return self._build(picked.target, stored, *picked.args[1:], **picked.kwargs)

        limits = [_Sum(1, 0, ((-1, rows_of(first + count - 1)),))]
        return limits + [_Sum(-1, 0, ((1, rows_of(first)),))] if first.any() else limits


def _picks_whole_rows(node: Node) -> bool:
    args, rank = ops.arguments(node), shapes.value(ops.first(node)).dim()
    if ops.kind(node) == "index":
        given = [index for index in args["indices"] if index is not None]
        are_positions = all(regions.is_integer_index(shapes.value(index)) for index in given)
        return are_positions and len(args["indices"]) < rank
    return ops.kind(node) == "embedding" or args["dim"] % rank != rank - 1


def _open_flags(table: Tensor, opens: bool) -> Tensor | None:
    if table.dtype == torch.bool:
        return table if opens else ~table
    is_plain = opens and bool(((table == 0) | (table == -torch.inf)).all())
    return table == 0 if is_plain else None
