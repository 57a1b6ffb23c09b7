"""Our stages as a recipe for `executorch.export`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from executorch.export import ExportRecipe, LoweringRecipe, QuantizationRecipe, StageType
from torch.export import ExportedProgram
from torch.fx import GraphModule

from unclone.backends.lowering import refusals, user_passes
from unclone.backends.lowering.pipeline import (
    Pipeline,
    check,
    default_partitioners,
    for_method,
    prefers_loops,
)
from unclone.backends.xnnpack.copy_config import CopyConfig
from unclone.backends.xnnpack.partitioner import CopyAwarePartitioner
from unclone.backends.xnnpack.weight_cache import separate_packed_weights
from unclone.fx_passes import passes, preparation, state
from unclone.fx_passes.core.errors import UncloneError

_NEEDED_STAGES = (StageType.TORCH_EXPORT, StageType.TO_EDGE_TRANSFORM_AND_LOWER)
# It sees the finished delegates.
_LATE_STAGE = StageType.EDGE_PROGRAM_MANAGER_TRANSFORM

Partitioners = list[Any] | dict[str, list[Any]]


def export_recipe(
    base: ExportRecipe | None = None, *, backend: str = "xnnpack", exact: bool = False
) -> ExportRecipe:
    """A recipe with all of `lower`'s stages, for modules. It serves one export at a time.

    `base` is left unchanged, and its quantization, passes and configs are kept. Its passes run
    before ours. Its partitioners replace the backend's own, and a plain `XnnpackPartitioner`
    becomes a `CopyAwarePartitioner` with the same settings. Put all settings in `base`, and
    combine recipes there too: `ExportRecipe.combine` keeps only the first backend config.

    A recipe has no hook that sees the finished file, so the checker does not run by itself.
    Call `check_export` afterwards.
    """
    own = default_partitioners(backend)
    if base is None:
        base = ExportRecipe()
    _require_usable(base)
    lowering = base.lowering_recipe or LoweringRecipe()
    partitioners = _made_copy_aware(lowering.partitioners) if lowering.partitioners else own
    stages, their_late_passes = base.pipeline_stages, lowering.edge_manager_transform_passes or []
    runs_late_stage = _LATE_STAGE in stages if stages else bool(their_late_passes)
    if stages and not runs_late_stage:
        after = stages.index(StageType.TO_EDGE_TRANSFORM_AND_LOWER) + 1
        stages, their_late_passes = [*stages[:after], _LATE_STAGE, *stages[after:]], []
    hooks = _Hooks(
        base.executorch_backend_config or ExecutorchBackendConfig(),
        lowering.edge_transform_passes or [],
        partitioners,
        exact,
        runs_late_stage,
    )
    return dataclasses.replace(
        base,
        name=f"unclone_{base.name or backend}",
        quantization_recipe=hooks.folds.watching(base.quantization_recipe),
        aten_transform_passes=[*(base.aten_transform_passes or []), hooks.collect],
        lowering_recipe=dataclasses.replace(
            lowering,
            partitioners=partitioners,
            edge_transform_passes=[hooks.edge_passes],
            edge_manager_transform_passes=[*their_late_passes, separate_packed_weights],
        ),
        pipeline_stages=stages,
        executorch_backend_config=hooks.config,
    )


def check_export(recipe: ExportRecipe, buffer: bytes) -> None:
    """Raise `UncloneError` unless the checker proves `buffer`, the recipe's latest result."""
    config = recipe.executorch_backend_config
    if not isinstance(config, _SharedConfig) or not isinstance(config.memory_planning_pass, dict):
        raise UncloneError(
            "This recipe has lost unclone's planner. Give your recipe to `export_recipe`, "
            "and use the result as it is."
        )
    planners = config.memory_planning_pass
    if not planners or not all(planner.intent for planner in planners.values()):
        raise UncloneError("This recipe has no finished export to check.")
    check(buffer, planners)


def _require_usable(base: object) -> None:
    if not isinstance(base, ExportRecipe):
        raise UncloneError(
            f"Expected an ExportRecipe to build on, got {type(base).__name__}. "
            "Make one with ExportRecipe.get_recipe, or name the backend with `backend=`."
        )
    if isinstance(base.executorch_backend_config, _SharedConfig):
        raise UncloneError("This recipe already has unclone's stages.")
    stages = base.pipeline_stages or _NEEDED_STAGES
    if missing := [stage.name for stage in _NEEDED_STAGES if stage not in stages]:
        raise UncloneError(f"The recipe's `pipeline_stages` must include {' and '.join(missing)}.")


def _made_copy_aware(given: Partitioners) -> Partitioners:
    if isinstance(given, dict):
        return {name: list(map(_copy_aware, listed)) for name, listed in given.items()}
    return list(map(_copy_aware, given))


def _copy_aware(theirs: Any) -> Any:
    """Our partitioner with the settings of a stock one. A user's own partitioner is kept."""
    if type(theirs) is not XnnpackPartitioner:
        return theirs
    ours = CopyAwarePartitioner(per_op_mode=theirs.per_op_mode)
    configs = dict(theirs.target_partitioner_configs)
    for target, config in ours.target_partitioner_configs.items():
        if isinstance(config, CopyConfig) and type(configs.get(target)) in ALL_PARTITIONER_CONFIGS:
            config.enabled_precision_types = configs[target].enabled_precision_types
            configs[target] = config
    ours.target_partitioner_configs = configs
    ours.delegation_spec = theirs.delegation_spec
    return ours


class _SharedConfig(ExecutorchBackendConfig):
    """Completed during each export, so the copy that `combine` takes has to be this object."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _SharedConfig:
        return self


class _FoldWatch:
    """PT2E quantizes one method at a time, and folds state that this method only reads."""

    def __init__(self) -> None:
        self._reads: Counter[str] = Counter()
        self._folded: set[str] = set()

    def watching(self, given: QuantizationRecipe | None) -> QuantizationRecipe | None:
        if given is None:
            return None
        return dataclasses.replace(
            given,
            pre_convert_passes=[*(given.pre_convert_passes or []), self._before],
            post_convert_passes=[self._after, *(given.post_convert_passes or [])],
        )

    def refuse_folded(self, states: set[str]) -> None:
        folded, self._folded = self._folded, set()
        if lost := sorted(folded & states):
            raise UncloneError(
                f"Quantization turned the state {lost[0]!r} into a constant, so a method would "
                "not see its updates. Have the quantizer skip the operators that read it."
            )

    def _before(self, module: GraphModule) -> GraphModule:
        self._reads = _attribute_reads(module)
        return module

    def _after(self, module: GraphModule) -> GraphModule:
        self._folded.update(self._reads - _attribute_reads(module))
        return module


def _attribute_reads(module: GraphModule) -> Counter[str]:
    attributes = module.graph.find_nodes(op="get_attr")
    return Counter(str(node.target) for node in attributes for _ in node.users)


class _Hooks:
    """Prepares all methods together, although a recipe's hooks see one at a time.

    Every method passes `collect` before the first reaches `edge_passes`, and none is decomposed
    until the last has. So `collect` hands out copies, which `edge_passes` then edits in place.
    """

    def __init__(
        self,
        config: ExecutorchBackendConfig,
        their_passes: Sequence[Callable[[str, ExportedProgram], Any]],
        partitioners: Partitioners,
        exact: bool,
        repeats_their_passes: bool,
    ) -> None:
        self._repeats_their_passes = repeats_their_passes
        self._their_config = config
        self._their_passes = their_passes
        self._partitioners = partitioners
        self.folds = _FoldWatch()
        self.config = _SharedConfig(**{**vars(config), "memory_planning_pass": {}})
        self._exact = exact
        self._collected: dict[str, ExportedProgram] = {}
        self._prepared: dict[str, ExportedProgram] = {}

    def collect(self, name: str, program: ExportedProgram) -> ExportedProgram:
        passes.require_program(program)
        refusals.refuse_what_cannot_run(program)
        with refusals.explained("making the program functional"):
            loops = prefers_loops(for_method(self._partitioners, name), self._exact)
            functional = state.functionalize(program, prefers_loops=loops)
        self._collected.pop(name, None)
        self._collected[name] = functional
        return functional

    def edge_passes(self, name: str, program: ExportedProgram) -> list[Any]:
        # The session asks again after partitioning, in a stage that only we may have asked for.
        if program.dialect == "EDGE":
            return self._their_edge_passes(name, program) if self._repeats_their_passes else []
        if self._collected.get(name) is program:
            # Whatever came before this export's first method is left from one that failed.
            current = itertools.dropwhile(lambda item: item[0] != name, self._collected.items())
            methods, self._collected = dict(current), {}
            self._prepare(methods)
            self._prepared = methods
        if self._prepared.pop(name, None) is not program:
            raise UncloneError(
                f"The recipe did not see {name!r} being exported, or a later pass replaced it. "
                "Give `export` a module, such as `program.module()`, or call `lower`. "
                "Put your own passes in the recipe that you give to `export_recipe`."
            )
        ours = self._pipeline.edge_passes(name)
        return [*self._their_edge_passes(name, program), *ours]

    def _their_edge_passes(self, name: str, program: ExportedProgram) -> list[Any]:
        made = (make(name, program) for make in self._their_passes)
        return [one for given in made for one in user_passes.as_list(given)]

    def _prepare(self, methods: dict[str, ExportedProgram]) -> None:
        self.folds.refuse_folded(preparation.updated_buffers(methods))
        preparation.share_state(methods)
        undonated: dict[str, list[int]] = {name: [] for name in methods}
        partitioners = {name: for_method(self._partitioners, name) for name in methods}
        self._pipeline = Pipeline(methods, self._their_config, partitioners, undonated, self._exact)
        for setting, value in vars(self._pipeline.config).items():
            setattr(self.config, setting, value)
