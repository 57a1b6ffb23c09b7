"""A call at the largest sizes that a method declares, or as near to them as is affordable."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.runtime import samples
from unclone.backends.runtime.samples import Sizes
from unclone.fx_passes.core import ops, programs, shapes

# The limits of one call: a few seconds on a laptop, and the size of any one result.
MOST_OPERATIONS = 10**11
MOST_BYTES = 1 << 28
# An operator that is no product spends as long on an element as this many multiplications take.
_PER_ELEMENT = 50
_PRODUCTS = ("linear", "matmul", "mm", "bmm")


def largest_calls(
    methods: Mapping[str, ExportedProgram], notes: list[str]
) -> Iterator[tuple[str, list[Any]]]:
    """Each dynamic method's name, and its inputs at their largest sizes.

    Sizes are halved, but not below the example's, until the call is within the limits above.
    """
    for name, program in methods.items():
        ranges = samples.size_ranges(program)
        usual, most = ({symbol: r[at] for symbol, r in ranges.items()} for at in (1, 2))
        if most == usual:
            continue
        sizes, costs = most, _costs(program)
        while sizes != usual and not _is_affordable(costs, sizes):
            sizes = {symbol: max(size // 2, usual[symbol]) for symbol, size in sizes.items()}
        if sizes != most:
            reached = ", ".join(f"{sizes[s]:,} of {most[s]:,}" for s in sorted(most, key=str))
            notes.append(f"To save time and memory, {name} was tried up to a size of {reached}.")
        yield name, inputs_at(program, samples.nearest_allowed(program, sizes))


def inputs_at(program: ExportedProgram, sizes: Sizes) -> list[Any]:
    return samples.sample_inputs(program, 0, samples.Variety(sizes=True, integers="kept"), sizes)


def affordable(program: ExportedProgram, candidates: Sequence[Sizes]) -> list[Sizes]:
    costs = _costs(program) if candidates else None
    return [sizes for sizes in candidates if costs and _is_affordable(costs, sizes)]


def _is_affordable(costs: tuple[sympy.Expr, set[sympy.Expr]], sizes: Sizes) -> bool:
    operations, results = costs
    are_small = all(nbytes.subs(sizes) <= MOST_BYTES for nbytes in results)
    return are_small and bool(operations.subs(sizes) <= MOST_OPERATIONS)


def _costs(program: ExportedProgram) -> tuple[sympy.Expr, set[sympy.Expr]]:
    """The operations of a call, and the bytes of each result, in terms of the dynamic sizes."""
    known = samples.size_ranges(program).keys()

    def product(sizes: Any) -> sympy.Expr:
        """A size that depends on data counts at its largest."""
        symbols = [(size, getattr(size, "node", None)) for size in sizes]
        return sympy.Mul(
            *(
                node.expr if node and node.expr.free_symbols <= known else shapes.upper_bound(size)
                for size, node in symbols
            )
        )

    operations, results = [], set()
    for node in filter(shapes.is_tensor, programs.all_nodes(program.graph_module)):
        if ops.schema(node) and not ops.aliased(node) and not shapes.is_static(shapes.value(node)):
            result = shapes.value(node)
            elements = product(result.shape)
            operations.append(elements * (_PER_ELEMENT + product(_summed_over(node))))
            results.add(elements * result.element_size())
    return sympy.Add(*operations), results


def _summed_over(node: Node) -> list[Any]:
    """The sizes of the sum that gives one element of the result."""
    kind, operands = ops.kind(node), list(filter(shapes.is_tensor, ops.nodes_in(node.args)))
    if kind in _PRODUCTS or kind == "addmm":
        return list(shapes.value(operands[kind == "addmm"]).shape[-1:])
    if kind.startswith("conv"):
        return list(shapes.value(operands[1]).shape[1:])
    if kind == "scaled_dot_product_attention":
        return [2, shapes.value(operands[1]).shape[-2]]
    return []
