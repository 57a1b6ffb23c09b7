"""Group, instance and layer norm as means and elementwise operators.

The variance is taken of centred values, so a large mean costs no accuracy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.forms.load_limit import LoadLimit
from unclone.fx_passes.core import axes, ops, origin, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule

# How many operators each norm becomes, with the transposes that the backend adds.
_GROUP_OPERATORS = 24
_ROW_OPERATORS = 12
# A layer norm's row is averaged as an image with up to this many channels, its lanes.
_MOST_LANES = 32
# A lane is added up in one run, whose rounding grows with its length.
_LONGEST_LANE = 64
_KEEP_ROWS = ("view", "permute", "slice", "index_select", "clone")


def _results(rewriter: Rewriter, *kinds: str) -> Iterator[tuple[Node, Node]]:
    """Each norm whose statistics nothing reads, with its result."""
    for node in rewriter.calls(*kinds):
        result, *others = node.users
        if others or ops.kind(result) != "getitem" or result.args[1] != 0:
            continue
        operands = filter(shapes.is_tensor, node.all_input_nodes)
        if obstacle := common.why_not_plain_float(rewriter, ops.first(node), result):
            origin.note_objection(node, obstacle)
        elif all(shapes.value(operand).dtype == torch.float32 for operand in operands):
            yield node, result


def _mean(build: Builder, images: Node) -> Node:
    return build(aten.mean.dim, images, [2, 3], True)


def _inverse_deviation(build: Builder, variance: Node, eps: float) -> Node:
    shifted = build(aten.add.Tensor, variance, build.full([], eps, torch.float32))
    return build(aten.rsqrt.default, shifted)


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
        saved += common.calls_saved(rewriter, source, result)
        if common.is_worthwhile(node, saved, _GROUP_OPERATORS * costs.operator, limit):
            common.replace(rewriter, source, result, functools.partial(_group_norm, node))


def _group_norm(node: Node, build: Builder, source: Node) -> Node:
    args = ops.arguments(node)
    batch, channels, *image = shape = shapes.value(source).shape
    groups = args.get("group", channels)
    x = source if len(image) == 2 else _view(build, source, [batch, channels, math.prod(image), 1])
    grouped = [1, groups, channels // groups, 1] if groups < channels else [1, channels, 1, 1]

    def group_means(images: Node) -> Node:
        means = _mean(build, images)
        return (
            _mean(build, _view(build, means, [batch, *grouped[1:]])) if groups < channels else means
        )

    def by_channel(values: Node) -> Node:
        if shapes.value(values).shape[2] != grouped[2]:
            values = build(aten.mul.Tensor, values, build.full([grouped[2], 1], 1, torch.float32))
        return _view(build, values, [batch, channels, 1, 1])

    centred = build(aten.sub.Tensor, x, by_channel(group_means(x)))
    # A long sum of large values is rounded. The mean of what is left corrects that.
    rest = group_means(centred)
    squares = group_means(build(aten.mul.Tensor, centred, centred))
    variance = build(aten.sub.Tensor, squares, build(aten.mul.Tensor, rest, rest))
    scale = _inverse_deviation(build, build(aten.abs.default, variance), args["eps"])
    if args["weight"] is not None:
        scale = build(aten.mul.Tensor, scale, build.view(args["weight"], grouped))
    excess = build(aten.mul.Tensor, rest, scale)
    if args["bias"] is not None:
        excess = build(aten.sub.Tensor, excess, build.view(args["bias"], grouped))
    scaled = build(aten.mul.Tensor, centred, by_channel(scale))
    return _view(build, build(aten.sub.Tensor, scaled, by_channel(excess)), list(shape))


def _view(build: Builder, node: Node, shape: Sequence[shapes.Size]) -> Node:
    if shapes.same_sizes(shapes.value(node).shape, shape):
        return node
    return build(aten.reshape.default, node, shapes.view_sizes(shape))


@rule(Dialect.EDGE, exact=False, in_bodies=False)
def spell_out_layer_norms(rewriter: Rewriter) -> None:
    limit = LoadLimit(rewriter.graph)
    for node, result in _results(rewriter, "native_layer_norm"):
        source, row = ops.first(node), ops.arguments(node)["normalized_shape"]
        if ops.nodes_in(row) or shapes.view_sizes(shapes.value(source).shape) is None:
            continue
        count, width = common.elements(source), math.prod(row)
        lanes = max(n for n in range(1, _MOST_LANES + 1) if width % n == 0)
        costs = common.costs(rewriter)
        saved = costs.portable_layer_norm_row * count / width
        saved += common.calls_saved(rewriter, source, result)
        spent = costs.narrow_pooling * count / lanes + _ROW_OPERATORS * costs.operator
        if width > _LONGEST_LANE * lanes:
            origin.note_objection(node, "XNNPACK would lose accuracy in summing rows of this width")
        elif common.is_worthwhile(node, saved, spent, limit):
            _move_affine_into_readers(rewriter, node, result)
            mean = common.constant(rewriter, torch.full([1, lanes, 1, 1], 1 / lanes), node)
            common.replace(rewriter, source, result, functools.partial(_layer_norm, node, mean))


def _layer_norm(node: Node, mean_of_lanes: Node, build: Builder, source: Node) -> Node:
    """Each row is an image with a few channels, since XNNPACK's pooling is slow on just one."""
    args, shape = ops.arguments(node), list(shapes.value(source).shape)
    width, lanes = math.prod(args["normalized_shape"]), shapes.value(mean_of_lanes).shape[1]

    def row_means(images: Node) -> Node:
        geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        return build(aten.convolution.default, _mean(build, images), mean_of_lanes, None, *geometry)

    rows = _view(build, source, [math.prod(shape) // width, 1, width // lanes, lanes])
    rows = build.permute(rows, [0, 3, 1, 2])
    centred = build(aten.sub.Tensor, rows, row_means(rows))
    variance = row_means(build(aten.mul.Tensor, centred, centred))
    normed = build(aten.mul.Tensor, centred, _inverse_deviation(build, variance, args["eps"]))
    normed = _view(build, build.permute(normed, [0, 2, 3, 1]), shape)
    for operator, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        normed = normed if args[name] is None else build(operator, normed, args[name])
    return normed


def _move_affine_into_readers(rewriter: Rewriter, node: Node, result: Node) -> None:
    """If only linear layers read the result, their weights take the norm's."""
    args = ops.arguments(node)
    scale, shift = args["weight"], args["bias"]
    linears = _linear_readers(result) if len(args["normalized_shape"]) == 1 else None
    if not linears or scale is None:
        return
    weights = [scale, shift, *(weight for linear in linears for weight in linear.args[1:])]
    if not all(weight in rewriter.known for weight in ops.nodes_in(weights)):
        return
    # A weight that is read elsewhere too would be stored twice.
    if any(len(ops.arguments(linear)["weight"].users) > 1 for linear in linears):
        return
    value = rewriter.known.compute
    for linear in linears:
        rows, weight, bias = ops.arguments(linear).values()
        if shift is not None:
            moved = value(weight).double() @ value(shift).double()
            bias = common.constant(rewriter, moved if bias is None else moved + value(bias), linear)
        weight = common.constant(rewriter, value(weight) * value(scale), linear)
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
