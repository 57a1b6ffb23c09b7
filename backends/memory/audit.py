"""Records what a plan does with each copy and buffer, and why the remaining copies remain."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.legalize import normalize
from unclone.backends.memory.model import Step
from unclone.backends.memory.plan import Plan
from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.core import ops, origin, shapes
from unclone.fx_passes.core.alias import Refusal
from unclone.fx_passes.core.facts import Copy
from unclone.fx_passes.core.record import Decision
from unclone.fx_passes.core.rewriter import decision

_REARRANGES = Refusal("it rearranges elements", "produce the data in the order in which it is used")
_STRIDED = Refusal(
    "the part is not contiguous, or not at a fixed offset",
    "slice or join along the outermost dimension",
)
_BROADCAST = Refusal("a consumer needs the repeated data in full")
_BY_WAY = {
    Copy.PERMUTE: _REARRANGES,
    Copy.REARRANGE: _REARRANGES,
    Copy.PART: _STRIDED,
    Copy.SPLIT: _STRIDED,
    Copy.JOIN: _STRIDED,
    Copy.REPEAT: _BROADCAST,
    Copy.FILL: _BROADCAST,
    Copy.PAD: Refusal("it pads", "let the convolution do the padding"),
    Copy.RESHAPE: Refusal("its dynamic shape cannot be written as a view"),
    Copy.SAME_SHAPE: Refusal(
        "it converts the dtype or the layout, or broadcasts", "keep one dtype and memory format"
    ),
    None: Refusal("it is a custom operator"),
}
_SEAM = Refusal("tiling moves rows into or out of a piece")
_SELECTS = Refusal("it picks elements by values known only at run time")


def audit(plan: Plan, refusals: Iterable[Decision]) -> Iterator[Decision]:
    """`refusals` are the graph passes' reasons, which say more than the planner's own."""
    earlier = {refusal.node: refusal for refusal in refusals}
    yield from _audit(plan, earlier)
    yield from _guarded(plan.sharing.body.module)


def _guarded(module: GraphModule) -> Iterator[Decision]:
    """One entry for each of the user's operators, however many nodes it became."""
    delegated: Any = (getattr(child, "original_module", None) for child in module.children())
    graphs = [module.graph, *(program.graph for program in delegated if program)]
    calls = [node for graph in graphs for node in graph.nodes if ops.schema(node)]
    noted = {(origin.of(node).node, origin.guard_of(node)): node for node in calls}
    for (_, reason), node in noted.items():
        if reason:
            yield decision(node, "guarded", reason)


def _audit(plan: Plan, earlier: dict[str | None, Decision]) -> Iterator[Decision]:
    sharing = plan.sharing
    for step in sharing.schedule:
        node, kind = step.node, ops.kind(step.node)
        for inner in plan.nested.get(step, ()):
            yield from _audit(inner, earlier)
        elided = sum(move.size for move in step.moves if sharing.is_elided(move))
        if outgraph.kept_copies(node) is not None:
            if elided < shapes.nbytes(node):
                yield _kept(node, shapes.nbytes(node) - elided, _SEAM, {})
            continue
        if any(map(sharing.is_elided, step.moves)):
            yield _elided(step, elided)
        in_place = sharing.reused(step)
        if in_place and in_place.node:
            reason = f"it overwrites {origin.of(in_place.node).node}, which is not needed again"
            yield decision(node, "reused", reason, bytes=in_place.nbytes)
        if kind == "executorch_call_delegate":
            yield from _inside_delegate(step, earlier)
        elif kind in ("map_impl", "scan"):
            yield from _around_a_body(node, sharing.body.module)
        elif ops.is_copy(node) and not (step.moves and all(map(sharing.is_elided, step.moves))):
            size = shapes.nbytes(node) - elided
            refusal = sharing.refusals.get(step)
            if kind in ops.SCATTERS and in_place:
                size, refusal = _updated_in_place(node)
            yield _kept(node, size, refusal, earlier)


def _around_a_body(node: Node, module: GraphModule) -> Iterator[Decision]:
    """The copies that the emitter adds to a loop. As in its body, each counts for one turn."""
    loop = bodies.ControlFlow(node, module)
    (body,) = loop.bodies
    results = ops.nodes_in(body.graph.output_node().args)
    carries, rows = results[: loop.carries], results[loop.carries :]
    for op, values, reason in (
        ("aten.copy_", carries, "a loop copies its first carries in"),
        ("aten.select_copy", loop.slices_in(body), "a loop copies each turn's slices in"),
        ("aten.copy_", carries, "a loop copies each turn's carries out"),
        ("executorch_prim.et_copy_index", rows, "a loop copies each turn's results out"),
    ):
        for value in values:
            yield replace(decision(node, "kept", reason, bytes=shapes.nbytes(value)), op=op)


def _elided(step: Step, size: int) -> Decision:
    if step.is_write_back:
        return decision(step.node, "removed", "the new value is computed in place", bytes=size)
    source = step.reads[-1].node if len(step.reads) == 1 else None
    stands_for = origin.of(source or step.node).node
    reason = "its bytes are already where it needs them"
    return decision(step.node, "placed", reason, bytes=size, replaced_by=stands_for)


def _updated_in_place(node: Node) -> tuple[int, Refusal]:
    obstacle = "there is no in-place kernel for it"
    if ops.kind(node) == "index_put":
        found = normalize.why_not_index_put_(node)
        if found is None:
            return shapes.nbytes(ops.arguments(node)["values"]), Refusal("it is the update itself")
        obstacle = found
    return shapes.nbytes(node), Refusal(f"it copies the tensor onto itself first: {obstacle}")


def _kept(
    node: Node, size: int, refusal: Refusal | None, earlier: dict[str | None, Decision]
) -> Decision:
    known = earlier.get(origin.of(node).node)
    if known and not (refusal and refusal.write) and ops.kind(node) not in ops.SCATTERS:
        return replace(known, op=ops.name(node), bytes=size)
    why = refusal or _BY_WAY.get(ops.facts_of(node).copy, _SELECTS)
    hint = _hint(node, why)
    return decision(node, "kept", why.reason, bytes=size, hint=hint, write=why.write, read=why.read)


def _hint(node: Node, why: Refusal) -> str | None:
    """The refusal's hint, if it applies to this very operator."""
    if why is _STRIDED:
        operands = filter(shapes.is_tensor, [node, *node.all_input_nodes])
        if not all(shapes.is_static(shapes.value(operand)) for operand in operands):
            return f"{why.hint}, with static sizes"
    if why is _BY_WAY[Copy.PAD]:
        is_zero = ops.kind(node) == "constant_pad_nd" and not ops.arguments(node)["value"]
        if not is_zero or not all(ops.kind(user) == "convolution" for user in node.users):
            return None
    return why.hint


def _inside_delegate(step: Step, earlier: dict[str | None, Decision]) -> Iterator[Decision]:
    assert step.backend
    for node, size, why in step.backend.copies_in(step.delegate):
        kept = _kept(node, size, why, {} if why else earlier)
        yield replace(kept, reason=f"{kept.reason} (inside {step.delegate.backend_id})")
