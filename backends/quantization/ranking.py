"""Ranks the layers of any quantized program by what each costs, given the float program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.quantization import sensitivity
from unclone.backends.quantization.layers import (
    Layer,
    Weighted,
    ancestors,
    passed_operands,
    weight_of,
    weighted,
)
from unclone.backends.quantization.progress import Progress
from unclone.backends.quantization.rounding import rounded_by_rows
from unclone.backends.quantization.sensitivity import Change
from unclone.backends.quantization.workload import Workload
from unclone.backends.report import LayerLoss
from unclone.fx_passes.core import ops, programs, quantization, shapes

_WIDE = ("float32", "float64")
_COMPARED_ROWS = 32
# Rounding to 2 bits leaves more than this, and unrelated weights have next to none.
_LEAST_LIKENESS = 0.7


class _Narrowed(NamedTuple):
    """A layer of the quantized program."""

    how: Weighted
    precision: str
    change: Change


def rank_layers(
    layers: Sequence[Layer],
    quantized: Mapping[str, ExportedProgram],
    workload: Workload,
    progress: Progress,
) -> list[LayerLoss]:
    """A layer's cost is that of rounding its weight and its input. Most costly first."""
    pairs = _paired(layers, [one for program in quantized.values() for one in _narrowed(program)])
    pairs = {layer: one for layer, one in pairs.items() if one.precision not in _WIDE}
    changes = {layer: [_before_folding(layer, one.change)] for layer, one in pairs.items()}
    costs = sensitivity.costs(workload, workload.held_out, changes, progress) if pairs else {}
    return by_share({layer: (pairs[layer].precision, cost) for layer, (cost,) in costs.items()})


def by_share(costs: Mapping[Layer, tuple[str, float]]) -> list[LayerLoss]:
    """From each layer's precision and cost."""
    total = sum(cost for _, cost in costs.values()) or 1.0
    ranked = [
        LayerLoss(layer.origin.module, layer.origin.source, precision, cost / total)
        for layer, (precision, cost) in costs.items()
    ]
    return sorted(ranked, key=lambda one: -one.share)


def _evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    if node in values:
        return values[node]
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _evaluate(operand, values))
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _narrowed(program: ExportedProgram) -> Iterator[_Narrowed]:
    stored = {node: tensor for node, _, tensor in programs.stored(program)}
    stored |= {
        own: stored[n] for own, n in passed_operands(program.graph_module).items() if n in stored
    }
    for node in programs.all_nodes(program.graph_module):
        if not (how := weighted(node)):
            continue
        sources = ancestors(weight_of(node))
        if not all(one in stored or one.op == "call_function" for one in sources):
            continue
        x = ops.nodes_in(node.args[how.input])[0]
        activations, round_input = _input_rounding(node, x, stored)
        dequantize = next(filter(quantization.is_dequantize, sources), None)
        dtype = str(shapes.value(node).dtype).removeprefix("torch.")
        precision = activations + _weight_precision(dequantize) if dequantize else dtype
        weight = partial(_weight, how, weight_of(node), stored)
        yield _Narrowed(how, precision, Change(weight, round_input))


def _weight(how: Weighted, node: Node, stored: Mapping[Node, Any]) -> Tensor:
    with torch.no_grad():
        return how.by_rows(_evaluate(node, stored)).detach().float()


def _weight_precision(dequantize: Node) -> str:
    """Such as `4w/32`, for 4 bits in groups of 32."""
    args = ops.arguments(dequantize)
    low, high = args["quant_min"], args["quant_max"]
    bits = 8 if low is None or high is None else (high - low).bit_length()
    width = shapes.value(dequantize).shape[-1]
    group = args["block_size"][-1] if "block_size" in args else width
    return f"{bits}w/{group}" if group < width else f"{bits}w"


def _input_rounding(
    node: Node, x: Node, stored: Mapping[Node, Any]
) -> tuple[str, Callable[[Tensor], Tensor] | None]:
    if not quantization.is_dequantize(x) or not quantization.is_quantize(quantize := ops.first(x)):
        return "", _to_float16 if shapes.value(x).dtype == torch.float16 else None
    if ops.kind(x) == quantization.DEQUANTIZE_AFFINE:
        return "8da", rounded_by_rows
    is_dynamic = any(ops.kind(operand) == "getitem" for operand in quantize.all_input_nodes[1:])
    source = ops.first(quantize)
    return "8da" if is_dynamic else "8a", lambda value: _evaluate(x, {**stored, source: value})


def _to_float16(x: Tensor) -> Tensor:
    return x.half().float()


def _sketch(weight: Tensor) -> Tensor:
    """Some rows as directions, which rounding hardly turns, and folding a norm only scales."""
    rows = weight.flatten(1)[:: max(1, len(weight) // _COMPARED_ROWS)].float()
    return torch.nn.functional.normalize(rows, eps=1e-30)


def _paired(layers: Sequence[Layer], narrowed: Sequence[_Narrowed]) -> dict[Layer, _Narrowed]:
    """By their values, since quantizers rename and reorder what they touch."""
    sketches: dict[Any, dict[Layer, Tensor]] = defaultdict(dict)
    for layer in layers:
        sketches[layer.role, layer.weight.shape][layer] = _sketch(layer.weight)
    pairs: dict[Layer, _Narrowed] = {}
    for one in narrowed:
        weight = one.change.weight()
        sketch = _sketch(weight)
        likeness = {
            # Rows of zeros, such as padding's, say nothing.
            layer: float((own * sketch).sum(1).abs().sum() / own.square().sum().clamp(min=1))
            for layer, own in sketches[one.how.role, weight.shape].items()
        }
        best = max(likeness, key=lambda layer: (likeness[layer], layer not in pairs), default=None)
        if best and likeness[best] >= _LEAST_LIKENESS:
            pairs.setdefault(best, one)
    return pairs


def _before_folding(layer: Layer, change: Change) -> Change:
    """PT2E folds a batch norm into the layer before it, which scales each row. Undo that."""
    if not any("batch_norm" in ops.kind(user) for _, node in layer.uses for user in node.users):
        return change
    folded, own = change.weight().flatten(1), layer.weight.float().flatten(1)
    factors = (folded * own).sum(1, keepdim=True) / own.square().sum(1, keepdim=True)
    unfolded = (folded / factors).where(factors.abs() > 0, own).view(layer.weight.shape)
    return change._replace(weight=lambda: unfolded)
