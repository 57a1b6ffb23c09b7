"""The order of the forms: equal ways to write an operator, which XNNPACK takes or runs faster."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from unclone.backends import registry
from unclone.backends.xnnpack.forms import (
    arithmetic,
    casts,
    convolutions,
    fences,
    folds,
    gathers,
    norms,
    parts,
    repairs,
    rotations,
    sampling,
    spare_rows,
    volumes,
)
from unclone.backends.xnnpack.guards import claims, quantized_weights
from unclone.backends.xnnpack.partitioning import weight_only
from unclone.fx_passes.copies.chains import merge_chains
from unclone.fx_passes.copies.constants import drop_unused_weights, folding
from unclone.fx_passes.core.rule import until_stable
from unclone.fx_passes.passes import CopyPass

BEFORE_EDGE = (
    quantized_weights.widen_quantized_linears,
    quantized_weights.make_weights_packable,
    weight_only.multiply_widened_weights_from_the_left,
    arithmetic.mean_squares_to_linears,
    folds.folds_to_sums,
    spare_rows.add_a_sample_to_batches,
    spare_rows.add_a_row_to_products,
)


class JoinPartitions(CopyPass):
    """For Edge programs bound for XNNPACK, after `RemoveCopies`.

    Give it the same `keep_portable` as the partitioner, so that it leaves those operators whole.
    """

    def __init__(self, *, keep_portable: Iterable[str] = (), **settings: Any) -> None:
        super().__init__(**settings)
        # Without a partitioner, the forms use none of our own operators.
        backend = registry.named("xnnpack")
        self.options = replace(self.options, left_alone=frozenset(keep_portable), backend=backend)

    rules = (
        volumes.convolve_planes,
        sampling.sample_whole_pixels,
        arithmetic.parts_to_slices,
        rotations.rotate_by_halves,
        parts.slice_weights,
        parts.convolve_parts,
        parts.multiply_parts,
        convolutions.split_large_depthwise,
        convolutions.convolve_as_product,
        norms.spell_out_layer_norms,
        norms.spell_out_group_norms,
        gathers.spell_out_gathers,
        arithmetic.row_means_to_pooling,
        casts.widen_float16_operators,
        arithmetic.scalars_to_tensors,
        arithmetic.products_to_batches,
        repairs.pack_convolution_weights,
        repairs.pass_infinity_through_logs,
        until_stable([merge_chains]),
        drop_unused_weights,
        # Earlier folds have used up the allowed growth of the file. Folding scalars needs none.
        folding(growth=0),
        repairs.restore_nchw_before_quantizing,
        fences.fence_repeated_parts,
        claims.dequantize_for_each_reader,
        casts.casts_to_converts,
        casts.round_rows_by_converting,
        fences.fence_quantization,
        quantized_weights.mark_weights,
        repairs.pack_stored_views,
        repairs.name_constants_for_each_reader,
    )
