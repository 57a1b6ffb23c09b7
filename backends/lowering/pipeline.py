"""Every stage between an exported program and a checked `.pte`, in order.

`lower` and the recipe both run this list. ExecuTorch's own steps lie between its phases.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
    PLANNING = "the same graph, inside the `run` of the memory planning pass"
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


def _may_hold_linears(target: Target) -> bool:
    """Only where nothing of the user's would see the operator that stands in for them."""
    is_hidden = target.has_only_our_partitioners and not target.is_watched
    return _in_lower(target) and target.has_xnnpack and is_hidden


def _has_callers_cache(target: Target) -> bool:
    return target.cache.is_callers


EXPORTED, ATEN, EDGE, PARTITIONED, LATE, PLANNING, FILE = Phase
FOR_XNNPACK: dict[str, Any] = {
    "when": lambda target: target.has_xnnpack,
    "unless": lambda target: target.why_no_xnnpack_rewrites,
}

# fmt: off
STAGES = (
    Stage("take and return integers", EXPORTED, early.use_integer_ends, together=True,
          when=lambda target: target.quantized_io),
    Stage("make it functional", EXPORTED, early.make_functional),

    Stage("share state between methods", ATEN, early.share_state, together=True),
    Stage("choose the memory planner", ATEN, early.choose_planners, together=True),
    Stage("rewrite updates, attention and constants", ATEN, early.rewrite),
    Stage("rewrite means and folds for XNNPACK", ATEN, early.apply_aten_forms, **FOR_XNNPACK),
    Stage("store caches in pages", ATEN, early.page_caches, together=True,
          when=lambda target: not target.why_no_pages),
    Stage("require that a cache was narrowed", ATEN, early.require_narrow_cache, together=True,
          when=lambda target: target.cache.dtype),
    Stage("describe the caller's cache", ATEN, early.describe_callers_cache, together=True,
          when=_has_callers_cache),
    Stage("note what state needs of the app", ATEN, early.note_state, together=True),
    Stage("hide quantized linears from tracing", ATEN, early.hold_linears, when=_may_hold_linears),

    Stage("remove copies", EDGE, early.remove_copies),
    Stage("rewrite operators for XNNPACK", EDGE, early.apply_forms, **FOR_XNNPACK),
    Stage("delegate the bodies of loops and branches", EDGE, early.delegate_bodies, **FOR_XNNPACK),
    Stage("ask Edge's verifier", EDGE, early.ask_verifier, when=_in_lower),
    Stage("bring the quantized linears back", EDGE, early.release_linears, when=_may_hold_linears),

    Stage("name the delegates that shared their passes", PARTITIONED, late.name_delegates,
          together=True, when=_in_lower),
    Stage("undo the converts that no delegate took", PARTITIONED, late.undo_converts,
          together=True),
    Stage("write out the quantization that none took", PARTITIONED, late.spell_out_quantization,
          together=True),
    Stage("keep portable sums accurate", PARTITIONED, late.widen_sums, together=True),
    Stage("convolve int8 pixels in blocks", PARTITIONED, late.block_pixels, together=True),
    Stage("merge linears that read the same few rows", PARTITIONED, late.merge_linears,
          together=True, when=lambda target: not target.exact),
    Stage("store float16 convolutions in float16", PARTITIONED, late.narrow_weights, together=True),
    Stage("keep packed weights apart", PARTITIONED, late.separate_weights, together=True),
    Stage("protect bodies from ExecuTorch's fusion", PARTITIONED, late.protect_bodies,
          together=True),

    Stage("fail calls that break a precondition", LATE, late.check_preconditions),
    Stage("cancel transposes inside delegates", LATE, late.relayout, **FOR_XNNPACK),
    Stage("attend over the filled part of a cache", LATE, late.expand_attention,
          unless=lambda target: target.why_no_cached_attention),
    Stage("take the state as inputs", LATE, late.pass_state_in, when=_has_callers_cache),

    Stage("store the first values of state", PLANNING, late.store_first_values,
          when=lambda target: target.places_state),
    Stage("make copies and layouts explicit", PLANNING, late.legalize,
          when=lambda target: target.has_our_planner),
    Stage("tile", PLANNING, late.tile, when=lambda target: target.budget),
    Stage("split large poolings", PLANNING, late.split_pools),
    Stage("note what the graph means", PLANNING, late.capture_intent),
    Stage("schedule, share and place", PLANNING, late.place),
    Stage("say why operators stay portable", PLANNING, late.record_why_portable),
    Stage("hold inputs to their declared sizes", PLANNING, late.require_declared_sizes),
    Stage("refuse an arena that no device has", PLANNING, late.require_a_possible_arena),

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
