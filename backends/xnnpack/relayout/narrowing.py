"""Moves data as int8 or float16 where it comes from that type, or is about to be converted to it.

Converting an element and moving it commute, so no value changes. A convert that meets its inverse
goes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.costs import Costs
from unclone.fx_passes.core.reachability import reachable

# For each float32 tensor that could be narrow, a tensor that has the narrow type.
Models = dict[XnnTensor, XnnTensor]


def narrow_moves(graph: xnn.XnnGraph, costs: Costs) -> bool:
    """Edit the graph, and say whether it has changed."""
    before = graph.operators
    for find in (_before_narrowing, _after_widening):
        models = find(graph.operators)
        for region in _regions(graph.operators, models):
            narrowed = _narrowed(graph.operators, region, models[next(iter(region))])
            if _cost(narrowed, costs) < _cost(graph.operators, costs):
                graph.operators = narrowed
    return graph.operators is not before


def _is_narrow(tensor: XnnTensor) -> bool:
    return tensor.dtype in ("fp16", "qint8")


def _widens(operator: Operator) -> bool:
    is_convert = operator.kind == xnn.CONVERT and operator.result.dtype == "fp32"
    return is_convert and _is_narrow(operator.operands[0])


def _narrows(operator: Operator) -> bool:
    is_convert = operator.kind == xnn.CONVERT and operator.operands[0].dtype == "fp32"
    return is_convert and _is_narrow(operator.result)


def _only_moves(operator: Operator) -> bool:
    if operator.result.dtype != "fp32":
        return False
    if operator.kind == xnn.PAD:
        return bool(operator.settings["padding_value"] == 0)
    kind = operator.kind
    return kind in (xnn.TRANSPOSE, xnn.RESHAPE, xnn.SLICE) or kind.startswith(xnn.JOIN)


def _common(models: Iterable[XnnTensor | None]) -> XnnTensor | None:
    first, *others = [*models] or [None]
    return first if first and all(one and one.has_type_of(first) for one in others) else None


def _before_narrowing(operators: Sequence[Operator]) -> Models:
    """The results of moves whose every element ends in one narrow type."""
    models: Models = {}
    readers = xnn.readers_of(operators)
    for operator in filter(_only_moves, reversed(operators)):
        ends = (r.result if _narrows(r) else models.get(r.result) for r in readers[operator.result])
        if not operator.result.is_external and (model := _common(ends)):
            models[operator.result] = model
    return models


def _after_widening(operators: Sequence[Operator]) -> Models:
    """The results of moves whose every element comes from one narrow type."""
    models: Models = {}
    readers = xnn.readers_of(operators)
    sources = {one.result: one.operands[0] for one in operators if _widens(one)}
    for operator in filter(_only_moves, operators):
        is_free = operator.kind == xnn.TRANSPOSE and not xnn.is_copy(operator, readers)
        starts = (sources.get(tensor) or models.get(tensor) for tensor in operator.operands)
        if not is_free and (model := _common(starts)):
            models[operator.result] = model
    return models


def _regions(operators: Sequence[Operator], models: Models) -> list[set[XnnTensor]]:
    """Those results, in groups that are computed from each other."""
    neighbours: dict[XnnTensor, list[XnnTensor]] = {tensor: [] for tensor in models}
    for operator in (operator for operator in operators if operator.result in models):
        for operand in filter(models.__contains__, operator.operands):
            neighbours[operand].append(operator.result)
            neighbours[operator.result].append(operand)
    regions: list[set[XnnTensor]] = []
    for tensor in models:
        if not any(tensor in region for region in regions):
            regions.append(set(reachable([tensor], neighbours.__getitem__)))
    return regions


def _narrowed(
    operators: Sequence[Operator], region: set[XnnTensor], model: XnnTensor
) -> list[Operator]:
    """The operators, with those that compute `region` in the type of `model`."""
    new: list[Operator] = []
    # A narrow tensor for each float32 one, and what stands for a convert's result that has gone.
    twins: Models = {}
    renamed: Models = {}

    def add_convert(source: XnnTensor, result: XnnTensor, cause: Operator) -> None:
        new.append(Operator.unary(xnn.CONVERT, source, result, cause))

    for operator in (one.reading(renamed) for one in operators):
        source, result = operator.operands[0], operator.result
        if result in region:
            for operand in (operand for operand in operator.operands if operand not in twins):
                twins[operand] = model.like(operand.dims)
                add_convert(operand, twins[operand], operator)
            twins[result] = model.like(result.dims)
            new.append(replace(operator.reading(twins), outputs={"output_id": twins[result]}))
            add_convert(twins[result], result, operator)
        elif source in region and _narrows(operator) and result.has_type_of(model):
            if result.is_external:
                new.append(Operator.unary("Copy", twins[source], result, operator))
            else:
                renamed[result] = twins[source]
        else:
            new.append(operator)
            if _widens(operator) and source.has_type_of(model):
                twins[result] = source
            elif _narrows(operator) and result.has_type_of(model):
                twins.setdefault(source, result)
    return xnn.without_unused(new)


def _cost(operators: Sequence[Operator], costs: Costs) -> float:
    readers = xnn.readers_of(operators)
    return sum(
        costs.of_convert(one.result.dims)
        if one.kind == xnn.CONVERT
        else one.result.nbytes / 4 * xnn.is_copy(one, readers)
        for one in operators
    )
