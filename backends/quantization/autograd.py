"""Lets gradients flow through a model that was written for inference, with updates in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.fx_passes import state
from unclone.fx_passes.core import ops, programs
from unclone.fx_passes.core.lazy_weights import LazyWeight

_SEVERAL_VIEWS = frozenset("chunk split split_with_sizes tensor_split unbind".split())


def as_autograd_allows(method: ExportedProgram) -> ExportedProgram:
    """Autograd refuses `out=`, and a write to one of the views that `split` and its like give."""
    nodes = list(programs.all_nodes(method.graph_module))
    writers = [node for node in nodes if ops.written(node)]
    has_several_views = any(ops.kind(node) in _SEVERAL_VIEWS for node in nodes)
    is_refused = any(has_several_views or "out" in node.kwargs for node in writers)
    return state.functionalize(method) if is_refused else method


def with_copies_for_autograd(
    model: Callable[[Any], list[Tensor]], unchanging: Iterable[Tensor]
) -> Callable[[Any], list[Tensor]]:
    """The backward pass gets its own copy of what it needs, which the model may overwrite."""
    addresses = {
        one.untyped_storage().data_ptr() for one in unchanging if not isinstance(one, LazyWeight)
    }

    def keep(tensor: Tensor) -> Tensor:
        # Neither a lazy weight has memory, nor what autograd traces a branch or a loop with.
        if type(tensor) is not Tensor:
            return tensor
        tensor = tensor.detach()
        return tensor if tensor.untyped_storage().data_ptr() in addresses else tensor.clone()

    def run(sample: Any) -> list[Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
            return model(sample)

    return run
