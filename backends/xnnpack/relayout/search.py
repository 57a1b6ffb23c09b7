"""Finds the regions of each delegate, and keeps a region's rewrite if it is estimated faster."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import POINTWISE, Costs
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.relayout.narrowing import narrow_moves
from unclone.backends.xnnpack.relayout.padding import merge_padding
from unclone.backends.xnnpack.relayout.region import VIEWS, Infeasible, Policy, Rewrite
from unclone.backends.xnnpack.relayout.sizes import Shapes, shapes_in
from unclone.fx_passes.core.reachability import reachable

_SIZES_UNKNOWN = "the transposes after it stay, since its sizes inside XNNPACK cannot be followed"


def cancel_transposes(delegates: Sequence[DelegateData]) -> None:
    for delegate in delegates:
        graph, costs = delegate.graph, delegate.costs
        if narrow_moves(graph, costs):
            delegate.note(graph.operators[:1], "its delegate call moves data in a narrow type")
        known = shapes_in(delegate.module, graph)
        unknown = [operator for operator in graph.operators if operator.result not in known]
        if any(operator.kind == xnn.TRANSPOSE for operator in unknown):
            delegate.note(unknown[:1], _SIZES_UNKNOWN, "declined")
        if relayout(graph, known, costs):
            delegate.note(graph.operators[:1], "its delegate call has fewer transposes")
        if merge_padding(graph):
            delegate.note(graph.operators[:1], "its delegate call pads inside a convolution")


def relayout(graph: xnn.XnnGraph, known: Shapes, costs: Costs) -> bool:
    """Edit the graph, and say whether it has changed."""
    readers = xnn.readers_of(graph.operators)
    replaced: dict[Operator, list[Operator]] = {}
    renamed: dict[XnnTensor, XnnTensor] = {}
    for region in _regions([one for one in graph.operators if one.result in known]):
        if rewrite := _best_rewrite(region, readers, known, costs):
            replaced |= rewrite.operators
            renamed |= rewrite.exits
    if not replaced:
        return False
    graph.operators = [
        new for old in graph.operators for new in replaced.get(old, [old.reading(renamed)])
    ]
    graph.tensors = [renamed.get(t, t) for t in graph.tensors if t.is_external]
    return True


def _takes_any_layout(operator: Operator) -> bool:
    tensors = operator.tensors
    schemes = {tensor.quantization.get("quant_params_type") for tensor in tensors}
    if schemes - {None, "PerTensorQuant"}:
        return False
    if all(operand.is_constant for operand in operator.operands):
        return False
    # A tensor declared as [1] may have no dimensions at run time.
    if operator.kind in POINTWISE:
        return any(t.dims != [1] and not t.is_constant for t in operator.operands)
    is_copy = operator.kind in (*VIEWS, xnn.SLICE, xnn.PAD) or operator.kind.startswith(xnn.JOIN)
    return is_copy and all(t.has_type_of(operator.result) and t.dims != [1] for t in tensors)


def _regions(operators: Sequence[Operator]) -> list[list[Operator]]:
    """Groups of connected operators that work in any layout. Each has a reshape or a transpose."""
    free = {operator: at for at, operator in enumerate(operators) if _takes_any_layout(operator)}
    touching: dict[XnnTensor, list[Operator]] = defaultdict(list)
    for operator in free:
        for tensor in operator.tensors:
            if not tensor.is_constant:
                touching[tensor].append(operator)
    regions, seen = [], set()
    for start in free:
        if start.kind in VIEWS and start not in seen:
            members = reachable([start], lambda one: (o for t in one.tensors for o in touching[t]))
            regions.append(sorted(members, key=free.__getitem__))
            seen.update(regions[-1])
    return regions


def _best_rewrite(
    region: list[Operator], readers: xnn.Readers, known: Shapes, costs: Costs
) -> Rewrite | None:
    members = set(region)
    tensors = dict.fromkeys(t for one in region for t in one.tensors)
    outside = list(dict.fromkeys(o for t in tensors for o in readers[t] if o not in members))
    results = (operator.result for operator in region)
    exits = {t for t in results if t.is_external or not members.issuperset(readers[t])}
    best, least = None, costs.of_operators(region, readers)
    for policy in Policy:
        with contextlib.suppress(Infeasible):
            rewrite = Rewrite(region, exits, known, policy, costs)
            new = [operator for listed in rewrite.operators.values() for operator in listed]
            others = [operator.reading(rewrite.exits) for operator in outside]
            if (cost := costs.of_operators(new, xnn.readers_of(new + others))) < least:
                best, least = rewrite, cost
    return best
