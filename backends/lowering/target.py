"""What one method is lowered for. It is worked out once, and every stage reads it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig

from unclone.backends.lowering import planners
from unclone.backends.memory.tiling.fitting import ArenaLimit
from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.partitioning import linears
from unclone.backends.xnnpack.partitioning.partitioner import CopyAwarePartitioner
from unclone.fx_passes.attention.cache_storage import CacheOptions
from unclone.fx_passes.core import values
from unclone.fx_passes.core.rewriter import Options


@dataclass(frozen=True)
class Target:
    method: str
    partitioners: Sequence[Any]
    config: ExecutorchBackendConfig
    exact: bool
    # The nodes of the exported program that an earlier partitioner takes, with their kinds.
    taken_by_others: Mapping[str, str]
    costs: Costs = field(default_factory=Costs)
    share_state: bool = False
    allow_training: bool = False
    # A recipe has none of the settings below.
    is_recipe: bool = False
    compile_config: EdgeCompileConfig | None = None
    # The inputs of all methods by name, and the positions of those that this one is given to reuse.
    input_names: Collection[str] = ()
    donated: list[int] = field(default_factory=list)
    budget: ArenaLimit | None = None
    quantized_io: bool = False
    store_zero_state: bool = False
    in_place_kernels: bool = True
    cache: CacheOptions = field(default_factory=CacheOptions)
    # Whether a pass of the user's, or an ETRecord, sees the Edge program before our stages do.
    is_watched: bool = False

    @property
    def has_xnnpack(self) -> bool:
        return any(isinstance(one, XnnpackPartitioner) for one in self.partitioners)

    @property
    def why_no_xnnpack_rewrites(self) -> str | None:
        """Why our rewrites for XNNPACK are off. Only our partitioner avoids its faults."""
        for one in self.partitioners:
            if isinstance(one, XnnpackPartitioner) and not isinstance(one, CopyAwarePartitioner):
                return f"it needs CopyAwarePartitioner in place of {type(one).__name__}"
        return None

    @property
    def xnnpack_partitioners(self) -> list[CopyAwarePartitioner]:
        """The partitioners that may delegate what our rewrites for XNNPACK make."""
        ours = [one for one in self.partitioners if isinstance(one, CopyAwarePartitioner)]
        return [] if self.why_no_xnnpack_rewrites else ours

    @property
    def has_only_our_partitioners(self) -> bool:
        return len(self.xnnpack_partitioners) == len(self.partitioners)

    @property
    def has_our_planner(self) -> bool:
        return planners.becomes_ours(planners.given_for(self.config, self.method))

    @property
    def places_state(self) -> bool:
        """Whether the planner puts state in an arena. If not, the app supplies that memory."""
        return getattr(planners.given_for(self.config, self.method), "alloc_mutable_buffers", True)

    @property
    def is_asked_to_share(self) -> bool:
        """ExecuTorch's own setting for it counts too."""
        planner = planners.given_for(self.config, self.method)
        return self.share_state or getattr(planner, "share_mutable_buffers", False)

    @property
    def why_no_pages(self) -> str | None:
        """Only state that the app never sees, or whose layout it has asked for, may change it."""
        is_hidden = self.places_state and not self.config.emit_mutable_buffer_names
        return None if is_hidden or self.cache.is_callers else "the app can see the state"

    def why_not_ours(self, kinds: Collection[str]) -> str | None:
        """Why operators of these kinds must not be written as loops of ours."""
        if self.partitioners and not self.xnnpack_partitioners:
            return self.why_no_xnnpack_rewrites or "other backends cannot run its loops"
        if any(kind in kinds for kind in self.taken_by_others.values()):
            return "another partitioner takes these operators"
        return None

    @property
    def why_no_cached_attention(self) -> str | None:
        if not planners.all_become_ours(self.config):
            return "it needs unclone's memory planner"
        return self.why_not_ours(["scaled_dot_product_attention"])

    @cached_property
    def options(self) -> Options:
        """The rules' settings. Weights in a separate file may be swapped, so none is folded."""
        delegates_attention = not self.why_not_ours(["scaled_dot_product_attention"])
        return Options(
            self.exact,
            values.LITERALS if self.config.external_constants else values.WEIGHTS_AND_BUFFERS,
            matched_by_label=linears.SOURCES if self.partitioners else (),
            expands_attention=not self.why_no_cached_attention,
            cuts_scores=bool(self.xnnpack_partitioners) and delegates_attention,
            delegates_casts=any(one.takes_own_operators for one in self.xnnpack_partitioners),
            costs=self.costs,
        )

    @property
    def left_alone(self) -> frozenset[str]:
        """The nodes that are not meant for XNNPACK, which its rewrites must not touch."""
        kept_portable = (one.keep_portable for one in self.xnnpack_partitioners)
        return frozenset(self.taken_by_others).union(*kept_portable)
