"""Where each value comes from in the user's program, kept through every rewrite."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, programs, shapes

_KEY = "unclone_origin"
# The shape of the value that a node stands for. Nodes that only help to compute one have none.
_SHAPE = "unclone_shape"
# Why a partitioner treated the node specially.
_GUARD = "unclone_guard"
# Why the stages that could have delegated the node did not.
_OBJECTIONS = "unclone_objections"
# Set on a node that the user did not write: tracing or one of our repairs added it.
_ADDED = "unclone_added"
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Origin(NamedTuple):
    source: str | None
    module: str | None
    node: str


class _Stored(list[str | None]):
    """An origin in a node's metadata.

    Retracing gives a buffer called `mean` the metadata of a node called `mean`, and fails if that
    differs from its own.
    """

    def __ne__(self, other: object) -> bool:
        return False


class LostOrigin(AssertionError):
    """A pass dropped an origin, or left one on a value that it does not fit."""


def _source(node: Node) -> str | None:
    frames = [
        (path, line)
        for path, line in _FRAME.findall(node.meta.get(compat.STACK_TRACE) or "")
        if not path.startswith(("<", "torch/"))
    ]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(own[-1]) if own else None


def notes(node: Node) -> dict[str, Any]:
    """The part of a node's metadata that survives retracing."""
    return node.meta.get(compat.CUSTOM, {})


def add_note(node: Node, key: str, value: Any) -> None:
    # Copies of a node share their dict, so it is never changed in place.
    node.meta[compat.CUSTOM] = {**notes(node), key: value}


def _recorded(node: Node) -> Origin | None:
    stored = notes(node).get(_KEY)
    return Origin(*stored) if stored else None


def of(node: Node) -> Origin:
    recorded = _recorded(node)
    if recorded:
        return recorded
    stack = list((node.meta.get(compat.MODULES) or {}).values())
    return Origin(_source(node), stack[-1][0] if stack else None, node.name)


def describe(node: Node) -> str:
    source = of(node).source
    return f"{ops.name(node)} at {source}" if source else f"{ops.name(node)} ({of(node).node})"


def is_in_a_library(node: Node) -> bool:
    """Whether it comes from an installed package, which the user will not edit."""
    return bool(_INSTALLED.search(of(node).source or ""))


def _store(node: Node, origin: Origin) -> None:
    add_note(node, _KEY, _Stored(origin))


def mark_as_added(node: Node) -> None:
    add_note(node, _ADDED, True)


def is_added(node: Node) -> bool:
    return _ADDED in notes(node)


def note_guard(node: Node, reason: str) -> None:
    """Leave a reason for the planner to record. A partitioner has no record of its own."""
    add_note(node, _GUARD, guard_of(node) or reason)


def guard_of(node: Node) -> str | None:
    return notes(node).get(_GUARD)


def note_objection(node: Node, reason: str) -> None:
    """It is recorded at the end, and only if the node is still there and no delegate took it."""
    add_note(node, _OBJECTIONS, list(dict.fromkeys([*objections_to(node), reason])))


def take_over_notes(new: Node, old: Node) -> None:
    """For a portable node that takes another's place, so that the report still says why."""
    new.meta[compat.CUSTOM] = dict(notes(old))


def objections_to(node: Node) -> list[str]:
    return notes(node).get(_OBJECTIONS, [])


def stamp(root: GraphModule) -> None:
    """Give every value an origin. What retracing made without one takes its operand's."""
    is_retraced = any(map(_recorded, root.graph.nodes))
    for module in programs.graph_modules(root):
        for node in module.graph.nodes:
            if node.op in ("output", "get_attr"):
                continue
            if _recorded(node) is None:
                origin = of(node)
                operands = [n for n in node.all_input_nodes if n.op == "call_function"]
                if origin.source is None and operands:
                    origin = of(operands[0])
                    origin = origin if is_retraced else origin._replace(node=node.name)
                _store(node, origin)
                if is_retraced and node.op == "call_function":
                    mark_as_added(node)
            if shapes.is_tensor(node):
                node.meta[_SHAPE] = tuple(shapes.value(node).shape)
            if ops.kind(node) in ops.CONTROL_FLOW:
                _stamp_body_inputs(module, node)


def _stamp_body_inputs(module: GraphModule, call: Node) -> None:
    given = ops.nodes_in(call.args[1:] if ops.kind(call) == "cond" else call.args)
    operands = [node for node in given if node.op != "get_attr"]
    for body in (node for node in given if node.op == "get_attr"):
        graph = getattr(module, str(body.target)).graph
        for formal, operand in zip(graph.find_nodes(op="placeholder"), operands, strict=False):
            _store(formal, of(operand))


def inherit(new: Node, old: Node) -> None:
    """Mark `new` as a step towards `old`'s value."""
    if new.op != "placeholder":
        new.meta.update({key: old.meta[key] for key in compat.PROVENANCE if key in old.meta})
    _store(new, of(old))


def succeed(new: Node, old: Node) -> None:
    """Mark `new`, made by a rewrite, as the value that `old` was."""
    inherit(new, old)
    if _SHAPE in old.meta:
        new.meta[_SHAPE] = old.meta[_SHAPE]


def verify(root: GraphModule) -> None:
    """Fail on a value whose origin is lost or no longer fits its shape."""
    for node in programs.all_nodes(root):
        if not shapes.is_tensor(node) or node.op in ("output", "get_attr"):
            continue
        if _recorded(node) is None:
            raise LostOrigin(f"{node.name} has no origin")
        shape = tuple(shapes.value(node).shape)
        claimed = node.meta.get(_SHAPE, shape)
        if not shapes.same_sizes(claimed, shape):
            raise LostOrigin(
                f"{node.name} has shape {shape} but stands for {of(node).node}, of shape {claimed}"
            )


def verify_if_asked(root: GraphModule) -> None:
    if os.environ.get("UNCLONE_VERIFY_ORIGINS"):
        verify(root)


def why_portable(node: Node) -> str | None:
    """Why `node` is not delegated. None if nothing turned it down, as when the planner added it."""
    return guard_of(node) or "; ".join(objections_to(node)) or None
