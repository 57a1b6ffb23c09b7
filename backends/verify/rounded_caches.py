"""What a program means with a narrow cache: its attentions see each key and value rounded."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.fx_passes.attention.cache_rounding import LARGEST_INTEGER, SMALLEST_SCALE
from unclone.fx_passes.attention.cache_storage import PagedCache
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.builder import Builder, aten


def with_rounded_caches(
    methods: Mapping[str, ExportedProgram], caches: Sequence[PagedCache]
) -> dict[str, ExportedProgram]:
    """Copies of the programs. The caches themselves stay as the user wrote them."""
    dtypes = {read: cache.dtype for cache in caches for read in cache.rounded_for}
    copies = {name: declared_sizes.independent_copy(method) for name, method in methods.items()}
    for name, method in copies.items():
        for node in list(programs.all_nodes(method.graph_module)):
            for at in (1, 2) if ops.kind(node) == "scaled_dot_product_attention" else ():
                if dtype := dtypes.get((name, origin.of(node).node, at)):
                    node.update_arg(at, _rounded(Builder(node), node.args[at], dtype))  # type: ignore[arg-type]
        programs.sync_outputs(method)
    return copies


def _rounded(build: Builder, cache: Node, dtype: torch.dtype) -> Node:
    own_dtype = shapes.value(cache).dtype
    if dtype != torch.int8:
        return build.cast(build.cast(cache, dtype), own_dtype)
    # With these operators, verification allows for a step that flips.
    importlib.import_module(compat.QUANTIZED_OPERATORS)
    library, wide = torch.ops.quantized_decomposed, build.cast(cache, torch.float32)
    whole_steps = (1.0, 0, -LARGEST_INTEGER, LARGEST_INTEGER, torch.int8)
    peaks = build(aten.amax.default, build(aten.abs.default, wide), [-1], True)
    scales = build(
        aten.clamp.default, build(aten.div.Scalar, peaks, LARGEST_INTEGER), SMALLEST_SCALE
    )
    steps = build(
        library.quantize_per_tensor.default, build(aten.div.Tensor, wide, scales), *whole_steps
    )
    steps = build(library.dequantize_per_tensor.default, steps, *whole_steps)
    return build.cast(build(aten.mul.Tensor, steps, scales), own_dtype)
