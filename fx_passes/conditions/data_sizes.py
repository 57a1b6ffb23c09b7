"""Gives each size that depends on data a bound, since memory is planned for the largest call.

The bound comes from the operator that makes the size, from the values that `.item()` can read, or
from the user. The file checks it like any `torch._check`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from unclone.fx_passes.conditions import value_ranges
from unclone.fx_passes.conditions.value_ranges import Range, count_of
from unclone.fx_passes.core import builder, compat, ops, origin, programs, shapes, size_bounds
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.operator_refusal import as_lines
from unclone.fx_passes.core.reachability import reachable

# One bound for all sizes that have none, or bounds by the names of the nodes that make them.
Limits = int | Mapping[str, int] | None

# No result of these has more rows than the first operand has elements.
_SELECTING = """nonzero nonzero_numpy argwhere where masked_select _unique2 unique_consecutive
    unique_dim""".split()
# Export gives these a new size or offset if it cannot tell the sign of an index.
_CUTTING = ("slice", "narrow", "select")
_SUPPRESSING = ("torchvision::nms", "unclone::nms")


class DataSize(NamedTuple):
    node: Node
    # How to get from the node's result to the size, and what tracing knows of that.
    path: Any
    value: Any

    def __str__(self) -> str:
        return f"{self.name}, from {origin.describe(self.node)}"

    @property
    def name(self) -> str:
        return origin.of(self.node).node


class Limit(NamedTuple):
    """A bound that the program does not imply, so that a valid call may pass it."""

    size: DataSize
    most: int


def require_valid(limits: Any, methods: Mapping[str, ExportedProgram]) -> None:
    by_name = limits if isinstance(limits, Mapping) else {} if limits is None else {None: limits}
    names = {size.name: size for method in methods.values() for size in _sizes(method)}
    for name, most in by_name.items():
        if type(most) is not int or not 0 < most <= size_bounds.MOST_OF_A_SIZE:
            raise UncloneError(
                f"`max_data_size` takes whole numbers from 1 to 2**31, not {most!r}."
            )
        if name is not None and name not in names:
            known = f"These do:{as_lines(map(str, names.values()))}" if names else "None does."
            raise UncloneError(f"No size that depends on data is called {name!r}. {known}")


def bound(program: ExportedProgram, limits: Limits = None) -> list[Limit]:
    """Note the bounds in `program`'s symbols, which must be our own. A trace then asserts them."""
    given, lacking = [], []
    for size, is_needed in _with_implied_bounds(program):
        asked = limits.get(size.name) if isinstance(limits, Mapping) else is_needed and limits
        if is_needed and not asked and ops.kind(size.node) == "bincount":
            asked = ops.arguments(size.node)["minlength"]
        if asked:
            _limit(size, asked)
            given.append(Limit(size, asked))
        elif is_needed:
            lacking.append(size)
            # So that the sizes that follow from this one are not blamed too.
            _limit(size, 1 << 20)
    if lacking:
        raise UncloneError(
            f"Memory is planned for the largest call, but the program does not say how large "
            f"{'these sizes' if lacking[1:] else 'this size'} can get:"
            f"{as_lines(map(str, lacking))}\nGive a bound with --max-data-size N or "
            f"`max_data_size=N`, or by name, as in --max-data-size {lacking[0].name}=N."
        )
    return given


def bound_as_implied(program: ExportedProgram) -> None:
    """`bound` for a trace that comes before the user's bounds. A size may be left without one."""
    list(_with_implied_bounds(program))


def _with_implied_bounds(program: ExportedProgram) -> Iterator[tuple[DataSize, bool]]:
    """Each size, and whether it still needs a bound.

    One at a time, since a bound that the caller then adds can imply those of later sizes.
    """
    if not (sizes := list(_sizes(program))):
        return
    aliases, live = AliasAnalysis(program), _live_nodes(program)
    range_of = value_ranges.finder(lambda n: n.graph is program.graph and aliases.is_mutated(n))
    for size in sizes:
        if ops.kind(size.node) == "torchvision::nms":
            _allow_fewer_than_two(size)
        elif ops.kind(size.node) in _CUTTING:
            _settle(size)
            continue
        elif ops.kind(size.node) in ops.SCALAR_READS and not _gives_a_size(live, size):
            continue
        least, most = _implied(size.node, range_of)
        if 0 <= least < most and ops.kind(size.node) in ops.SCALAR_READS:
            compat.assume(size.value >= math.floor(least))
        if most <= size_bounds.MOST_OF_A_SIZE:
            _limit(size, math.ceil(most))
        yield size, _leaves_a_shape_open(live, size)


def _allow_fewer_than_two(size: DataSize) -> None:
    """torchvision claims that `nms` keeps at least two boxes, and export asserts that."""
    compat.forget_least(size.value)
    counts = [user for user in size.node.users if ops.kind(user) == "sym_size"]
    for claim in [test for count in counts for test in count.users if ops.kind(test) == "ge"]:
        for assertion in [n for n in claim.users if n.target is compat.ASSERT_NUMBER]:
            if claim.args[1] == 2:
                assertion.graph.erase_node(assertion)


def _limit(size: DataSize, most: int) -> None:
    known = size.value.node.shape_env.bound_sympy(size.value.node.expr)
    if known.lower > most:
        raise UncloneError(
            f"The size {size}, is at least {known.lower}, so {most} is no bound for it."
        )
    # Torch would take a size with only one possible value for that number, and not check it.
    if (most := max(most, known.lower + 1, size_bounds.TRACED_LEAST)) < known.upper:
        compat.assume(size.value <= int(most))


def any_in(program: ExportedProgram) -> bool:
    return any(_sizes(program))


def _sizes(program: ExportedProgram) -> Iterator[DataSize]:
    for node in programs.all_nodes(program.graph_module):
        for path in node.meta.get(compat.NEW_SIZES, {}).values():
            value = compat.pytree.key_get(node.meta["val"], path)
            if isinstance(value, torch.SymInt) and free_unbacked_symbols(value):
                yield DataSize(node, path, value)


def _implied(node: Node, range_of: Callable[[Any], Range]) -> Range:
    kind = ops.kind(node)
    if kind in ops.SCALAR_READS:
        return range_of(node)
    if kind in _SELECTING:
        return Range(0, count_of(ops.first(node)))
    if kind in _SUPPRESSING:
        return Range(0, count_of(ops.nodes_in(node.args)[1]))
    if kind == "index":
        masks = (n for n in ops.nodes_in(node.args[1]) if shapes.value(n).dtype == torch.bool)
        return Range(0, min(map(count_of, masks), default=math.inf))
    if kind == "bincount":
        least = ops.arguments(node)["minlength"]
        return Range(0, max(range_of(ops.first(node)).most + 1, least))
    if kind == "repeat_interleave":
        repeats = ops.arguments(node)["repeats"]
        return Range(0, range_of(repeats).most * max(map(count_of, ops.nodes_in(node.args))))
    return value_ranges.ANY


def _settle(size: DataSize) -> None:
    """If the sign is known by now, the size follows from others. Torch would fail on that."""
    known = compat.pytree.key_get(_evaluated_again(size.node), size.path)
    operands = [node.meta["val"] for node in size.node.all_input_nodes]
    if free_unbacked_symbols(known) <= free_unbacked_symbols(operands):
        bindings = size.node.meta[compat.NEW_SIZES]
        size.node.meta[compat.NEW_SIZES] = {k: v for k, v in bindings.items() if v != size.path}
        compat.equate(size.value, known)


def _evaluated_again(node: Node) -> Any:
    with compat.fake_mode_of([node.meta["val"]]).shape_env.ignore_fresh_unbacked_symbols():
        return builder.evaluate(node, lambda operand: operand.meta["val"])


def _live_nodes(program: ExportedProgram) -> list[Node]:
    """Export keeps tensors that nothing reads, such as OPT's mask. They will take no memory."""
    nodes = programs.all_nodes(program.graph_module)
    ends = [node for node in nodes if node.is_impure() or ops.written(node)]
    return list(reachable(ends, lambda node: node.all_input_nodes))


def _extents_with(live: list[Node], size: DataSize) -> Iterator[shapes.Size]:
    symbols = free_unbacked_symbols(size.value)
    for node in live:
        for extent in (extent for result in shapes.results(node) for extent in result.shape):
            if not isinstance(extent, int) and symbols & extent.node.expr.free_symbols:
                yield extent


def _gives_a_size(live: list[Node], number: DataSize) -> bool:
    """Any other number needs no bound, and so no check."""
    later = reachable([number.node], lambda node: [] if shapes.results(node) else node.users)
    is_cut_by = any(compat.NEW_SIZES in node.meta and ops.kind(node) == "slice" for node in later)
    return is_cut_by or next(_extents_with(live, number), None) is not None


def _leaves_a_shape_open(live: list[Node], size: DataSize) -> bool:
    extents = () if shapes.has_a_limit(size.value) else _extents_with(live, size)
    return not all(map(shapes.has_a_limit, extents))
