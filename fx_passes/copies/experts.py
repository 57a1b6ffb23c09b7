"""Finds products with weights that were gathered from a stack, as in a mixture of experts.

`weights[indices]` copies an expert's whole matrix for each token. However the product is spelled,
it is read as an `einsum`, and becomes the operator of `expert_product`, which gathers nothing.
"""

from __future__ import annotations

import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import expert_product, ops, origin, programs, shapes, values
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter

# Each expert becomes a delegate. For smaller or more of them, gathering costs less.
_LEAST_WEIGHTS, _MOST_EXPERTS = 1024, 1024
_DTYPES = (torch.float32, torch.float16)
_RESHAPES = (*ops.RESHAPES, "flatten", "unflatten", "reshape")
_UNCHANGED = ("clone", "contiguous", "to", "expand")


class _Gathered(NamedTuple):
    """A tensor that is `stack[indices].reshape(...).permute(order)`, with whole matrices."""

    stack: Node
    indices: Node
    order: list[int]
    # The operators that compute it.
    steps: tuple[Node, ...]


class _Equation(NamedTuple):
    """Of an `einsum`: one letter for each dimension."""

    operands: Sequence[Node]
    labels: Sequence[str]
    result: str


def with_experts(
    program: ExportedProgram, record: Record, left_alone: Collection[str] = ()
) -> ExportedProgram:
    """A copy with that operator, or `program` itself if it has no such product."""
    if not any(_gather(node) for node in program.graph.nodes):
        return program
    copy = declared_sizes.independent_copy(program)
    origin.stamp(copy.graph_module)
    options = Options(constants=values.WEIGHTS, left_alone=frozenset(left_alone))
    rewriter, stacks = Rewriter(copy, copy.graph_module, record, options), set()
    for node in rewriter.calls("bmm", "matmul", "mm", "linear", "einsum", "sum"):
        if not (equation := _equation(node)):
            continue
        for side, found in enumerate(map(_gathered, equation.operands)):
            if found and _rewrite(rewriter, node, equation, side, found):
                stacks.add(found.stack)
                break
    if not stacks:
        return program
    programs.drop_unread(copy, stacks)
    programs.sync_outputs(copy)
    return copy


def _gather(node: Node) -> _Gathered | None:
    kind = ops.kind(node)
    if (
        kind == "index"
        and len(ops.arguments(node)["indices"]) == 1
        or kind == "index_select"
        and node.args[1] in (0, -3)
    ):
        stack, indices = ops.nodes_in(node.args)
    else:
        return None
    whole, picks = shapes.value(stack), shapes.value(indices)
    if whole.dim() != 3 or whole.dtype not in _DTYPES or not shapes.is_static(whole):
        return None
    pays = whole[0].numel() >= _LEAST_WEIGHTS and len(whole) <= _MOST_EXPERTS
    is_numbers = picks.dtype in (torch.int32, torch.int64)
    return (
        _Gathered(stack, indices, [*range(shapes.value(node).dim())], (node,))
        if pays and is_numbers
        else None
    )


def _gathered(node: Node) -> _Gathered | None:
    kind = ops.kind(node)
    if kind not in (*ops.PERMUTES, *_RESHAPES, *_UNCHANGED, "mT"):
        return _gather(node)
    source = ops.first(node)
    old, new = shapes.value(source), shapes.value(node)
    if old.dtype != new.dtype or not (found := _gathered(source)):
        return None
    found = found._replace(steps=(*found.steps, node))
    if kind == "mT":
        return found._replace(order=[*found.order[:-2], *found.order[:-3:-1]])
    if kind in ops.PERMUTES:
        return found._replace(order=[found.order[dim] for dim in ops.permutation(node)])
    if shapes.same_sizes(old.shape, new.shape):
        return found
    # The dimensions of the indices may be merged or split, while they come first and in order.
    rank, matrix = new.dim(), [dim - old.dim() for dim in found.order[-2:]]
    is_in_order = found.order[:-2] == [*range(old.dim() - 2)]
    if kind in _RESHAPES and is_in_order and shapes.same_sizes(old.shape[-2:], new.shape[-2:]):
        return found._replace(order=[*range(rank - 2), *(rank + dim for dim in matrix)])
    return None


def _equation(node: Node) -> _Equation | None:
    kind, letters = ops.kind(node), string.ascii_uppercase
    if kind == "einsum":
        given, arrow, result = str(node.args[0]).replace(" ", "").partition("->")
        labels, operands = given.split(","), ops.nodes_in(node.args[1])
        is_plain = arrow and "." not in given and all(len({*one}) == len(one) for one in labels)
        return _Equation(operands, labels, result) if is_plain and len(operands) == 2 else None
    source = ops.first(node) if kind == "sum" else node
    operands = ops.nodes_in([source.args, source.kwargs])
    if len(operands) != 2 or not all(map(shapes.is_tensor, operands)):
        return None
    ranks = [shapes.value(one).dim() for one in operands]
    if kind == "sum":
        arguments, every = ops.arguments(node), letters[: max(ranks)]
        if ops.kind(source) != "mul" or not arguments.get("dim") or arguments["keepdim"]:
            return None
        summed = {every[dim] for dim in arguments["dim"]}
        kept = "".join(label for label in every if label not in summed)
        return _Equation(operands, [every[len(every) - rank :] for rank in ranks], kept)
    batch = letters[: max(0, max(ranks) - 2)]
    matrices = ["mk"[-ranks[0] :], ("nk" if kind == "linear" else "kn") if ranks[1] > 1 else "k"]
    labels = [
        batch[len(batch) - max(0, rank - 2) :] + own
        for rank, own in zip(ranks, matrices, strict=True)
    ]
    return _Equation(operands, labels, batch + "".join(matrices).replace("k", ""))


def _rewrite(
    rewriter: Rewriter, node: Node, equation: _Equation, side: int, found: _Gathered
) -> bool:
    weights, rows = equation.operands[side], equation.operands[1 - side]
    own, theirs, result = equation.labels[side], equation.labels[1 - side], equation.result
    # In the order in which they were gathered.
    *picks, first, second = (own[found.order.index(dim)] for dim in range(len(own)))
    sizes = dict(zip(own, shapes.value(weights).shape, strict=True))
    row_sizes = dict(zip(theirs, shapes.value(rows).shape, strict=True))
    outputs, inputs = (first, second) if first in result else (second, first)
    is_product = outputs in result and inputs not in result
    is_product &= shapes.equal(row_sizes.get(outputs, 1), 1) and shapes.equal(
        row_sizes.get(inputs, 0), sizes[inputs]
    )
    fakes = [shapes.value(one) for one in (node, weights, rows)]
    if not is_product or len({one.dtype for one in fakes}) > 1 or found.stack not in rewriter.known:
        return False
    if any(shapes.is_data_dependent(one) or shapes.equal(one.numel(), 0) for one in fakes):
        return False
    reader = ops.first(node) if ops.kind(node) == "sum" else node
    is_changed = any(map(rewriter.aliases.is_mutated, {*found.steps, reader} - {node}))
    reads = (found.indices, found.steps[0]), (rows, reader)
    if is_changed or not all(rewriter.stays_valid(*read) for read in reads):
        return False
    build, indices = rewriter.before(node), found.indices
    if not shapes.same_sizes(shapes.value(indices).shape, wanted := [sizes[one] for one in picks]):
        if (plain := shapes.view_sizes(wanted)) is None:
            return False
        indices = build(aten.reshape.default, indices, plain)
    if shapes.value(indices).dtype != torch.int64:
        indices = build(aten.to.dtype, indices, torch.int64)
    stack = found.stack
    if stack.op != "placeholder" or outputs != first or not shapes.value(stack).is_contiguous():
        whole = rewriter.known.compute(stack)
        stack = rewriter.constant(whole if outputs == first else whole.mT, node)
    batch = "".join(dict.fromkeys([*picks, *theirs])).replace(outputs, "").replace(inputs, "")
    rows = build(
        aten.squeeze.dim, _arranged(build, rows, theirs, batch + outputs + inputs), len(batch)
    )
    new = _product(build, rows, _arranged(build, indices, "".join(picks), batch), stack)
    if summed := [dim for dim, label in enumerate(batch) if label not in result]:
        new = build(aten.sum.dim_IntList, new, summed)
    left = "".join(label for label in batch + outputs if label in result)
    new = build.laid_out_like(_arranged(build, new, left, result), node)
    reason = "each expert gets its own rows, and no weight is gathered"
    return rewriter.replace(node, new, "rewritten", reason)


def _arranged(build: Builder, x: Node, labels: str, wanted: str) -> Node:
    """With its dimensions in that order, and a size of 1 for those that it lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    x = x if order == sorted(order) else build(aten.permute.default, x, order)
    for dim, label in enumerate(wanted):
        x = x if label in labels else build(aten.unsqueeze.default, x, dim)
    return x


def _product(build: Builder, rows: Node, indices: Node, stack: Node) -> Node:
    """`indices` broadcasts with all but the last dimension of `rows`."""
    _, outputs, inputs = shapes.value(stack).shape
    sizes = [
        build.size(rows if shapes.equal(size, 1) else indices, dim)
        for dim, size in enumerate(shapes.value(indices).shape)
    ]
    rows = build(aten.reshape.default, build.expand(rows, [*sizes, inputs]), [-1, inputs])
    indices = build(aten.reshape.default, build.expand(indices, sizes), [-1])
    result = build(expert_product.operator(), rows, indices, stack, None, 0, False)
    return build.view(result, [*sizes, outputs])
