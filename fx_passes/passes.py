"""The rewrites as passes for `to_edge_transform_and_lower` and `EdgeProgramManager.transform`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from unclone.fx_passes import state
from unclone.fx_passes.attention.filled_part import attend_over_filled_part
from unclone.fx_passes.attention.no_keys import pad_keys_that_may_be_none
from unclone.fx_passes.attention.products import rewrite_attention
from unclone.fx_passes.conditions import declared_sizes
from unclone.fx_passes.conditions.assertions import settle_assertions
from unclone.fx_passes.control_flow.hoisting import hoist_invariants, project_all_turns_at_once
from unclone.fx_passes.copies.broadcasts import remove_broadcasts, spell_out_copies
from unclone.fx_passes.copies.chains import merge_chains
from unclone.fx_passes.copies.clones import remove_clones
from unclone.fx_passes.copies.constants import fold_constants
from unclone.fx_passes.copies.early_slices import slice_early
from unclone.fx_passes.copies.identities import remove_identities
from unclone.fx_passes.copies.permuted_stretches import cancel_permutes_across
from unclone.fx_passes.copies.repeats import share_masks, share_repeats
from unclone.fx_passes.copies.swappable_products import join_swappable_products
from unclone.fx_passes.copies.updates import rewrite_updates
from unclone.fx_passes.copies.vector_products import multiply_vectors_as_matrices
from unclone.fx_passes.core import collector, compat, origin, programs, values
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter
from unclone.fx_passes.core.rule import Rule, until_stable
from unclone.fx_passes.repairs import (
    alpha,
    complex_numbers,
    embeddings,
    empty_tensors,
    frozen_scales,
    integers,
    kernel_limits,
    lone_numbers,
    narrow_sums,
    special_values,
    strides,
    traceable,
)

_REMOVALS = (remove_clones, remove_identities)
_BROADCASTS = (alpha.scale_apart, remove_broadcasts)


@collector.paused()
@compat.unset_fake_temporarily()
def run_rules(
    program: ExportedProgram, rules: Sequence[Rule], record: Record, options: Options
) -> None:
    """Edit `program`, which must be our own copy. Rules may compute with its real weights."""
    modules = list(programs.graph_modules(program.graph_module))
    origin.stamp(program.graph_module)
    for module in modules:
        rewriter = Rewriter(program, module, record, options)
        for one in rules:
            one(rewriter)
        for node in reversed(module.graph.nodes):
            rewriter.erase_unused(node)
    programs.sync_outputs(program)
    state.mark_zero_state(program)


class CopyPass(ExportedProgramPassBase):
    """Takes an ATen or Edge program and returns an edited copy. `record` lists the decisions.

    `exact` keeps only bit-exact rewrites. `constant_buffers` promises that no other method
    updates a buffer that this one only reads, so that such buffers can be folded.
    """

    rules: ClassVar[tuple[Rule, ...]] = ()
    needs_functional: ClassVar[bool] = False

    def __init__(
        self,
        *,
        exact: bool = False,
        constant_buffers: bool = False,
        record: Record | None = None,
    ) -> None:
        inputs = values.WEIGHTS_AND_BUFFERS if constant_buffers else values.WEIGHTS
        self.options = Options(exact, inputs)
        self.record = Record() if record is None else record

    def __call__(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return self.call(exported_program)

    @collector.paused()
    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        programs.require_program(exported_program)
        is_aten = exported_program.dialect != "EDGE"
        if self.needs_functional and is_aten and not state.is_functional(exported_program):
            program = state.functionalize(exported_program)
        else:
            program = declared_sizes.independent_copy(exported_program)
        run_rules(program, self.rules, self.record, self.options)
        return ExportedProgramPassResult(program, True)


class RemoveClones(CopyPass):
    """Removes clones that change nothing."""

    rules = (remove_clones,)


class RemoveIdentities(CopyPass):
    """Removes the operators that are clones in disguise."""

    rules = (remove_identities,)


class MergeChains(CopyPass):
    """Merges chains of views and of permutes."""

    rules = (merge_chains,)


class RemoveBroadcasts(CopyPass):
    """Leaves broadcasting to the consumers."""

    rules = (multiply_vectors_as_matrices, spell_out_copies, *_BROADCASTS)


class FoldConstants(CopyPass):
    """Computes at export time what depends on constants alone."""

    rules = (fold_constants,)


class RewriteAttention(CopyPass):
    """Writes attention without copies. It must run before `to_edge`."""

    rules = (pad_keys_that_may_be_none, rewrite_attention)


class RewriteUpdates(CopyPass):
    """Turns partial updates into ones that can run in place. It must run before `to_edge`."""

    rules = (rewrite_updates, traceable.make_traceable)
    needs_functional = True


class RemoveCopies(CopyPass):
    """Every rewrite that applies to an Edge program."""

    # Each removal can expose another: a clone between two permutes hides that they cancel.
    rules = (
        kernel_limits.crop_by_slicing,
        integers.divide_by_flooring,
        integers.multiply_out_powers,
        integers.count_in_whole_steps,
        integers.leave_integers_unrounded,
        kernel_limits.cast_for_kernels,
        empty_tensors.spare_kernels_empty_tensors,
        kernel_limits.sum_on_the_general_path,
        kernel_limits.accumulate_numbers_as_vectors,
        special_values.place_nans,
        special_values.keep_draws_below_one,
        special_values.scale_what_dropout_keeps,
        until_stable([*_REMOVALS, spell_out_copies, *_BROADCASTS, merge_chains]),
        # After the broadcasts have gone, since it needs some.
        complex_numbers.complete_complex_kernels,
        hoist_invariants,
        fold_constants,
    )


BEFORE_DECOMPOSITION: tuple[Rule, ...] = (
    strides.pin_strided_views,
    strides.standardize_input_layouts,
    narrow_sums.widen_scattered_sums,
    rewrite_updates,
    traceable.make_traceable,
    # Attention looks through what these leave, and they find more in what it builds.
    until_stable(_REMOVALS),
    hoist_invariants,
    project_all_turns_at_once,
    share_repeats,
    join_swappable_products,
    embeddings.drop_padding_indices,
    embeddings.fit_tables_to_kernels,
    kernel_limits.widen_indices,
    kernel_limits.unfold_numbers_as_vectors,
    frozen_scales.freeze_scales,
    pad_keys_that_may_be_none,
    attend_over_filled_part,
    slice_early,
    share_masks,
    rewrite_attention,
    multiply_vectors_as_matrices,
    until_stable([*_BROADCASTS, *_REMOVALS]),
    fold_constants,
    settle_assertions,
    lone_numbers.widen_extreme_scalings,
    lone_numbers.keep_narrow_dtypes,
    lone_numbers.keep_numbers_double,
)
# Remove these before `to_edge`, which traces every node about twenty times.
AFTER_PAGING: tuple[Rule, ...] = (
    cancel_permutes_across,
    merge_chains,
    share_repeats,
    fold_constants,
)
