"""Operators that only move data to fixed places, as what XNNPACK can move.

Each is run once on its operand's element numbers, which shows where every element goes. If every
dimension of the result walks along one dimension of the source, it is one take for each of those.

For `x.flip(1)` on a 2x3 tensor, the numbers [[0, 1, 2], [3, 4, 5]] come out as [[2, 1, 0],
[5, 4, 3]]. That is rows [0, 1], which needs no operator, and columns [2, 1, 0], which `takes.py`
writes as three slices and a join.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.forms import common, takes
from unclone.backends.xnnpack.forms.load_limit import LoadLimit
from unclone.backends.xnnpack.guards.faults import MOST_DIMS
from unclone.fx_passes.core import ops, origin, programs, quantization, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# Whether the portable kernel copies runs of elements, or one at a time.
_BY_RUNS = ("index_select", "slice", "expand", "repeat")
_BY_ELEMENTS = """index gather flip roll unfold as_strided diagonal upsample_nearest2d
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d""".split()
# Elements are numbered in float32, which holds every integer up to this.
MOST_ELEMENTS = 1 << 24
_MOST_INDICES = 1 << 16


class Gather(NamedTuple):
    """Takes along each dimension of `source_shape`, and then sorts the result's dimensions."""

    source_shape: list[int]
    plans: list[tuple[int, takes.Take]]
    # The result's dimensions larger than 1, in the order in which the takes leave them.
    dims: list[int]
    shape: list[int]
    cost: float

    def apply(self, source: Tensor) -> Tensor:
        taken = source.reshape(self.source_shape)
        for dim, plan in self.plans:
            taken = plan.step(taken, dim)
        if self.dims != sorted(self.dims):
            taken = taken.reshape([self.shape[dim] for dim in self.dims])
            taken = taken.permute([self.dims.index(dim) for dim in sorted(self.dims)])
        return taken.reshape(self.shape)


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def spell_out_gathers(rewriter: Rewriter) -> None:
    state = programs.inputs(rewriter.program).keys() - programs.user_inputs(rewriter.program).keys()
    gathers = rewriter.calls(*_BY_RUNS, *_BY_ELEMENTS)
    fixed = [node for node in gathers if node.args[0] not in state and _is_fixed(rewriter, node)]
    limit = LoadLimit(rewriter.graph, set(fixed))
    for node in fixed:
        source, numbers = ops.first(node), _element_numbers(rewriter, node)
        costs, shape = common.costs(rewriter), list(shapes.value(source).shape)
        # A join can move integers too.
        prefers_joins = common.delegates_casts(rewriter) and _ends_quantized(node)
        may_multiply = not rewriter.options.exact and not prefers_joins
        is_static = shapes.is_static(shapes.value(source))
        planner = plan_gather if is_static else _plan_beside_dynamic_sizes
        gather = numbers is not None and planner(costs, numbers, shape, may_multiply)
        if not gather:
            origin.note_objection(node, "no few slices and joins pick these elements")
        elif gather.cost or ops.kind(node) == "as_strided":
            saved = _portable_cost(costs, node, gather)
            if common.is_worthwhile(rewriter, node, node, saved, gather.cost, limit):
                common.replace(rewriter, ops.first(node), node, gather.apply)


def _ends_quantized(node: Node) -> bool:
    return all(
        ops.kind(user) == quantization.QUANTIZE_PER_TENSOR
        or (ops.is_copy(user) and _ends_quantized(user))
        for user in node.users
    )


def _is_fixed(rewriter: Rewriter, node: Node) -> bool:
    source, others = ops.first(node), ops.nodes_in([node.args[1:], node.kwargs])
    if ops.kind(node) == "slice" and ops.arguments(node)["step"] == 1:
        return False
    is_static = all(shapes.is_static(shapes.value(n)) for n in (source, node))
    if not is_static and not _leaves_dynamic_dims_alone(node):
        return False
    if ops.kind(node) == "as_strided" and not shapes.is_contiguous(shapes.value(source)):
        return False
    if obstacle := common.why_unfit(rewriter, source, node):
        origin.note_objection(node, obstacle)
    return (
        not obstacle
        and max(map(common.elements, (source, node))) <= MOST_ELEMENTS
        and source not in rewriter.known
        and all(other in rewriter.known for other in others)
    )


def _leaves_dynamic_dims_alone(node: Node) -> bool:
    """Whether it moves elements only along fixed dimensions, and along each by itself."""
    kind, args, old = ops.kind(node), ops.arguments(node), shapes.value(ops.first(node))
    if kind == "index" and len(ops.nodes_in(args["indices"])) == 1:
        moved = [dim for dim, index in enumerate(args["indices"]) if index is not None]
    elif kind in ("index_select", "slice", "flip", "roll"):
        moved = args["dims"] if "dims" in args else [args["dim"]]
    elif kind == "repeat":
        moved = [dim for dim, count in enumerate(args["repeats"]) if count != 1]
    elif "_pad" in kind or kind == "upsample_nearest2d":
        moved = list(range(-int(kind[-2]), 0))
    else:
        return False
    is_alike = old.dim() == shapes.value(node).dim() and all(map(shapes.is_bounded, old.shape))
    return is_alike and bool(moved) and all(isinstance(old.shape[dim], int) for dim in moved)


def _fixed_part(shape: Sequence[shapes.Size]) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]


def numbered(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.float32).view(list(shape))


def _element_numbers(rewriter: Rewriter, node: Node) -> Tensor | None:
    rest, kwargs = map_arg((node.args[1:], node.kwargs), rewriter.known.compute)
    try:
        numbers = numbered(_fixed_part(shapes.value(ops.first(node)).shape))
        return node.target(numbers, *rest, **kwargs)  # type: ignore[operator]
    except (IndexError, RuntimeError):
        # An index is out of range, which the runtime will report.
        return None


def _portable_cost(costs: Costs, node: Node, gather: Gather) -> float:
    last = max((dim for dim, _ in gather.plans), default=-1)
    run = math.prod(map(shapes.upper_bound, gather.source_shape[last + 1 :]))
    by_runs = ops.kind(node) in _BY_RUNS
    least = costs.portable_gather_by_runs if by_runs else costs.portable_gather_by_elements
    return common.elements(node) * max(least, costs.portable_run / run)


def plan_gather(
    costs: Costs, numbers: Tensor, source_shape: list[int], may_multiply: bool
) -> Gather | None:
    """Plan a gather. `numbers` holds, for each element of the result, its index in the source."""
    for shape in (source_shape, [math.prod(source_shape)]):
        if found := _indices_by_dim(numbers.int(), shape):
            return _plan(costs, shape, *found, list(numbers.shape), may_multiply)
    return None


def _plan_beside_dynamic_sizes(
    costs: Costs, numbers: Tensor, source_shape: list[Any], may_multiply: bool
) -> Gather | None:
    """For dynamic sizes, which count as 1 in `numbers`. Each dimension stays where it is."""
    fixed = _fixed_part(source_shape)
    indices = [_line(numbers.int(), dim) // step % fixed[dim] for dim, step in _strides(fixed)]
    shape = list(source_shape)
    for dim, size in enumerate(source_shape):
        if isinstance(size, int):
            shape[dim] = len(indices[dim])
        else:
            indices[dim] = torch.arange(shapes.upper_bound(size))
    return _plan(costs, source_shape, indices, [], shape, may_multiply)


def _strides(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(dim, math.prod(shape[dim + 1 :])) for dim in range(len(shape))]


def _line(numbers: Tensor, dim: int) -> Tensor:
    """The first elements along one dimension."""
    return numbers[tuple(slice(None) if at == dim else 0 for at in range(numbers.dim()))]


def _indices_by_dim(numbers: Tensor, shape: list[int]) -> tuple[list[Tensor], list[int]] | None:
    """The indices to take along each source dimension, and the order of the result's dimensions.

    None unless each of the result's dimensions walks along one of the source's.
    """
    strides = _strides(shape)
    owners: dict[int, int] = {}
    steps: dict[int, float] = {}
    for dim in (dim for dim in range(numbers.dim()) if numbers.shape[dim] > 1 and shape):
        line = _line(numbers, dim)
        moving = [at for at, step in strides if (line // step % shape[at]).diff().any()]
        # A dimension of repeats goes with the one before it.
        owners[dim] = moving[0] if moving else [0, *owners.values()][-1]
        steps[dim] = abs(int(line[1] - line[0])) or (0 if steps else math.inf)
    dims = sorted(owners, key=lambda dim: (owners[dim], -steps[dim]))
    if not dims or (dims != sorted(dims) and len(dims) > MOST_DIMS):
        return None
    counts = [
        math.prod(numbers.shape[d] for d in dims if owners[d] == at) for at in range(len(shape))
    ]
    grid = numbers.squeeze().permute([sorted(dims).index(dim) for dim in dims]).reshape(counts)
    indices, rebuilt = [], torch.zeros([], dtype=torch.int32)
    for at, step in strides:
        indices.append(_line(grid, at) // step % shape[at])
        rebuilt = rebuilt[..., None] + indices[-1] * step
    return (indices, dims) if torch.equal(rebuilt, grid) else None


def _plan(
    costs: Costs,
    source_shape: list[int],
    indices: list[Tensor],
    dims: list[int],
    shape: list[int],
    may_multiply: bool,
) -> Gather | None:
    sizes, plans = list(map(shapes.upper_bound, source_shape)), []
    may_reshape = shapes.view_sizes(source_shape) is not None
    # Take first along the dimension that shrinks the most, and among equals the innermost.
    for dim in sorted(range(len(sizes)), key=lambda dim: (len(indices[dim]) / sizes[dim], -dim)):
        around = [math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])]
        fits = len(indices[dim]) <= _MOST_INDICES or bool((indices[dim].diff() == 1).all())
        listed = indices[dim].numpy()
        if not (plan := fits and takes.plan_take(costs, listed, around, may_multiply, may_reshape)):
            return None
        if plan.operators:
            plans.append((dim, plan))
        sizes[dim] = len(indices[dim])
    transposed = costs.transposed * math.prod(shape) if dims != sorted(dims) else 0
    return Gather(source_shape, plans, dims, shape, sum(p.cost for _, p in plans) + transposed)
