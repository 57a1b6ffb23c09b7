"""Which of XNNPACK's operators may get a size that depends on data, and that may then be 0."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from unclone.fx_passes.core import ops, quantization, shapes
from unclone.fx_passes.core.reachability import reachable

# These give the right result, with the right shape, whichever size is 0.
_TAKE_ANY = ops.ELEMENTWISE | {"linear", "addmm", "permute", "view", "unsqueeze", "cat", "slice"}
_TAKE_ANY |= {"constant_pad_nd", "getitem", "clone"}
# For these, only some dimensions must not be 0. PyTorch refuses an image without pixels too.
_LAYERS = ("convolution", "max_pool2d", "avg_pool2d")
_NEEDS = {
    **dict.fromkeys(_LAYERS, slice(2)),
    "_softmax": slice(-1, None),
}


def why_too_empty(node: Node) -> str | None:
    if ops.kind(node) == "constant_pad_nd" and _pads_no_pixels_for_a_layer(node):
        return "XNNPACK would leave it to the next layer, which fails on an image without pixels"
    if ops.kind(node) in _TAKE_ANY or quantization.takes_part(node):
        return None
    tensors = (one for value in (node, *node.all_input_nodes) for one in shapes.results(value))
    dims = _NEEDS.get(ops.kind(node), slice(None))
    if any(shapes.may_be_zero(size) for tensor in tensors for size in tensor.shape[dims]):
        return "a size that depends on data may be 0 here, which XNNPACK gets wrong"
    return None


def _pads_no_pixels_for_a_layer(pad: Node) -> bool:
    def passing_on(node: Node) -> Iterable[Node]:
        return (
            node.users if node is pad or ops.is_copy(node) or quantization.takes_part(node) else ()
        )

    sizes = zip(shapes.value(ops.first(pad)).shape, shapes.value(pad).shape, strict=True)
    is_filled = [shapes.may_be_zero(old) and not shapes.equal(old, new) for old, new in sizes]
    return any(
        # A spare sample is no padding of the image.
        any(is_filled[ops.first(layer) is pad or quantization.is_dequantize(ops.first(layer)) :])
        for layer in reachable([pad], passing_on)
        if ops.kind(layer) in _LAYERS
    )
