"""Makes one linear layer of those that read the same few rows, as a decoder's do for one token.

XNNPACK quantizes the input anew inside each layer, and its threads wait for each other after each.
For one row, that costs more than slicing the merged result. For hundreds of rows it costs less.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.pte.xnnpack_operators import Operator, XnnTensor
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.relayout.sizes import shapes_in

_FEW_ROWS = 4
# A narrower layer gets a kernel of its own, and for a heavier one the gain is lost in its time.
_FEWEST_OUTPUTS, _MOST_BYTES = 16, 4 << 20
_REASON = "it is merged with the other linear layers that read its input"


class _Siblings(NamedTuple):
    delegate: DelegateData
    layers: list[Operator]
    has_few_rows: bool

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(self.delegate.name(layer.inputs["filter_id"]) for layer in self.layers)


def merge_linears(delegates: Sequence[DelegateData]) -> None:
    """All uses of a weight are merged alike, or the file would grow."""
    found = [one for own in delegates if not own.owner.exact for one in _siblings(own)]
    company: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for siblings in found:
        for weight in siblings.weights:
            company[weight].add(siblings.weights)
    wanted = {one.weights for one in found if one.has_few_rows and len(one.layers) > 1}
    wanted = {weights for weights in wanted if all(len(company[name]) == 1 for name in weights)}
    for delegate, layers, _ in (one for one in found if one.weights in wanted):
        new: dict[Operator, list[Operator]] = {layer: [] for layer in layers}
        delegate.replace(new | {layers[0]: _merged(delegate, layers)}, _REASON)


def _siblings(delegate: DelegateData) -> list[_Siblings]:
    """Every linear layer with a stored weight, in groups that could be merged."""
    operators = delegate.graph.operators
    layers = [
        o for o in operators if o.kind == "FullyConnected" and o.inputs["filter_id"].is_constant
    ]
    known = shapes_in(delegate.module, delegate.graph) if layers else {}
    sources = {one.result: one.operands[0] for one in operators if one.result.dtype == "qdint8"}
    groups: dict[object, list[Operator]] = defaultdict(list)
    for layer in layers:
        x, may_merge = layer.inputs["input1_id"], layer.result in known and _is_fit(delegate, layer)
        groups[(sources.get(x, x), _kind_of(layer)) if may_merge else layer].append(layer)

    def has_few_rows(result: XnnTensor) -> bool:
        rows = known.get(result, ())[:-1]
        is_stepwise = delegate.owner.is_stepwise
        fixed = (size.bound for size in rows if not (size.is_dynamic and is_stepwise))
        return math.prod(fixed) <= _FEW_ROWS

    return [_Siblings(delegate, g, has_few_rows(g[0].result)) for g in groups.values()]


def _is_fit(delegate: DelegateData, layer: Operator) -> bool:
    weight, result = layer.inputs["filter_id"], layer.result
    if result.quantization or layer.settings["flags"] or result.dims[-1] < _FEWEST_OUTPUTS:
        return False
    if not all(map(delegate.is_in_the_pte, layer.operands[1:])):
        return False
    is_by_rows = weight.quantization.get("quant_params_type") != "PerTensorQuant"
    return is_by_rows and len(delegate.data(delegate.name(weight))) <= _MOST_BYTES


def _kind_of(layer: Operator) -> str:
    x, weight = layer.inputs["input1_id"], layer.inputs["filter_id"]
    group = weight.quantization.get("quant_params", {}).get("group_size")
    return repr([[tensor.dtype for tensor in layer.tensors], x.quantization, group, layer.limits])


def _merged(delegate: DelegateData, layers: list[Operator]) -> list[Operator]:
    first, widths = layers[0], [layer.result.dims[-1] for layer in layers]
    inputs = dict(first.inputs)
    for name in inputs.keys() - {"input1_id"}:
        parts = [layer.inputs[name] for layer in layers]
        data = b"".join(delegate.data(delegate.name(part)) for part in parts)
        scales = b"".join(map(delegate.scales, parts))
        inputs[name] = delegate.constant(parts[0], [sum(widths), *parts[0].dims[1:]], data, scales)
    whole = first.result.like([*first.result.dims[:-1], sum(widths)])
    operators = [replace(first, inputs=inputs, outputs={"output_id": whole})]
    for number, layer in enumerate(layers):
        dims = layer.result.dims
        offsets = [*[0] * (len(dims) - 1), sum(widths[:number])]
        settings = {"num_dims": len(dims), "offsets": offsets, "sizes": dims}
        operators.append(Operator.unary(xnn.SLICE, whole, layer.result, layer, **settings))
    return operators
