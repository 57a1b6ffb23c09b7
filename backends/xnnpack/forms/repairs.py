"""Equal forms for what XNNPACK's backend refuses, or gets wrong, as it is written."""

from __future__ import annotations

import copy

import torch
from torch.fx import Node

from unclone.backends.xnnpack.forms.common import FLOATS, STAYS_INSIDE
from unclone.backends.xnnpack.guards import bad_neighbours, faults
from unclone.fx_passes.core import compat, ops, programs, quantization, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule
from unclone.fx_passes.core.values import LITERALS, is_plain


@rule(Dialect.EDGE, exact=True)
def pack_convolution_weights(rewriter: Rewriter) -> None:
    """Make channels-last weights contiguous, since XNNPACK's partitioner refuses them."""
    for node in rewriter.calls("convolution"):
        image, weight, *rest = node.args
        assert isinstance(weight, Node)
        if shapes.is_contiguous(shapes.value(weight)) or weight not in rewriter.known:
            continue
        build = rewriter.before(node)
        result = build(node.target, image, build.contiguous(weight), *rest)
        if not shapes.same_layout(shapes.value(result), shapes.value(node)):
            result = rewriter.clone(result, node)
        rewriter.replace(node, result, "rewritten", STAYS_INSIDE)


@rule(Dialect.EDGE, exact=True)
def pass_infinity_through_logs(rewriter: Rewriter) -> None:
    """XNNPACK's logarithm of infinity or NaN is about 88.

    So the input is added to it, scaled down until any finite one is lost in rounding.
    """
    for node in rewriter.calls("log"):
        if shapes.value(x := ops.first(node)).dtype in FLOATS:
            reason = "XNNPACK's own would turn a NaN into a number"
            rewriter.replace(node, rewriter.before(node).trace(_log, x), "rewritten", reason)


def _log(x: torch.Tensor) -> torch.Tensor:
    tiny = x.new_full([], torch.finfo(x.dtype).tiny)
    vanishing = x * tiny * tiny
    return x.log() + vanishing


@rule(Dialect.EDGE, exact=True)
def restore_nchw_before_quantizing(rewriter: Rewriter) -> None:
    """Put a view before a linear's dynamic quantization, if its input may lie as NHWC.

    The backend then returns to NCHW at the view. It would fail to do so after the quantization.
    """
    quantized = {n: quantization.dynamically_quantized_source(n) for n in rewriter.calls("linear")}
    if not any(quantized.values()):
        return
    nhwc = bad_neighbours.may_be_nhwc(rewriter.graph, set(rewriter.graph.nodes))
    for source in dict.fromkeys(source for source in quantized.values() if source in nhwc):
        assert source is not None
        readers = sorted(filter(quantization.takes_part, source.users))
        tensor, build = shapes.value(source), rewriter.before(readers[0])
        if sizes := shapes.view_sizes(tensor.shape):
            restored = build(aten.reshape.default, source, sizes)
        else:
            restored = build.clone(source, list(range(tensor.dim())))
        for reader in readers:
            reader.replace_input_with(source, restored)


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def pack_stored_views(rewriter: Rewriter) -> None:
    """Give a weight that is part of a larger tensor storage of its own."""
    if compat.XNNPACK_STORES_VIEWS:
        return
    for table in (rewriter.program.state_dict, rewriter.program.constants):
        for name, tensor in table.items():
            if is_plain(tensor) and tensor.nbytes != tensor.untyped_storage().nbytes():
                table[name] = copy.copy(tensor)
                table[name].data = tensor.detach().clone()


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def name_constants_for_each_reader(rewriter: Rewriter) -> None:
    """Give each reader of a constant weight its own copy, since ExecuTorch 1.5 loses a shared one.

    The file still holds equal bytes once.
    """
    if compat.DELEGATES_SHARE_CONSTANTS:
        return
    for node, spec, tensor in list(programs.stored(rewriter.program)):
        is_weight = any(node in faults.packed_operands(user) for user in node.users)
        if is_weight and spec.kind in LITERALS:
            for user in list(node.users)[1:]:
                rewriter.rewire(user, node, rewriter.add_constant(node.name, tensor, node))
