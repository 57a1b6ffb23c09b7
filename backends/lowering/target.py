"""What one method is lowered for. It is worked out once, and every stage reads it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig

from unclone.backends import registry
from unclone.backends.backend import Backend
from unclone.backends.lowering import planners, user_passes
from unclone.backends.lowering.partitioners import Delegation
from unclone.backends.memory.tiling.fitting import ArenaLimit
from unclone.fx_passes.attention.cache_storage import CacheOptions
from unclone.fx_passes.conditions import data_sizes
from unclone.fx_passes.core import labels, values
from unclone.fx_passes.core.rewriter import Options


@dataclass(frozen=True)
class Target:
    method: str
    delegation: Delegation
    config: ExecutorchBackendConfig
    exact: bool
    share_state: bool = False
    allow_training: bool = False
    weight_growth: int | None = None
    # A recipe has none of the settings below.
    is_recipe: bool = False
    compile_config: EdgeCompileConfig | None = None
    # The inputs of all methods by name, and the positions of those that this one is given to reuse.
    input_names: Collection[str] = ()
    donated: list[int] = field(default_factory=list)
    budget: ArenaLimit | None = None
    max_data_size: data_sizes.Limits = None
    quantized_io: bool = False
    store_zero_state: bool = False
    in_place_kernels: bool = True
    cache: CacheOptions = field(default_factory=CacheOptions)
    # The Edge passes that run before our stages.
    passes: Sequence[Any] = ()
    has_etrecord: bool = False

    def rehearsed(self) -> Target:
        """The same rewrites, but what cannot run here is left to the kernels that can."""
        delegation = self.delegation
        here = [one for one in delegation.partitioners if registry.of_partitioner(one).runs_here]
        kernels_are_absent = any(one.edge_pass and not one.runs_here for one in self.backends)
        return replace(
            self,
            delegation=replace(delegation, partitioners=here, spared_kinds=()),
            passes=[one for one in self.passes if not user_passes.backends_of([one])],
            compile_config=None if kernels_are_absent else self.compile_config,
            budget=None,
        )

    @property
    def backends(self) -> Sequence[Backend]:
        return self.delegation.backends

    @property
    def runs_here(self) -> bool:
        used = map(registry.of_partitioner, self.delegation.partitioners)
        return all(one.runs_here for one in (*used, *user_passes.backends_of(self.passes)))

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
    def hides_state(self) -> bool:
        return self.places_state and not self.config.emit_mutable_buffer_names

    @property
    def why_no_pages(self) -> str | None:
        """Only state that the app never sees, or whose layout it has asked for, may change it."""
        return None if self.hides_state or self.cache.is_callers else "the app can see the state"

    @property
    def why_no_cached_attention(self) -> str | None:
        if not planners.all_become_ours(self.config):
            return "it needs unclone's memory planner"
        return self.delegation.why_no_loops(["scaled_dot_product_attention"])

    @property
    def why_no_experts(self) -> str | None:
        """Why a mixture's experts cannot each have a delegate."""
        backend = self.delegation.for_loops
        if not (backend and backend.with_other_weights and backend.partitioners):
            return "the backend has no way to pick an expert"
        if self.config.external_constants:
            return "the weights go into a separate file"
        return (
            None if planners.all_become_ours(self.config) else "it needs unclone's memory planner"
        )

    @cached_property
    def options(self) -> Options:
        """The rules' settings. Weights in a separate file may be swapped, so none is folded."""
        instead = {k: v for one in reversed(self.backends) for k, v in one.instead.items()}
        return Options(
            self.exact,
            values.LITERALS if self.config.external_constants else values.WEIGHTS_AND_BUFFERS,
            matched_by_label=labels.LINEARS if self.delegation.partitioners else (),
            expands_attention=not self.why_no_cached_attention,
            instead=instead,
        )
