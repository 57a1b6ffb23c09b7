"""Why an operator runs on a portable kernel, in the words of whatever turned it down."""

from __future__ import annotations

import torch
from torch.fx import Node

from unclone.backends.xnnpack.copy_config import DELEGATED_KINDS
from unclone.fx_passes.core import compat, ops, shapes

# What ExecuTorch's configs say of a wrong dtype, of mixed ones, and of a tensor that may be empty.
_VAGUE = "invalid dtype"


def without_a_config(node: Node) -> str:
    if ops.kind(node) not in DELEGATED_KINDS:
        return "XNNPACK has no such operator"
    return "XNNPACK's partitioner does not take this variant of the operator"


def of_a_config(node: Node) -> str:
    """Why a partitioner config turned `node` down. Ask at once: it keeps only its last reason."""
    said = compat.last_objection_to(node)
    if said != _VAGUE:
        return f"XNNPACK's partitioner turns it down{f': {said}' if said else ''}"
    tensors = filter(shapes.is_tensor, (node, *node.all_input_nodes))
    dtypes = {shapes.value(tensor).dtype for tensor in tensors}
    if dtypes in ({torch.float32}, {torch.float16}):
        return "XNNPACK takes no empty tensor, and no operand that is a size"
    names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"XNNPACK does not take it in {' with '.join(names)}"
