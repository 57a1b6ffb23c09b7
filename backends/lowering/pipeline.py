"""Every stage between an exported program and a checked `.pte`, in order.

`lower` and the recipe both run this list. ExecuTorch's own steps lie between its phases.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unclone.backends.backend import When
from unclone.backends.lowering import early_stages as early
from unclone.backends.lowering import late_stages as late
from unclone.backends.lowering.target import Target
from unclone.backends.lowering.work import Build, Work
from unclone.fx_passes.core.record import Decision


class Phase(enum.Enum):
    EXPORTED = "the program as the user exported it"
    ATEN = "functional programs, before `to_edge`"
    EDGE = "the Edge program, after the user's passes and before partitioning"
    PARTITIONED = "the Edge programs with their finished delegates"
    LATE = "the graph in out-variant form, inside `to_executorch`"
    FILE = "the finished file"


@dataclass(frozen=True)
class Stage:
    name: str
    phase: Phase
    # Takes one method's `Work`, which has its target and its record. If `together`, the `Build`.
    run: Callable[[Any], None]
    # Whether the stage concerns a target at all.
    when: Callable[[Target], object] = lambda target: True
    # Why it cannot run although it does. That goes into the record.
    unless: Callable[[Target], str | None] = lambda target: None
    together: bool = False


def _in_lower(target: Target) -> bool:
    return not target.is_recipe


def _backends_rules(when: When) -> Callable[[Work], None]:
    return functools.partial(early.apply_rules, when)


def _has_callers_cache(target: Target) -> bool:
    return target.cache.is_callers


EXPORTED, ATEN, EDGE, PARTITIONED, LATE, FILE = Phase

# fmt: off
STAGES = (
    Stage("take and return integers", EXPORTED, early.use_integer_ends, together=True,
          when=lambda target: target.quantized_io),
    Stage("find mixtures of experts", EXPORTED, early.find_experts),
    Stage("make it functional", EXPORTED, early.make_functional),
    Stage("say which backends get no rewrites", EXPORTED, early.note_obstacles),

    Stage("choose the memory planner", ATEN, early.choose_planners, together=True),
    Stage("rewrite state, updates, attention and constants", ATEN, early.rewrite, together=True),
    Stage("apply the backends' rules", ATEN, _backends_rules(When.ATEN)),
    Stage("store caches in pages", ATEN, early.page_caches, together=True,
          when=lambda target: not target.why_no_pages),
    Stage("require that a cache was narrowed", ATEN, early.require_narrow_cache, together=True,
          when=lambda target: target.cache.dtype),
    Stage("describe the caller's cache", ATEN, early.describe_callers_cache, together=True,
          when=_has_callers_cache),
    Stage("note what state needs of the app", ATEN, early.note_state, together=True),

    Stage("note again which sizes a call may have", EDGE, early.note_sizes),
    Stage("remove copies, and apply the backends' rules", EDGE, early.rewrite_on_edge),
    Stage("ask Edge's verifier", EDGE, early.ask_verifier, when=_in_lower),

    Stage("take the partitioned programs", PARTITIONED, late.take_partitioned, together=True),
    Stage("undo what no delegate took", PARTITIONED, _backends_rules(When.PARTITIONED)),
    Stage("repair portable operators", PARTITIONED, late.repair_portable_operators),
    Stage("edit the delegates", PARTITIONED, late.edit_finished_delegates, together=True),
    Stage("protect bodies from ExecuTorch's fusion", PARTITIONED, late.protect_bodies,
          together=True),

    Stage("fail calls that break a precondition", LATE, late.check_preconditions),
    Stage("attend over the filled part of a cache", LATE, late.expand_attention,
          unless=lambda target: target.why_no_cached_attention),
    Stage("give each expert its own rows", LATE, late.expand_experts,
          when=lambda target: not target.why_no_experts),
    Stage("store swappable weights apart", LATE, late.store_swappable_weights_apart),
    Stage("name folded constants by their values", LATE, late.name_folded_constants),
    Stage("take the state as inputs", LATE, late.pass_state_in, when=_has_callers_cache),
    Stage("plan memory", LATE, late.plan),
    Stage("say why operators stay portable", LATE, late.record_why_portable),
    Stage("warn of slow portable kernels", LATE, late.warn_of_slow_kernels),
    Stage("hold inputs to their declared sizes", LATE, late.require_declared_sizes),
    Stage("refuse an arena that no device has", LATE, late.require_a_possible_arena),

    Stage("let while loops stop on their condition", FILE, late.finish_open_loops, together=True),
    Stage("reset counters at a loop's start", FILE, late.clear_loop_counters, together=True),
    Stage("give the file an id for its caches", FILE, late.give_an_id, together=True,
          when=_has_callers_cache),
    Stage("serialize, with tied weights stored once", FILE, late.serialize, together=True),
    Stage("check", FILE, late.check, together=True),
    Stage("try what Edge's verifier objected to", FILE, late.try_on_the_runtime, together=True),
)
# fmt: on


def run(phase: Phase, build: Build, *only: Work) -> None:
    """Run a phase for all methods, or for those that ExecuTorch has just handed over."""
    works = only or tuple(build.methods.values())
    for stage in (stage for stage in STAGES if stage.phase is phase):
        chosen = [work for work in works if _runs_for(stage, work)]
        if not stage.together:
            for work in chosen:
                stage.run(work)
        elif len(chosen) == len(works):
            stage.run(build)


def _runs_for(stage: Stage, work: Work) -> bool:
    if not stage.when(work.target):
        return False
    if obstacle := stage.unless(work.target):
        work.record.add(Decision(stage.name, "declined", obstacle, 0))
    return not obstacle
