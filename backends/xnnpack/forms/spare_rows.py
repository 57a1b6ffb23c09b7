"""Keeps a size that depends on data above 0 where XNNPACK needs that, by one row more.

Its convolutions and pools give an empty batch a result of any height and width, and its batched
product and softmax fail on an empty dimension. The spare row is cut off behind the last layer.
"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.builder import Builder
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.repairs.empty_tensors import empty_dims, with_spare, without_spare

# Each sample of the batch goes through these by itself. Only their first operand has the batch.
_LAYERS = """conv1d conv2d conv_transpose1d conv_transpose2d convolution max_pool2d avg_pool2d
    adaptive_avg_pool2d upsample_bilinear2d group_norm
    _native_batch_norm_legit_no_training""".split()
_REASON = "with one row more, it can run inside XNNPACK even if the data selects none"


@rule(Dialect.ATEN, exact=True, beside_as_strided=False)
def add_a_sample_to_batches(rewriter: Rewriter) -> None:
    # For each value that was cut, the one that still has the spare sample.
    longer: dict[Node, Node] = {}

    def longer_one(build: Builder, node: Node) -> Node:
        if node not in longer:
            # A quantization must stay next to its layer.
            is_passed = ops.kind(node) in quantization.PER_TENSOR
            longer[node] = (
                build.again(node, longer_one(build, ops.first(node)))
                if is_passed
                else with_spare(build, node, [0])
            )
        return longer[node]

    for node in rewriter.calls():
        build, result = rewriter.before(node), _only_result(node)
        if result is None or not empty_dims(result, [0]):
            continue
        if ops.kind(node) in _LAYERS and _is_batched(node) and common.can_compute(rewriter, result):
            new = build.again(node, longer_one(build, ops.first(node)))
            new = new if result is node else build(result.target, new, 0)
        elif _passes_the_spare_on(node, longer):
            args, kwargs = map_arg((node.args, node.kwargs), lambda one: longer.get(one, one))
            new = build(node.target, *args, **kwargs)
        else:
            continue
        cut = build.laid_out_like(without_spare(build, new, [0]), result)
        if rewriter.replace(result, cut, "rewritten", _REASON):
            longer[cut] = new


def _only_result(node: Node) -> Node | None:
    """A norm also gives statistics, which nothing may read."""
    if ops.kind(node) in _LAYERS and [user.args[1:] for user in node.users] == [(0,)]:
        node = node if shapes.is_tensor(node) else next(iter(node.users))
    return node if shapes.is_tensor(node) and shapes.value(node).dim() else None


def _is_batched(layer: Node) -> bool:
    rank, kind = shapes.value(ops.first(layer)).dim(), ops.kind(layer)
    has_sizes = not all(map(shapes.is_tensor, layer.all_input_nodes))
    return not has_sizes and rank == {"1d": 3, "2d": 4}.get(kind[-2:], rank)


def _passes_the_spare_on(node: Node, longer: dict[Node, Node]) -> bool:
    """No arithmetic on floats can fail on the spare sample's values."""
    is_arithmetic = ops.kind(node) in ops.ELEMENTWISE and shapes.value(node).is_floating_point()
    if not (is_arithmetic or ops.kind(node) in quantization.PER_TENSOR):
        return False
    rank, operands = shapes.value(node).dim(), node.all_input_nodes
    return not longer.keys().isdisjoint(operands) and all(
        shapes.is_tensor(one)
        and (one in longer) == (shapes.value(one).dim() == rank and bool(empty_dims(one, [0])))
        for one in operands
    )


@rule(Dialect.ATEN, exact=False, beside_as_strided=False)
def add_a_row_to_products(rewriter: Rewriter) -> None:
    """Zeros add nothing to a product, and minus infinity nothing to a softmax."""
    for node in rewriter.calls("bmm", "matmul", "softmax", "_softmax"):
        build, operands = rewriter.before(node), ops.nodes_in(node.args)
        if not common.can_compute(rewriter, node, *operands):
            continue
        if "softmax" in ops.kind(node):
            rank = shapes.value(node).dim()
            spare = empty_dims(node, [-1]) if rank and node.args[1] in (-1, rank - 1) else []
            padded = [with_spare(build, operands[0], spare, -torch.inf), *node.args[1:]]
        elif min(shapes.value(one).dim() for one in operands) >= 3:
            spare, dims = empty_dims(node, [-2, -1]), [empty_dims(n, [-2, -1]) for n in operands]
            # Both must get the spare term, or neither.
            if (-1 in dims[0]) != (-2 in dims[1]):
                continue
            padded = [with_spare(build, one, own) for one, own in zip(operands, dims, strict=True)]
        else:
            continue
        if padded != list(node.args):
            new = without_spare(build, build(node.target, *padded, **node.kwargs), spare)
            rewriter.replace(node, build.laid_out_like(new, node), "rewritten", _REASON)
