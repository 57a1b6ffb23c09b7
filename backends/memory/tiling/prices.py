"""Predicts the bytes that a step or a plan will take from the runtime's method allocator."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.model import Step
from unclone.backends.memory.plan import Plan
from unclone.backends.pte.method_memory import (
    INSTRUCTION,
    POINTER,
    VALUE,
    kernel_call_bytes,
    list_bytes,
    tensor_bytes,
)
from unclone.fx_passes.core import compat, ops
from unclone.fx_passes.core.facts import Copy

_POOLED = compat.EMITTER_POOLS_INTEGERS
TENSOR = tensor_bytes(4)
# A `clone` with a tensor for the part that it reads or writes; or a slice with its bounds.
COPY = kernel_call_bytes(4, [4] * 3) + VALUE + TENSOR


def _argument(given: Any) -> int:
    if isinstance(given, Node) or (type(given) is int and _POOLED):
        return 0
    if not isinstance(given, (list, tuple)):
        return VALUE
    if ops.nodes_in(given):
        return list_bytes(len(given))
    return 0 if _POOLED else list_bytes(len(given)) + VALUE * len(given)


def of_call(step: Step) -> int:
    if ops.schema(step.node) is None:
        return INSTRUCTION + POINTER * (len(step.reads) + len(step.results))
    given, outs = ops.arguments(step.node), len(outgraph.out_names(step.node))
    returned = list_bytes(outs) if outs > 1 else 0
    tensors = [one for one in given.values() if isinstance(one, Node)] + [step.node] * (outs <= 1)
    ranks = (len(spec.shape) for tensor in tensors for spec in outgraph.specs(tensor))
    return kernel_call_bytes(len(given) + 1, ranks) + sum(map(_argument, given.values())) + returned


def of_results(step: Step) -> int:
    return sum(tensor_bytes(len(value.spec.shape)) for value in step.results if not value.previous)


def of_plan(plan: Plan) -> tuple[int, int]:
    """The instructions that a body's plan leaves, and the bytes that they and its tensors take."""
    instructions = total = 0
    integers: set[Any] = set()
    for step in plan.sharing.schedule:
        total += of_results(step)
        copied = [move for move in step.moves if not plan.sharing.is_elided(move)]
        if len(copied) < len(step.moves) or any(move.is_by_address for move in copied):
            is_piecewise = len(step.moves) > 1 or ops.facts_of(step.node).copy is Copy.PART
            instructions += len(copied) * is_piecewise
            total += len(copied) * is_piecewise * COPY
            continue
        instructions += 1
        total += of_call(step)
        if _POOLED:
            for given in step.node.args:
                if isinstance(given, (list, tuple)) and not ops.nodes_in(given):
                    integers.update([tuple(given), *given])
                elif type(given) is int:
                    integers.add(given)
    pooled = (list_bytes(len(one)) if isinstance(one, tuple) else VALUE for one in integers)
    return instructions, total + sum(pooled)
