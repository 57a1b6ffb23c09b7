"""Group, instance and layer norm as means and elementwise operators.

The variance is taken of centred values, so a large mean costs no accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.layers import Convolution
from unclone.backends.xnnpack.forms.load_limit import LoadLimit
from unclone.fx_passes.core import axes, ops, origin, quantization, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# How many operators each norm becomes, with the transposes that the backend adds.
_GROUP_OPERATORS = 24
_ROW_OPERATORS = 8
_KEEP_ROWS = ("view", "permute", "slice", "index_select", "clone")


def _results(rewriter: Rewriter, *kinds: str) -> Iterator[tuple[Node, Node]]:
    """Each norm whose statistics nothing reads, with its result."""
    for node in rewriter.calls(*kinds):
        result, *others = node.users
        if others or ops.kind(result) != "getitem" or result.args[1] != 0:
            continue
        operands = filter(shapes.is_tensor, node.all_input_nodes)
        if obstacle := common.why_unfit(rewriter, ops.first(node), result):
            origin.note_objection(node, obstacle)
        elif not common.can_compute(rewriter, *operands):
            origin.note_objection(node, "in float16, only `lower` and the recipe rewrite it")
        else:
            yield node, result


def _replace(
    rewriter: Rewriter, norm: Node, result: Node, form: Callable[..., Tensor], *settings: Any
) -> None:
    args = ops.arguments(norm)
    affine = (args[n] and common.widened(rewriter, args[n], result) for n in ("weight", "bias"))
    common.replace(rewriter, ops.first(norm), result, form, *affine, args["eps"], *settings)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def spell_out_group_norms(rewriter: Rewriter) -> None:
    limit = LoadLimit(rewriter.graph)
    for node, result in _results(rewriter, "native_group_norm", "_native_batch_norm_legit"):
        source, args = ops.first(node), ops.arguments(node)
        batch, channels, *image = shapes.value(source).shape
        is_instance_norm = (
            "running_mean" not in args and args.get("training") and shapes.equal(batch, 1)
        )
        if not isinstance(channels, int) or not ("group" in args or is_instance_norm):
            continue
        if len(image) != 2 and shapes.view_sizes([batch, *image]) is None:
            continue
        costs = common.costs(rewriter)
        saved = costs.portable_group_norm_element * common.elements(source)
        spent = _GROUP_OPERATORS * costs.operator
        if common.is_worthwhile(rewriter, node, result, saved, spent, limit):
            is_quantized = quantization.is_dequantize(source)
            _replace(rewriter, node, result, _group_norm, args.get("group", channels), is_quantized)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, groups: int, quantized: bool
) -> Tensor:
    batch, channels, *image = shape = x.shape

    def within_groups(kernel: Tensor, values: Tensor) -> Tensor:
        """A grouped convolution needs no reshape, so it takes any dynamic size."""
        layer = Convolution(kernel, None, [1, 1], [0, 0], [1, 1], groups)
        return values if groups == channels else layer(values)

    def group_means(images: Tensor) -> Tensor:
        averaging = torch.full([groups, channels // groups, 1, 1], groups / channels)
        return within_groups(averaging, images.mean([2, 3], keepdim=True))

    def by_channel(values: Tensor) -> Tensor:
        return within_groups(torch.ones(channels, 1, 1, 1), values)

    is_coarse, x = quantized or x.dtype != torch.float32, x.to(torch.float32)
    x = x if len(image) == 2 else x.reshape(batch, channels, math.prod(image), 1)
    centred = x - by_channel(group_means(x))
    variance = group_means(centred * centred)
    # A long sum of large values is rounded. The mean of what is left corrects that, which an input
    # of 8 or 16 bits is too coarse to need.
    if not is_coarse:
        rest = group_means(centred)
        variance = (variance - rest * rest).abs()
    weight = None if weight is None else weight.reshape(1, channels, 1, 1)
    bias = None if bias is None else bias.reshape(1, channels, 1, 1)
    scale = by_channel((variance + x.new_full([], eps)).rsqrt())
    scale = scale if weight is None else scale * weight
    if not is_coarse:
        excess = by_channel(rest) * scale
        bias = -excess if bias is None else bias - excess
    return (centred * scale if bias is None else centred * scale + bias).reshape(shape)


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def spell_out_layer_norms(rewriter: Rewriter) -> None:
    limit = LoadLimit(rewriter.graph)
    for node, result in _results(rewriter, "native_layer_norm"):
        source, args = ops.first(node), ops.arguments(node)
        row = args["normalized_shape"]
        can_flatten = len(row) == 1 or shapes.view_sizes(shapes.value(source).shape) is not None
        if ops.nodes_in(row) or not can_flatten:
            continue
        count, width, costs = common.elements(source), math.prod(row), common.costs(rewriter)
        saved = costs.portable_layer_norm_row * count / width
        saved += costs.portable_half_element * count * (shapes.value(source).dtype != torch.float32)
        linears = _takers_of_affine(rewriter, node, result)
        has_affine = not linears and args["weight"] is not None
        spent = costs.layer_norm_element * (1 + has_affine) * count
        spent += _ROW_OPERATORS * costs.operator
        if width > common.WIDEST_SUM:
            origin.note_objection(node, "XNNPACK would lose accuracy in summing rows of this width")
        elif common.is_worthwhile(rewriter, node, result, saved, spent, limit):
            _move_affine_into(rewriter, node, linears)
            _replace(rewriter, node, result, _layer_norm, row)


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, row: list[int]
) -> Tensor:
    """A row's mean is a product, which needs no reshape, unlike XNNPACK's pooling."""
    width = math.prod(row)
    averaging = torch.full([1, width], 1 / width).float()
    rows = x.to(torch.float32).reshape(*x.shape[: -len(row)], width)
    # Less its first element, a row of equal values is exactly zero, and no row has a large mean.
    # Around a slice of an image, the backend would change the layout.
    rows = rows - (linear(rows, torch.eye(1, width).float()) if rows.dim() == 4 else rows[..., :1])
    centred = rows - linear(rows, averaging)
    variance = linear(centred * centred, averaging, torch.full([1], eps).float())
    normed = (centred * variance.rsqrt()).reshape(x.shape)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


def _takers_of_affine(rewriter: Rewriter, node: Node, result: Node) -> list[Node]:
    """The linear layers that alone read the result, if their weights can take the norm's."""
    args = ops.arguments(node)
    linears = _linear_readers(result) if len(args["normalized_shape"]) == 1 else None
    # In float16, a product of two weights could fall out of range.
    if not linears or args["weight"] is None or shapes.value(result).dtype != torch.float32:
        return []
    weights = [args["weight"], args["bias"], *(layer.args[1:] for layer in linears)]
    if not all(weight in rewriter.known for weight in ops.nodes_in(weights)):
        return []
    # A weight that is read elsewhere too would be stored twice.
    is_shared = any(len(ops.arguments(layer)["weight"].users) > 1 for layer in linears)
    return [] if is_shared else linears


def _move_affine_into(rewriter: Rewriter, node: Node, linears: list[Node]) -> None:
    if not linears:
        return
    scale, shift = ops.arguments(node)["weight"], ops.arguments(node)["bias"]
    value = rewriter.known.compute
    for layer in linears:
        rows, weight, bias = ops.arguments(layer).values()
        if shift is not None:
            moved = value(weight).double() @ value(shift).double()
            moved = moved if bias is None else moved + value(bias)
            bias = rewriter.constant(moved.float(), layer)
        weight = rewriter.constant((value(weight) * value(scale)).float(), layer)
        layer.args = tuple(ops.nodes_in([rows, weight, bias]))
        layer.kwargs = {}
    node.update_arg(2, None)
    node.update_arg(3, None)


def _linear_readers(rows: Node) -> list[Node] | None:
    """None unless each whole row, wherever it is moved, ends as the input of a linear layer."""
    linears: list[Node] = []
    for user in rows.users:
        kind = ops.kind(user)
        if kind not in ("linear", *_KEEP_ROWS) or rows in ops.nodes_in(user.args[1:]):
            return None
        if kind == "linear":
            linears.append(user)
            continue
        feeds = axes.feeding(user, shapes.value(user).dim() - 1)
        if [feed.axis for feed in feeds] != [shapes.value(rows).dim() - 1]:
            return None
        if (later := _linear_readers(user)) is None:
            return None
        linears += later
    return linears
