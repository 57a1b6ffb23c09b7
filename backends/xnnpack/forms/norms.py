"""Group, instance and layer norm as means and elementwise operators.

The variance is taken of centred values, so a large mean costs no accuracy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.layers import Convolution
from unclone.backends.xnnpack.forms.load_limit import LoadLimit
from unclone.fx_passes.core import axes, ops, origin, quantization, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# Takes the node to build before, the norm's arguments by name, and its input.
Form = Callable[[Rewriter, Node, dict[str, Any], Node], Node]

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


def _replace(rewriter: Rewriter, norm: Node, result: Node, form: Form) -> None:
    def in_float32(_: Builder, source: Node) -> Node:
        args = ops.arguments(norm)
        for name in ("weight", "bias"):
            args[name] = args[name] and common.widened(rewriter, args[name], result)
        return form(rewriter, result, args, common.widened(rewriter, source, result))

    common.replace(rewriter, ops.first(norm), result, in_float32)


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
        is_coarse = shapes.value(source).dtype != torch.float32 or quantization.is_dequantize(
            source
        )
        if common.is_worthwhile(rewriter, node, result, saved, spent, limit):
            _replace(rewriter, node, result, functools.partial(_group_norm, is_coarse))


def _group_norm(
    is_coarse: bool, rewriter: Rewriter, result: Node, args: dict[str, Any], source: Node
) -> Node:
    build = rewriter.before(result)
    batch, channels, *image = shape = shapes.value(source).shape
    groups = args.get("group", channels)
    x = source if len(image) == 2 else _view(build, source, [batch, channels, math.prod(image), 1])

    def within_groups(weight: torch.Tensor, values: Node) -> Node:
        """A grouped convolution needs no reshape, so it takes any dynamic size."""
        layer = Convolution(weight, None, [1, 1], [0, 0], [1, 1], groups)
        return values if groups == channels else layer.apply(rewriter, result, values)

    def group_means(images: Node) -> Node:
        averaging = torch.full([groups, channels // groups, 1, 1], groups / channels)
        return within_groups(averaging, build(aten.mean.dim, images, [2, 3], True))

    def by_channel(values: Node) -> Node:
        return within_groups(torch.ones(channels, 1, 1, 1), values)

    centred = build(aten.sub.Tensor, x, by_channel(group_means(x)))
    variance, rest = group_means(build(aten.mul.Tensor, centred, centred)), None
    # A long sum of large values is rounded. The mean of what is left corrects that, which an input
    # of 8 or 16 bits is too coarse to need.
    if not is_coarse:
        rest = group_means(centred)
        variance = build(aten.sub.Tensor, variance, build(aten.mul.Tensor, rest, rest))
        variance = build(aten.abs.default, variance)
    weight, shift = (
        args[n] and build.view(args[n], [1, channels, 1, 1]) for n in ("weight", "bias")
    )
    variance = build(aten.add.Tensor, variance, build.full([], args["eps"], torch.float32))
    scale = by_channel(build(aten.rsqrt.default, variance))
    scale = build(aten.mul.Tensor, scale, weight) if weight else scale
    if rest:
        excess = build(aten.mul.Tensor, by_channel(rest), scale)
        shift = build(aten.sub.Tensor, shift, excess) if shift else build(aten.neg.default, excess)
    scaled = build(aten.mul.Tensor, centred, scale)
    return _view(build, build(aten.add.Tensor, scaled, shift) if shift else scaled, list(shape))


def _view(build: Builder, node: Node, shape: Sequence[shapes.Size]) -> Node:
    if shapes.same_sizes(shapes.value(node).shape, shape):
        return node
    return build(aten.reshape.default, node, shapes.view_sizes(shape))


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
            _replace(rewriter, node, result, _layer_norm)


def _layer_norm(rewriter: Rewriter, result: Node, args: dict[str, Any], source: Node) -> Node:
    """A row's mean is a product, which needs no reshape, unlike XNNPACK's pooling."""
    build, shape = rewriter.before(result), list(shapes.value(source).shape)
    width = math.prod(args["normalized_shape"])

    def product(rows: Node, *weights: torch.Tensor) -> Node:
        stored = (common.constant(rewriter, weight, result, torch.float32) for weight in weights)
        return build(aten.linear.default, rows, *stored)

    rows = _view(build, source, [*shape[: -len(args["normalized_shape"])], width])
    # Less its first element, a row of equal values is exactly zero, and no row has a large mean.
    if (rank := shapes.value(rows).dim()) == 4:
        # Around a slice of an image, the backend would change the layout.
        firsts = product(rows, torch.eye(1, width))
    else:
        firsts = build(aten.slice.Tensor, rows, rank - 1, 0, 1)
    rows = build(aten.sub.Tensor, rows, firsts)
    centred = build(aten.sub.Tensor, rows, product(rows, torch.full([1, width], 1 / width)))
    squares = build(aten.mul.Tensor, centred, centred)
    variance = product(squares, torch.full([1, width], 1 / width), torch.full([1], args["eps"]))
    normed = build(aten.mul.Tensor, centred, build(aten.rsqrt.default, variance))
    normed = _view(build, normed, shape)
    for operator, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        normed = normed if args[name] is None else build(operator, normed, args[name])
    return normed


def _takers_of_affine(rewriter: Rewriter, node: Node, result: Node) -> list[Node]:
    """The linear layers that alone read the result, if their weights can take the norm's."""
    args = ops.arguments(node)
    linears = _linear_readers(result) if len(args["normalized_shape"]) == 1 else None
    # In float16, a product of two weights could fall out of range.
    if not linears or args["weight"] is None or shapes.value(result).dtype != torch.float32:
        return []
    weights = [args["weight"], args["bias"], *(linear.args[1:] for linear in linears)]
    if not all(weight in rewriter.known for weight in ops.nodes_in(weights)):
        return []
    # A weight that is read elsewhere too would be stored twice.
    is_shared = any(len(ops.arguments(linear)["weight"].users) > 1 for linear in linears)
    return [] if is_shared else linears


def _move_affine_into(rewriter: Rewriter, node: Node, linears: list[Node]) -> None:
    if not linears:
        return
    scale, shift = ops.arguments(node)["weight"], ops.arguments(node)["bias"]
    value = rewriter.known.compute
    for linear in linears:
        rows, weight, bias = ops.arguments(linear).values()
        if shift is not None:
            moved = value(weight).double() @ value(shift).double()
            moved = moved if bias is None else moved + value(bias)
            bias = common.constant(rewriter, moved, linear, torch.float32)
        weight = common.constant(rewriter, value(weight) * value(scale), linear, torch.float32)
        linear.args = tuple(ops.nodes_in([rows, weight, bias]))
        linear.kwargs = {}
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
