"""Which sizes in a delegate are dynamic. Its graph holds only their upper bounds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.delegates.overlap import ELEMENTWISE
from unclone.backends.xnnpack.relayout.layouts import ONE, Length, Shape
from unclone.fx_passes.core import programs
from unclone.fx_passes.core import shapes as fakes

Shapes = dict[xnn.XnnTensor, Shape]
_WINDOWED = ("Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "AvgPooling2d", "MaxPooling2d")
_SAME_SHAPE = ("Softmax", xnn.CONVERT, "Copy", "PReLU")


def shapes_in(delegate: Any, graph: xnn.XnnGraph) -> Shapes:
    nodes = delegate.original_module.graph.nodes
    sizes = (size for node in nodes for result in fakes.results(node) for size in result.shape)
    # A rewrite moves a dimension of at most 1 freely, which is wrong if the data can make it 0.
    if any(fakes.may_be_zero(size) and fakes.upper_bound(size) == 1 for size in sizes):
        return {}
    given = map(fakes.value, programs.user_inputs(delegate.original_module))
    return shapes_of(
        graph, [[not isinstance(t.shape[dim], int) for dim in fakes.dim_order(t)] for t in given]
    )


def shapes_of(graph: xnn.XnnGraph, inputs: Sequence[Sequence[bool]]) -> Shapes:
    """Each tensor's shape, given which sizes of the delegate's `inputs` are dynamic.

    A result whose declared sizes do not follow from its operands' is left out, with all that is
    computed from it. The runtime infers sizes anew, but a rewrite would trust the wrong ones.
    """
    shapes: Shapes = {}
    for tensor in (*graph.tensors, *(t for one in graph.operators for t in one.tensors)):
        position = tensor.fields["external_id"]
        marks = inputs[position] if position < len(inputs) else ()
        shapes[tensor] = _marked(tensor.dims, [*marks, *[False] * len(tensor.dims)])
    for operator in graph.operators:
        operands = [shapes[operand] for operand in operator.operands if operand in shapes]
        are_known = len(operands) == len(operator.operands)
        inferred = _inferred(operator, operands) if are_known else None
        for result in operator.outputs.values():
            del shapes[result]
        dims = operator.result.dims
        if inferred is not None and [size.bound for size in inferred] == dims:
            shapes[operator.result] = _marked(dims, [size.is_dynamic for size in inferred])
    return shapes


def _marked(dims: Sequence[int], marks: Sequence[bool]) -> Shape:
    return tuple(Length(dim, mark and dim > 1) for dim, mark in zip(dims, marks, strict=False))


def enclosing(shapes: Sequence[Shape]) -> Shape:
    """The largest size in each dimension, counted from the last."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE)
    sizes = [Length(max(column).bound, any(s.is_dynamic for s in column)) for column in columns]
    return tuple(reversed(sizes))


def _inferred(operator: xnn.Operator, operands: list[Shape]) -> Shape | None:
    kind, settings, first = operator.kind, operator.settings, operands[0]
    declared = tuple(map(Length, operator.result.dims))
    if kind in ELEMENTWISE:
        whole = enclosing(operands)
        pairs = (pair for one in operands for pair in zip(one[::-1], whole[::-1], strict=False))
        return whole if all(size in (ONE, most) for size, most in pairs) else None
    if kind == xnn.RESHAPE:
        if math.prod(operator.operands[0].dims) != math.prod(operator.result.dims):
            return None
        varies = any(size.is_dynamic for size in first)
        wanted = zip(settings["new_shape"] or [1], operator.result.dims, strict=False)
        return tuple(Length(given or dim, varies and not given) for given, dim in wanted)
    if kind in _SAME_SHAPE:
        return first
    if kind == "FullyConnected":
        return (*first[:-1], declared[-1])
    if kind == "BatchMatrixMultiply":
        return (*enclosing([shape[:-2] for shape in operands]), first[-2], operands[1][-1])
    if len(first) != len(declared):
        return None
    if kind == xnn.TRANSPOSE:
        return tuple(first[dim] for dim in settings["perm"])
    if kind == xnn.SLICE:
        # A dynamic dimension that is taken whole stays dynamic: the runtime clamps the slice to it.
        sizes = list(zip(first, settings["sizes"], strict=False))
        cuts_dynamic = any(old.is_dynamic and old.bound != new for old, new in sizes)
        return None if cuts_dynamic else tuple(old._replace(bound=new) for old, new in sizes)
    if kind == xnn.PAD:
        pads = zip(first, settings["pre_paddings"], settings["post_paddings"], strict=False)
        return tuple(size._replace(bound=size.bound + pre + post) for size, pre, post in pads)
    if kind.startswith(xnn.JOIN):
        axis, whole = settings["axis"], enclosing(operands)
        if len({shape[:axis] + shape[axis + 1 :] for shape in operands}) > 1:
            return None
        joined = whole[axis]._replace(bound=sum(shape[axis].bound for shape in operands))
        return (*whole[:axis], joined, *whole[axis + 1 :])
    if kind in _WINDOWED:
        inner = [Length(declared[dim].bound, first[dim].is_dynamic) for dim in (1, 2)]
        return (first[0], *inner, first[3] if "Pooling" in kind else declared[3])
    if kind in ("GlobalAvgPooling2d", "StaticResizeBilinear2D"):
        return (first[0], *declared[1:3], first[3])
    return None
