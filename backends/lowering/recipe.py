"""Our stages as a recipe for `executorch.export`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.export import ExportRecipe, LoweringRecipe, QuantizationRecipe, StageType
from torch.export import ExportedProgram
from torch.fx import GraphModule

from unclone.backends import registry
from unclone.backends.backend import Backend
from unclone.backends.lowering import hooks, late_stages, pipeline, refusals, user_passes
from unclone.backends.lowering import partitioners as partitioning
from unclone.backends.lowering.guarded_partitioner import GuardedPartitioner
from unclone.backends.lowering.target import Target
from unclone.backends.lowering.work import Build, Work
from unclone.fx_passes import preparation
from unclone.fx_passes.core.errors import UncloneError

_NEEDED_STAGES = (StageType.TORCH_EXPORT, StageType.TO_EDGE_TRANSFORM_AND_LOWER)
# It sees the finished delegates.
_LATE_STAGE = StageType.EDGE_PROGRAM_MANAGER_TRANSFORM
_LOST_PLANNER = (
    "This recipe has lost unclone's planner. Give your recipe to `export_recipe`, "
    "and use the result as it is."
)


def export_recipe(
    base: ExportRecipe | None = None,
    *,
    backend: str = "xnnpack",
    fallback: str | None = None,
    processor: str = "arm",
    weight_growth: int | None = None,
    exact: bool = False,
    share_state: bool = False,
    allow_training: bool = False,
) -> ExportRecipe:
    """A recipe that runs `lower`'s stages, for modules. It serves one export at a time.

    `base` is left unchanged, and its quantization, passes and configs are kept. Its passes run
    before ours. Its partitioners replace the backend's own, and a plain `XnnpackPartitioner`
    becomes a `CopyAwarePartitioner` with the same settings. Put all settings in `base`, and
    combine recipes there too: `ExportRecipe.combine` keeps only the first backend config.
    """
    named = registry.chosen(backend, fallback)
    refusals.refuse_bad_processor(processor, named)
    refusals.refuse_bad_growth(weight_growth)
    if base is None:
        base = ExportRecipe()
    _require_usable(base)
    lowering = base.lowering_recipe or LoweringRecipe()
    partitioners = _adopted(lowering.partitioners or partitioning.of_backends(named))
    stages, their_late_passes = base.pipeline_stages, lowering.edge_manager_transform_passes or []
    runs_late_stage = _LATE_STAGE in stages if stages else bool(their_late_passes)
    if stages and not runs_late_stage:
        after = stages.index(StageType.TO_EDGE_TRANSFORM_AND_LOWER) + 1
        stages, their_late_passes = [*stages[:after], _LATE_STAGE, *stages[after:]], []
    ours = _Hooks(
        base.executorch_backend_config or ExecutorchBackendConfig(),
        lowering.edge_transform_passes or [],
        named,
        partitioners,
        processor,
        {
            "exact": exact,
            "share_state": share_state,
            "allow_training": allow_training,
            "weight_growth": weight_growth,
        },
        runs_late_stage,
    )
    return dataclasses.replace(
        base,
        name=f"unclone_{base.name or backend}",
        quantization_recipe=ours.folds.watching(base.quantization_recipe),
        aten_transform_passes=[*(base.aten_transform_passes or []), ours.collect],
        lowering_recipe=dataclasses.replace(
            lowering,
            partitioners=partitioners,
            edge_compile_config=lowering.edge_compile_config or named[0].edge_config,
            edge_transform_passes=[ours.edge_passes],
            edge_manager_transform_passes=[
                *map(_checked, their_late_passes),
                ours.after_partitioning,
            ],
        ),
        pipeline_stages=stages,
        executorch_backend_config=ours.config,
    )


def check_export(recipe: ExportRecipe, buffer: bytes) -> None:
    """Raise `UncloneError` unless the checker proves `buffer`, the recipe's latest result.

    The export has done that itself. This tells whether bytes that you kept are still those.
    """
    config = recipe.executorch_backend_config
    if not isinstance(config, _SharedConfig) or not isinstance(config.memory_planning_pass, dict):
        raise UncloneError(_LOST_PLANNER)
    build = config.build
    if build is None or not hasattr(build, "manager"):
        raise UncloneError("This recipe has no finished export to check.")
    build.buffer = buffer
    late_stages.check(build)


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


def _checked(make_passes: Callable[[EdgeProgramManager], Any]) -> Callable[..., Any]:
    def make(edge: EdgeProgramManager) -> Any:
        # It refuses a manager whose processor is not named.
        registry.of_pass_manager(passes := make_passes(edge))
        return passes

    return make


def _adopted(given: Any) -> Any:
    if isinstance(given, dict):
        return {name: _adopted(listed) for name, listed in given.items()}
    backends = ((registry.of_partitioner(one), one) for one in given)
    return [b.adopt(one) if b.is_known else GuardedPartitioner(one) for b, one in backends]


class _SharedConfig(ExecutorchBackendConfig):
    """Completed during each export, so the copy that `combine` takes has to be this object."""

    build: Build | None = None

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
        named: Sequence[Backend],
        partitioners: partitioning.Partitioners,
        processor: str,
        settings: dict[str, Any],
        repeats_their_passes: bool,
    ) -> None:
        self._repeats_their_passes = repeats_their_passes
        self._their_config = config
        self._their_passes = their_passes
        self._named, self._partitioners, self._processor = named, partitioners, processor
        self.folds = _FoldWatch()
        self.config = _SharedConfig(**{**vars(config), "memory_planning_pass": {}})
        self._settings = settings
        self._collected: dict[str, Work] = {}
        self._prepared: dict[str, ExportedProgram] = {}

    def collect(self, name: str, program: ExportedProgram) -> ExportedProgram:
        delegation = partitioning.delegation(
            name, program, self._named, self._partitioners, processor=self._processor
        )
        target = Target(name, delegation, self._their_config, is_recipe=True, **self._settings)
        work = Work(target, program)
        with refusals.explained("making the program functional"):
            pipeline.run(pipeline.EXPORTED, Build({name: work}, self._their_config))
        self._collected.pop(name, None)
        self._collected[name] = work
        return work.program

    def edge_passes(self, name: str, program: ExportedProgram) -> list[Any]:
        # The session asks again after partitioning, in a stage that only we may have asked for.
        if program.dialect == "EDGE":
            return self._their_edge_passes(name, program) if self._repeats_their_passes else []
        if name in self._collected and self._collected[name].program is program:
            # Whatever came before this export's first method is left from one that failed.
            current = itertools.dropwhile(lambda item: item[0] != name, self._collected.items())
            self._build, self._collected = Build(dict(current), self._their_config), {}
            self._prepare(self._build)
            self._prepared = self._build.programs
        if self._prepared.pop(name, None) is not program:
            raise UncloneError(
                f"The recipe did not see {name!r} being exported, or a later pass replaced it. "
                "Give `export` a module, such as `program.module()`, or call `lower`. "
                "Put your own passes in the recipe that you give to `export_recipe`."
            )
        ours = hooks.edge_phase(self._build, self._build.methods[name])
        return [
            *self._their_edge_passes(name, program),
            *user_passes.of_backends(self._named),
            ours,
        ]

    def after_partitioning(self, edge: EdgeProgramManager) -> None:
        self._build.edge = edge
        pipeline.run(pipeline.PARTITIONED, self._build)
        self._finish_after(edge, self._build)

    def _finish_after(self, edge: EdgeProgramManager, build: Build) -> EdgeProgramManager:
        """No hook sees the file, so the manager that is to emit it gets methods that do."""
        transform, emit = edge.transform, edge.to_executorch

        def to_executorch(config: ExecutorchBackendConfig | None = None) -> Any:
            if config is not self.config:
                raise UncloneError(_LOST_PLANNER)
            build.manager = emit(config)
            pipeline.run(pipeline.FILE, build)
            return build.manager

        def transformed(*args: Any, **kwargs: Any) -> EdgeProgramManager:
            return self._finish_after(transform(*args, **kwargs), build)

        vars(edge).update(to_executorch=to_executorch, transform=transformed)
        return edge

    def _their_edge_passes(self, name: str, program: ExportedProgram) -> list[Any]:
        made = (make(name, program) for make in self._their_passes)
        return [one for given in made for one in user_passes.as_list(given)]

    def _prepare(self, build: Build) -> None:
        self.folds.refuse_folded(set(preparation.updated_buffers(build.programs)))
        pipeline.run(pipeline.ATEN, build)
        self.config.build = build
        for setting, value in vars(hooks.backend_config(build)).items():
            setattr(self.config, setting, value)
