"""Scales the channels between layers so that each fills the one int8 range that they share.

If a layer's channel is made twice as large, and the layers that read it halve their weights for
it, no float result changes. That also holds across `relu`, pools and a residual stream's additions.
Weights have a scale for each channel, and GPTQ, so they take the unevenness far better.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from unclone.backends.quantization.folding import WeightEditor, has_channels_second
from unclone.backends.quantization.layers import Layer
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.reachability import reachable

_BY_ELEMENT = frozenset("add alias clone leaky_relu relu".split())
_POOLS = "adaptive_avg_pool2d avg_pool2d max_pool2d upsample_bilinear2d upsample_nearest2d".split()
# A channel that the samples hardly use may be larger on other input. So none counts as smaller
# than the median one, and each gets only this power of the factor that would fill the range.
_POWER, _LEAST_SHARE = 0.5, 1e-3


class Stream(NamedTuple):
    """Values whose channels must be scaled alike, with the layers that make and read them."""

    values: list[Node]
    makers: list[Node]
    readers: list[Node]


def _follows_its_operands(node: Node) -> bool:
    """Whether scaling a channel of each operand by a positive number scales that of the result."""
    kind, operands = ops.kind(node), list(filter(shapes.is_tensor, node.all_input_nodes))
    if not shapes.is_tensor(node) or not operands:
        return False
    result, given = shapes.value(node), [shapes.value(one) for one in operands]
    if not all(
        one.dim() > 1 and shapes.same_sizes(one.shape[:2], result.shape[:2]) for one in given
    ):
        return False
    if kind == "mean":
        dims = ops.arguments(node).get("dim") or []
        return bool(dims) and all(dim % given[0].dim() > 1 for dim in dims)
    if kind == "add":
        return all(map(shapes.is_tensor, node.args)) and all(x.dim() == result.dim() for x in given)
    return kind in _BY_ELEMENT or kind in ops.RESHAPES or (kind in _POOLS and result.dim() == 4)


def streams(layers: Collection[Node]) -> Iterator[Stream]:
    """Those that only these layers make and read. Each must have its weight to itself."""

    def neighbours(value: Node) -> list[Node]:
        before = value.all_input_nodes if _follows_its_operands(value) else []
        return [*filter(shapes.is_tensor, before), *filter(_follows_its_operands, value.users)]

    usable, seen = dict.fromkeys(filter(has_channels_second, layers)), set()
    for start in (node for node in usable if node not in seen):
        seen.update(values := list(reachable([start], neighbours)))
        makers = [value for value in values if not _follows_its_operands(value)]
        users = dict.fromkeys(user for value in values for user in value.users)
        readers = [u for u in users if not _follows_its_operands(u) and ops.kind(u) != "sym_size"]
        if all(node in usable for node in (*makers, *readers)):
            yield Stream(values, makers, readers)


def largest_by_channel(value: Tensor) -> Tensor:
    return value.detach().abs().nan_to_num(0, 0).transpose(0, 1).flatten(1).amax(1)


def equalize(
    editor: WeightEditor,
    layers: Mapping[Node, Layer],
    found: Collection[Stream],
    largest: Mapping[Node, Tensor],
) -> None:
    """`largest` has each channel's largest magnitude, for the values that will be rounded."""
    of_rows: dict[Node, Tensor] = {}
    of_columns: dict[Node, Tensor] = {}
    for stream in found:
        own = [largest[one] for one in stream.values if one in largest and largest[one].any()]
        if own:
            shares = torch.stack([one / one.max() for one in own]).amax(0)
            factors = shares.clamp(min=max(float(shares.median()), _LEAST_SHARE)) ** -_POWER
            of_rows |= dict.fromkeys(stream.makers, factors)
            of_columns |= dict.fromkeys(stream.readers, factors)
    for node in {**of_rows, **of_columns}:
        rows, bias = layers[node].weight, editor.bias(node)
        taps = [1] * (rows.dim() - 2)
        if node in of_columns:
            by_groups = of_columns[node].view(-1, 1, rows.shape[1], *taps)
            rows = (rows.unflatten(0, (len(by_groups), -1)) / by_groups).flatten(0, 1)
        if node in of_rows:
            rows = rows * of_rows[node].view(-1, 1, *taps)
            bias = bias if bias is None else bias * of_rows[node]
        editor.replace(node, rows, bias)
