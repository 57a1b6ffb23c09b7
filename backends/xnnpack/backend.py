"""XNNPACK as a backend: everything that the pipeline and the planner do for it."""

from __future__ import annotations

import copy
from dataclasses import replace

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import EdgeProgramManager

from unclone.backends.backend import MOST_OVER_READ, Backend, Owner, When, edit_delegates
from unclone.backends.xnnpack import own_operators
from unclone.backends.xnnpack.converts import undo_portable_converts
from unclone.backends.xnnpack.costs import X86, Costs
from unclone.backends.xnnpack.delegates.copies import copies_in
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData
from unclone.backends.xnnpack.delegates.float16_weights import narrow_convolution_weights
from unclone.backends.xnnpack.delegates.merged_linears import merge_linears
from unclone.backends.xnnpack.delegates.other_weights import with_other_weights
from unclone.backends.xnnpack.delegates.overlap import may_overwrite
from unclone.backends.xnnpack.delegates.pixel_blocks import convolve_in_blocks
from unclone.backends.xnnpack.delegates.weight_cache import name_packed_weights
from unclone.backends.xnnpack.forms.attention import attend_in_pieces
from unclone.backends.xnnpack.forms.passes import BEFORE_EDGE, JoinPartitions
from unclone.backends.xnnpack.partitioning import quick_compilation
from unclone.backends.xnnpack.partitioning.bodies import delegate_bodies
from unclone.backends.xnnpack.partitioning.partitioner import CopyAwarePartitioner, made_copy_aware
from unclone.backends.xnnpack.relayout.search import cancel_transposes
from unclone.backends.xnnpack.winograd.choice import multiply_less
from unclone.fx_passes.attention.products import rewrite_attention
from unclone.fx_passes.copies.constants import drop_unused_weights


def _tailored(backend: Backend) -> Backend:
    partitioners = backend.partitioners
    # Beside ours, a stock partitioner would take just what ours left out because it goes wrong.
    if any(isinstance(one, CopyAwarePartitioner) for one in partitioners):
        partitioners = list(map(made_copy_aware, partitioners))
    for one in partitioners:
        if not isinstance(one, CopyAwarePartitioner):
            return replace(_WITHOUT_GUARDS, partitioners=partitioners, obstacle=_needs_ours(one))
    partitioners = list(map(copy.copy, partitioners))
    for one in partitioners:
        one.keep_portable |= backend.keep_portable
    return replace(
        backend,
        partitioners=partitioners,
        keep_portable=frozenset().union(*(one.keep_portable for one in partitioners)),
        attention_operators=(lambda: (own_operators.matmul(), own_operators.convert()))
        if any(one.takes_own_operators for one in partitioners)
        else None,
    )


def _needs_ours(partitioner: object) -> str:
    return f"it needs CopyAwarePartitioner in place of {type(partitioner).__name__}"


BACKEND = Backend(
    "xnnpack",
    "XNNPACK",
    delegate=XnnpackBackend.__name__,
    runs_here=True,
    refuses={"fallback": "what it leaves runs on the portable kernels. Leave it out."},
    partitioner=CopyAwarePartitioner,
    stock_partitioner=XnnpackPartitioner,
    adopt=made_copy_aware,
    hasten=quick_compilation.compiling_quickly,
    after_haste=quick_compilation.name_as_xnnpack,
    kept_whole=CopyAwarePartitioner.all_kept_whole,
    rules={
        When.ATEN: BEFORE_EDGE,
        When.EDGE: (*JoinPartitions.rules, delegate_bodies, drop_unused_weights),
        When.PARTITIONED: [undo_portable_converts],
    },
    instead={rewrite_attention: attend_in_pieces},
    costs=Costs(),
    costs_elsewhere={"x86": X86},
    is_known=True,
    with_other_weights=with_other_weights,
    open_delegate=DelegateData,
    delegate_passes=(
        convolve_in_blocks,
        merge_linears,
        narrow_convolution_weights,
        cancel_transposes,
        multiply_less,
        name_packed_weights,
    ),
    copies_in=copies_in,
    may_overwrite=may_overwrite,
    over_read=MOST_OVER_READ,
    tailor=_tailored,
)
# Only our partitioner keeps clear of XNNPACK's faults, which the rewrites rely on.
_WITHOUT_GUARDS = replace(
    BACKEND,
    rules={},
    instead={},
    delegate_passes=[
        one for one in BACKEND.delegate_passes if one not in (cancel_transposes, multiply_less)
    ],
)


def separate_packed_weights(edge: EdgeProgramManager) -> None:
    """Keep XNNPACK's weight cache from giving one layer what it packed for another.

    Call it between partitioning and `to_executorch`. `lower` and the recipe do that themselves.
    """
    owner = Owner([replace(BACKEND, delegate_passes=[name_packed_weights])])
    edit_delegates(edge, dict.fromkeys(edge.methods, owner))
