"""What a program means with a narrow cache: its attentions see each key and value rounded."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.fx_passes.attention.cache_rounding import LARGEST_INTEGER, SMALLEST_SCALE
from unclone.fx_passes.attention.cache_storage import PagedCache
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs
from unclone.fx_passes.core.builder import Builder


def with_rounded_caches(
    methods: Mapping[str, ExportedProgram], caches: Sequence[PagedCache]
) -> dict[str, ExportedProgram]:
    """Copies of the programs. The caches themselves stay as the user wrote them."""
    dtypes = {read: cache.dtype for cache in caches for read in cache.rounded_for}
    copies = {name: declared_sizes.independent_copy(method) for name, method in methods.items()}
    for name, method in copies.items():
        for node in list(programs.all_nodes(method.graph_module)):
            if ops.kind(node) != "scaled_dot_product_attention":
                continue
            for at in (1, 2):
                if dtype := dtypes.get((name, origin.of(node).node, at)):
                    node.update_arg(at, Builder(node).trace(as_stored, node.args[at], dtype))
        programs.sync_outputs(method)
    return copies


def as_stored(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values as a cache of this dtype gives them back.

    It shares no code with the rewrite that rounds them, since it is what that is checked against.
    """
    if dtype != torch.int8:
        return rows.to(dtype).to(rows.dtype)
    # With these operators, verification allows for a step that flips.
    importlib.import_module(compat.QUANTIZED_OPERATORS)
    library, wide = torch.ops.quantized_decomposed, rows.to(torch.float32)
    whole_steps = (1.0, 0, -LARGEST_INTEGER, LARGEST_INTEGER, torch.int8)
    scales = (wide.abs().amax(-1, keepdim=True) / LARGEST_INTEGER).clamp(min=SMALLEST_SCALE)
    steps = library.quantize_per_tensor.default(wide / scales, *whole_steps)
    return (library.dequantize_per_tensor.default(steps, *whole_steps) * scales).to(rows.dtype)
