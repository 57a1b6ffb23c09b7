"""Names the rules that fired on a program, so that a run can show what it really tested."""

from __future__ import annotations

import re

from fuzzer.features import features
from fuzzer.hosts import NATIVE, allowed_arena
from fuzzer.program import Program
from unclone.backends import Lowered

FILLED_PART = "attention over the filled part"
# Each form, and what the report says of it.
_FORMS = {
    "a norm": "getitem .* inside XNNPACK",
    "a gather": "(index|flip|upsample|unfold|repeat|as_strided).* inside XNNPACK",
    "a cast": "_to_.* inside XNNPACK",
    "a split depthwise convolution": "25 taps",
    "weights that take over": "weights take it over",
    "pixels in blocks": "blocks of pixels",
    "Winograd's algorithm": "as Winograd",
    "a convolution by phases or as a product": "as a (plain convolution|matrix product)",
    "a rotary embedding": "rotary",
    "merged linears": "merged with",
}
_EDITS = {
    "relayout": "fewer transposes",
    "moves in a narrow type": "in a narrow type",
    "one weight packed in two ways": "packs the same bytes in another way",
}
_KINDS_OF_CACHE = ("batched cache", "windowed cache", "ring cache", "cache with dynamic tokens")


def reached_by(program: Program, lowered: Lowered) -> frozenset[str]:
    found = features(program)
    rewritten = " ".join(d.reason for d in lowered.report.decisions if d.action == "rewritten")
    reached = {edit for edit, mark in _EDITS.items() if mark in rewritten}
    if "relayout" in reached:
        kinds = {
            "quantized": program.quantization,
            "dynamic": any(one.dynamic_dims for one in program.inputs),
            "twice dynamic": any(one.other_dims for one in program.inputs),
        }
        reached |= {f"relayout, of a {kind} program" for kind in kinds if kinds[kind]}
    if "filled part" in rewritten:
        reached |= {FILLED_PART, *(f"{FILLED_PART}, {k}" for k in _KINDS_OF_CACHE if k in found)}
    precision = "int8" if program.quantization else "float16" if program.is_half else "float32"
    for decision in (d for d in lowered.report.decisions if d.action == "rewritten"):
        said = f"{decision.op} {decision.reason}"
        reached |= {
            f"{form}, {precision}" for form, mark in _FORMS.items() if re.search(mark, said)
        }
    if "stored in pages" in rewritten:
        reached.add("a cache in pages")
    arena = allowed_arena(lowered, program.arena, program.options.get("external_constants"))
    if program.host != NATIVE and arena != "default":
        twice = (found | reached) & {"layer used twice", "one weight packed in two ways"}
        reached |= {"weight cache on", *(f"weight cache on, {name}" for name in twice)}
    return frozenset(reached)
