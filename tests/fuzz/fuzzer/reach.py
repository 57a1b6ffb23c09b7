"""Names the rules that fired on a program, so that a run can show what it really tested."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

from fuzzer.features import features
from fuzzer.hosts import NATIVE, allowed_arena
from fuzzer.program import Program
from unclone.backends import Lowered
from unclone.backends.xnnpack.delegates import weight_cache
from unclone.backends.xnnpack.relayout import search as delegates
from unclone.backends.xnnpack.relayout import sizes

FILLED_PART = "attention over the filled part"
# Each form, and what the report says of it.
_FORMS = {
    "a norm": "getitem .* inside XNNPACK",
    "a gather": "(index|flip|upsample|unfold|repeat|as_strided).* inside XNNPACK",
    "a cast": "_to_.* inside XNNPACK",
    "a split depthwise convolution": "25 taps",
    "weights that take over": "weights take it over",
    "pixels in blocks": "blocks of pixels",
    "a rotary embedding": "rotary",
    "merged linears": "merged with",
}
_KINDS_OF_CACHE = ("batched cache", "windowed cache", "ring cache", "cache with dynamic tokens")


@contextlib.contextmanager
def watching_delegates() -> Iterator[set[str]]:
    """Collects the edits of finished delegates, which the report does not list."""
    reached: set[str] = set()
    serialize, separate = delegates.serialize, weight_cache._DelegateWeights.separate
    narrow_moves = delegates.narrow_moves

    def narrowed(graph, costs):
        if is_changed := narrow_moves(graph, costs):
            reached.add("moves in a narrow type")
        return is_changed

    def relaid(graph, blob):
        reached.add("relayout")
        if any(operator.result.quantization for operator in graph.operators):
            reached.add("relayout, of a quantized delegate")
        dynamic_sizes = max(map(sum, shapes_of.call_args.args[1]), default=0)
        if dynamic_sizes:
            reached.add(f"relayout, of a {'twice ' * (dynamic_sizes > 1)}dynamic delegate")
        return serialize(graph, blob)

    def separated(delegate, contested):
        if contested:
            reached.add("one weight packed in two ways")
        return separate(delegate, contested)

    with (
        mock.patch.object(sizes, "shapes_of", wraps=sizes.shapes_of) as shapes_of,
        mock.patch.object(delegates, "narrow_moves", narrowed),
        mock.patch.object(delegates, "serialize", relaid),
        mock.patch.object(weight_cache._DelegateWeights, "separate", separated),
    ):
        yield reached


def reached_by(program: Program, lowered: Lowered, in_delegates: set[str]) -> frozenset[str]:
    reached, found = set(in_delegates), features(program)
    rewritten = " ".join(d.reason for d in lowered.report.decisions if d.action == "rewritten")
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
