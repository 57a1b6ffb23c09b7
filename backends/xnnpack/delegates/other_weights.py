"""Copies of one linear layer's delegate with other weights, made without lowering each."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from torch import Tensor

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.values import bytes_of

_SCALES = "scale_"


def with_other_weights(
    model: Any, weights: Iterable[tuple[Tensor, Tensor | None]], store: Callable[[str, bytes], None]
) -> list[Any]:
    """Each weight comes with its scales, if it has any. Only their names differ in the graph."""
    blob, delegates = model.processed_bytes, []
    constants = xnn.XnnGraph(blob).fields["constant_data"]
    sizes = {one["named_key"]: one["size"] for one in constants if one.get("named_key")}
    old_names = sorted(sizes, key=lambda name: name.startswith(_SCALES))
    for weight, scales in weights:
        # The backend's own bytes say whether it packs two integers into each, and narrows scales.
        parts = [
            weight if weight.nbytes == sizes[old_names[0]] else NodeVisitor.convert_to_qc4w(weight)
        ]
        if scales is not None:
            is_narrow = 2 * scales.numel() == sizes[old_names[1]]
            parts.append(scales.to(torch.bfloat16 if is_narrow else torch.float32))
        data = [bytes_of(part.contiguous()).numpy().tobytes() for part in parts]
        # XNNPACK's weight cache goes by the name, so that depends on all that is packed.
        name, own = hashlib.sha256(b"".join([blob, *data])).hexdigest(), blob
        for old, content in zip(old_names, data, strict=True):
            assert len(content) == sizes[old]
            new = _SCALES + name if old.startswith(_SCALES) else name
            own = own.replace(old.encode(), new.encode())
            store(new, content)
        delegates.append(copy.copy(model))
        compat.replace_delegate(delegates[-1], own, None)
    return delegates
