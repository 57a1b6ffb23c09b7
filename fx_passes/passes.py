"""The rewrites as passes for `to_edge_transform_and_lower` and `EdgeProgramManager.transform`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule

from unclone.fx_passes import collector, compat, origin, state, values
from unclone.fx_passes.attention import rewrite_attention
from unclone.fx_passes.broadcasts import multiply_vectors_as_matrices, remove_broadcasts
from unclone.fx_passes.chains import merge_chains
from unclone.fx_passes.clones import remove_clones
from unclone.fx_passes.constants import fold_constants
from unclone.fx_passes.errors import UncloneError
from unclone.fx_passes.identities import remove_identities
from unclone.fx_passes.no_keys import pad_keys_that_may_be_none
from unclone.fx_passes.record import Record
from unclone.fx_passes.rewriter import Options, Rewriter
from unclone.fx_passes.strides import pin_strided_views, standardize_input_layouts
from unclone.fx_passes.traceable import make_traceable
from unclone.fx_passes.updates import rewrite_updates

Rewrite = Callable[[Rewriter], None]

MOST_NODES = 200_000


@collector.paused()
def run_rewrites(
    program: ExportedProgram, rewrites: Sequence[Rewrite], record: Record, options: Options
) -> None:
    """Edit `program`, which must be our own copy."""
    modules = list(origin.graph_modules(program.graph_module))
    origin.stamp(program.graph_module)
    for module in modules:
        rewriter = Rewriter(program, module, record, options)
        for rewrite in rewrites:
            rewrite(rewriter)
            origin.verify_if_asked(module)
        for node in reversed(module.graph.nodes):
            rewriter.erase_unused(node)
    state.sync_outputs(program)
    state.mark_zero_state(program)


def require_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        raise UncloneError(
            f"Expected an ExportedProgram, got {type(program).__name__}. Export a module with "
            "torch.export.export, and give passes to `transform_passes` or `transform`."
        )
    require_size(program.graph_module)


def require_size(module: GraphModule) -> None:
    nodes = sum(len(inner.graph.nodes) for inner in origin.graph_modules(module))
    if nodes > MOST_NODES:
        raise UncloneError(
            f"The program has {nodes:,} nodes and the limit is {MOST_NODES:,}. Split it into "
            "several methods, or write its unrolled loops with `scan`."
        )


class CopyPass(ExportedProgramPassBase):
    """Takes an ATen or Edge program and returns an edited copy. `record` lists the decisions.

    `exact` keeps only bit-exact rewrites. `constant_buffers` promises that no other method
    updates a buffer that this one only reads, so that such buffers can be folded.
    """

    rewrites: ClassVar[tuple[Rewrite, ...]] = ()
    needs_functional: ClassVar[bool] = False
    growth: ClassVar[float] = Options.growth

    def __init__(
        self, *, exact: bool = False, constant_buffers: bool = False, record: Record | None = None
    ) -> None:
        inputs = values.WEIGHTS_AND_BUFFERS if constant_buffers else values.WEIGHTS
        self.options = Options(exact, inputs, self.growth)
        self.record = Record() if record is None else record

    def __call__(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return self.call(exported_program)

    @collector.paused()
    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        require_program(exported_program)
        is_aten = exported_program.dialect != "EDGE"
        if self.needs_functional and is_aten and not state.is_functional(exported_program):
            program = state.functionalize(exported_program)
        else:
            program = compat.copy_program(exported_program)
        run_rewrites(program, self.rewrites, self.record, self.options)
        return ExportedProgramPassResult(program, True)


class RemoveClones(CopyPass):
    """Removes clones that change nothing."""

    rewrites = (remove_clones,)


class RemoveIdentities(CopyPass):
    """Removes the operators that are clones in disguise."""

    rewrites = (remove_identities,)


class MergeChains(CopyPass):
    """Merges chains of views and of permutes."""

    rewrites = (merge_chains,)


class RemoveBroadcasts(CopyPass):
    """Leaves broadcasting to the consumers."""

    rewrites = (multiply_vectors_as_matrices, remove_broadcasts)


class FoldConstants(CopyPass):
    """Computes at export time what depends on constants alone."""

    rewrites = (fold_constants,)


class RewriteAttention(CopyPass):
    """Writes attention without copies. It must run before `to_edge`."""

    rewrites = (pad_keys_that_may_be_none, rewrite_attention)


class RewriteUpdates(CopyPass):
    """Turns partial updates into ones that can run in place. It must run before `to_edge`."""

    rewrites = (rewrite_updates, make_traceable)
    needs_functional = True


class RemoveCopies(CopyPass):
    """Every rewrite that applies to an Edge program."""

    # Each removal can expose another: a clone between two permutes hides that they cancel.
    rewrites = (
        remove_clones,
        remove_identities,
        remove_broadcasts,
        merge_chains,
        remove_identities,
        merge_chains,
        remove_clones,
        fold_constants,
    )


BEFORE_DECOMPOSITION: tuple[Rewrite, ...] = (
    pin_strided_views,
    standardize_input_layouts,
    rewrite_updates,
    make_traceable,
    remove_clones,
    remove_identities,
    pad_keys_that_may_be_none,
    rewrite_attention,
    multiply_vectors_as_matrices,
    remove_broadcasts,
    remove_identities,
    fold_constants,
)
