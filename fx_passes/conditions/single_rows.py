"""Export takes a size that depends on data to be other than 1, and leaves no guard that says so.

Where PyTorch does something else for a single row, the file checks that there is not just one.
"""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from unclone.fx_passes.conditions import data_sizes, preconditions
from unclone.fx_passes.core import alias, ops, origin, programs, shapes
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.builder import Builder, aten

# These copy a tensor unless its strides suit them, and the stride of a single row suits any.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


def rule_out(program: ExportedProgram) -> None:
    if not data_sizes.any_in(program):
        return
    for module in programs.graph_modules(program.graph_module):
        aliases = AliasAnalysis(program, module)
        for node in list(module.graph.nodes):
            if ops.kind(node) in ("squeeze", "squeeze_") and not _is_only_an_index(node):
                _require_several(node, _squeezed(node), "that would drop its dimension")
            elif ops.kind(node) in _MAY_COPY and _would_share_an_update(node, aliases):
                dims = range(shapes.value(ops.first(node)).dim())
                _require_several(node, list(dims), "that would give a view instead of a copy")
        module.recompile()


def _squeezed(node: Node) -> list[int]:
    rank, dims = shapes.value(ops.first(node)).dim(), ops.arguments(node).get("dim")
    if dims is None or not rank:
        return list(range(rank))
    return [dims] if isinstance(dims, int) else list(dims)


def _is_only_an_index(node: Node) -> bool:
    """`index_select` takes a single index with or without a dimension."""
    return all(ops.kind(user) == "index_select" and user.args[0] is not node for user in node.users)


def _would_share_an_update(copy: Node, aliases: AliasAnalysis) -> bool:
    """Whether one of the copy and its source is changed in place, and the other is then read."""
    source = shapes.value(ops.first(copy))
    if not shapes.is_data_dependent(source) or shapes.is_contiguous(source):
        return False
    # A side is true for the copy and its views.
    sides = {one: copy in alias.chain(one) for one in aliases.aliases(copy)}
    uses = [(user, side, one) for one, side in sides.items() for user in one.users if user > copy]
    writes = [(user, side) for user, side, one in uses if one in ops.written(user)]
    return any(
        (side and aliases.owner(copy)) or any(user > write and on != side for user, on, _ in uses)
        for write, side in writes
    )


def _require_several(node: Node, dims: list[int], effect: str) -> None:
    build, source = Builder(node), ops.first(node)
    for dim in dims:
        size = shapes.value(source).shape[dim]
        if free_unbacked_symbols(size) and not statically_known_true(size != 1):
            count = build(aten.scalar_tensor.default, build.size(source, dim), dtype=torch.int64)
            message = f"the data selects other than one row for {origin.describe(node)}: {effect}"
            holds = build(aten.ne.Scalar, count, 1)
            preconditions.require(build, holds, preconditions.Precondition(message))
