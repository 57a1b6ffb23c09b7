"""Fences, which let neighbours share a delegate call that the backend would mishandle together.

Without one, `bad_neighbours.py` has to put such a pair into separate calls.
"""

from __future__ import annotations

from torch.fx import Node

from unclone.backends.xnnpack import converts
from unclone.backends.xnnpack.copy_config import DELEGATED_KINDS
from unclone.backends.xnnpack.forms import common
from unclone.backends.xnnpack.guards import bad_neighbours, claims, faults
from unclone.fx_passes.core import ops, quantization
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def fence_quantization(rewriter: Rewriter) -> None:
    """Run it after each quantized operator has got a dequantize of its own."""
    if not common.delegates_casts(rewriter):
        return
    for node in rewriter.calls(quantization.DEQUANTIZE_PER_TENSOR):
        if _misleads_the_backend(node):
            readers = sorted(node.users)
            fenced = converts.fence(rewriter.before(readers[0]), node)
            for reader in filter(lambda reader: reader.op != "output", readers):
                rewriter.rewire(reader, node, fenced)
    for node in rewriter.calls(quantization.QUANTIZE_PER_TENSOR):
        source = ops.first(node)
        if bad_neighbours.is_float_conv1d(bad_neighbours.producer(source)):
            rewriter.rewire(node, source, converts.fence(rewriter.before(node), source))


@rule(Dialect.EDGE, exact=True, in_bodies=False)
def fence_repeated_parts(rewriter: Rewriter) -> None:
    """XNNPACK's partitioner takes a join only of two or more different tensors."""
    if not common.delegates_casts(rewriter):
        return
    for node in rewriter.calls("cat"):
        first, *others = ops.nodes_in(node.args[0])
        if set(others) == {first} and common.is_fit(rewriter, first, node):
            again = converts.fence(rewriter.before(node), first)
            node.update_arg(0, [first, *[again] * len(others)])


def _misleads_the_backend(dequantize: Node) -> bool:
    first, *others = readers = list(dequantize.users)
    if ops.first(dequantize).op == "placeholder" or any(map(_has_integer_weights, readers)):
        return False
    if others:
        return any(ops.kind(reader) in DELEGATED_KINDS for reader in readers)
    if ops.kind(first) == "constant_pad_nd":
        return not claims.is_quantized_operator(first)
    return bad_neighbours.is_float_conv1d(first) or faults.changes_scale_by_moving(first)


def _has_integer_weights(layer: Node) -> bool:
    return any(map(quantization.is_dequantize, faults.packed_operands(layer)))
