"""Respells what `to_edge` would refuse, or would fix to the example's size."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.conditions import preconditions
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.copies import indexing, regions
from unclone.fx_passes.core import ops, origin, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.size_bounds import is_at_least


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def make_traceable(rewriter: Rewriter) -> None:
    for node in rewriter.calls("select"):
        _select_by_tensor(rewriter, node)
    for node in rewriter.calls("split", "split_with_sizes", "chunk"):
        if ops.kind(node) == "split_with_sizes" and ops.nodes_in(node.args[1]):
            _split_by_counts(rewriter, node)
        elif not shapes.is_static(shapes.value(ops.first(node))):
            split_into_slices(rewriter, node, "a split would fix its dynamic size")
    for node in rewriter.calls("scan", "map_impl"):
        _loop_over_contiguous(rewriter, node)
    for node in rewriter.calls("clone", "_to_copy"):
        _name_the_layout(node)
    for node in rewriter.graph.find_nodes(op="call_function", target=torch.sym_sum):
        _add_one_by_one(rewriter, node)
    for node in rewriter.calls(*ops.SCALAR_READS):
        if rewriter.is_body:
            _compute_with_the_tensor(rewriter, node)
        preconditions.check_the_tensor_instead(node, rewriter.before)
    if rewriter.is_body:
        _refuse_numbers_from_carries(rewriter)


def _compute_with_the_tensor(rewriter: Rewriter, scalar: Node) -> None:
    if (source := regions.index_source(scalar)) is scalar:
        return
    for user in list(scalar.users):
        overload = getattr(getattr(aten, ops.kind(user), None), "Tensor", None)
        is_plain = shapes.is_tensor(user) and user.args[1:] == (scalar,) and not user.kwargs
        if overload and is_plain and ops.kind(user) in ops.BROADCASTING:
            build = rewriter.before(user)
            new = build(overload, ops.first(user), build.view(source, []))
            rewriter.replace(user, new, "rewritten", "its number is a tensor")


def _refuse_numbers_from_carries(rewriter: Rewriter) -> None:
    """Raise if a `scan`'s body reads a Python number from a value that it carries.

    ExecuTorch either fails to trace that, or uses the first turn's number in every turn.
    """
    for module in programs.graph_modules(rewriter.program.graph_module):
        for node in (n for n in module.graph.nodes if ops.kind(n) == "scan"):
            call = bodies.ControlFlow(node, module)
            if call.bodies != [rewriter.module]:
                continue
            changing = set(bodies.inputs(rewriter.module)[: call.carries])
            for inner in rewriter.graph.nodes:
                if changing.isdisjoint(inner.all_input_nodes):
                    continue
                changing.add(inner)
                if ops.kind(inner) in ops.SCALAR_READS and inner.users:
                    raise UncloneError(
                        f"Cannot lower {origin.describe(inner)}: ExecuTorch cannot trace a loop "
                        "that computes with a carried value as a Python number. Keep it a tensor."
                    )


def _select_by_tensor(rewriter: Rewriter, node: Node) -> None:
    """`to_edge` cannot trace a `select` whose run-time index may be negative or too large."""
    base, dim, index = ops.arguments(node).values()
    if not isinstance(index, Node):
        return
    given, size = shapes.scalar(index), shapes.value(base).shape[dim]
    fits = isinstance(size, int) or is_at_least(size - given, 1)
    # In a loop, ExecuTorch cannot trace any number that is read from a tensor.
    is_read = rewriter.is_body and regions.index_source(index) is not index
    if fits and is_at_least(given, 0) and not is_read:
        return
    build = rewriter.before(node)
    position = indexing.as_index(build, regions.index_source(index))
    position = indexing.from_start(build, position, build.size(base, dim))
    part = build(aten.squeeze.dim, build(aten.index_select.default, base, dim, position), dim)
    rewriter.replace(node, build.laid_out_like(part, node), "rewritten", "its index is a tensor")


def _name_the_layout(copy: Node) -> None:
    """For a channels-last column of one channel, torch gives a dim order that ExecuTorch lacks."""
    source = shapes.value(ops.first(copy))
    if copy.kwargs.get("memory_format") in (None, torch.preserve_format) and source.dim() == 4:
        is_column = all(shapes.equal(source.shape[dim], 1) for dim in (1, 3))
        if is_column and shapes.is_contiguous(source) and shapes.equal(source.stride(1), 1):
            copy.update_kwarg("memory_format", torch.contiguous_format)


def _add_one_by_one(rewriter: Rewriter, node: Node) -> None:
    """torch writes `sym_sum` into its checks of an index, and ExecuTorch does not know it."""
    terms: Any = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args
    total = functools.reduce(functools.partial(rewriter.before(node), operator.add), terms)
    node.replace_all_uses_with(total)
    rewriter.graph.erase_node(node)


def split_into_slices(rewriter: Rewriter, node: Node, reason: str) -> None:
    source, dim = ops.first(node), ops.arguments(node)["dim"]
    sizes = [piece.shape[dim] for piece in node.meta["val"]]
    if not all(isinstance(size, int) for size in sizes) or not rewriter.stays_valid(source, node):
        return
    for piece in list(node.users):
        position = piece.args[1]
        assert isinstance(position, int)
        start = sum(sizes[:position])
        build = rewriter.before(piece)
        part = build(aten.slice.Tensor, source, dim, start, start + sizes[position])
        rewriter.replace(piece, part, "rewritten", reason)


def _split_by_counts(rewriter: Rewriter, node: Node) -> None:
    """Edge's verifier takes `len` of a piece, which must not depend on data."""
    source, counts, dim = ops.arguments(node).values()
    is_from_data = any(map(shapes.is_data_dependent, shapes.results(node)))
    if not is_from_data or not rewriter.stays_valid(source, node):
        return
    add: Any = functools.partial(rewriter.before(node), operator.add)
    starts = list(itertools.accumulate(counts[:-1], add, initial=0))
    for piece in list(node.users):
        at: Any = piece.args[1]
        part = rewriter.before(piece)(aten.narrow.default, source, dim, starts[at], counts[at])
        rewriter.replace(piece, part, "rewritten", "ExecuTorch cannot check a split by counts")


def _loop_over_contiguous(rewriter: Rewriter, loop: Node) -> None:
    """The runtime takes each step's slice with a kernel that knows one dim order."""
    for sequence in ops.nodes_in(loop.args[2 if ops.kind(loop) == "scan" else 1]):
        loop.replace_input_with(sequence, rewriter.before(loop).contiguous(sequence))
