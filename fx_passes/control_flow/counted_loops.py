"""Rewrites a `while_loop` that only counts as a `scan`, since ExecuTorch cannot emit the former.

A loop that starts with `i = 1`, runs while `i < 8` and adds 3 each time takes three turns. It
becomes a `scan` with the same body over a dummy sequence of length 3.

A `map` of dynamic length becomes a `scan` too, since ExecuTorch's passes would fix that length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.control_flow.carries import as_tensors, call, like, untracked
from unclone.fx_passes.core import alias, ops, programs, shapes
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.size_bounds import is_at_least
from unclone.fx_passes.core.values import LITERALS, KnownValues

_SAME_VALUE = {"clone", "detach", "alias", "item", "_local_scalar_dense", *ops.RESHAPES}
# For each comparison: the position of the operand that must be smaller, and 1 if it may be equal.
_COMPARISONS = {"lt": (0, 0), "le": (0, 1), "gt": (1, 0), "ge": (1, 1)}


class Count(NamedTuple):
    """The carry at `position` goes from `start` by `step`, as long as it stays before `stop`."""

    position: int
    start: int
    step: int
    # A number or a size, or a tensor and one of its dimensions.
    stop: Any
    stop_dim: int | None
    includes_stop: int


def _count_of(program: ExportedProgram, module: GraphModule, loop: Node) -> Count | None:
    """How the loop counts. None if more than a counter ends it, or if it may take no turn."""
    condition, body = bodies.ControlFlow(loop, module).bodies
    carries, operands = (list(given) for given in loop.args[2:4])  # type: ignore[arg-type]
    given: dict[Node, Any] = dict(zip(bodies.inputs(condition), [*carries, *operands], strict=True))
    (test,) = condition.graph.output_node().all_input_nodes or [loop]
    if ops.kind(test := _before_copies(test)) not in _COMPARISONS:
        return None
    smaller, includes_stop = _COMPARISONS[ops.kind(test)]
    for side in (0, 1):
        counter, stop = _before_copies(test.args[side]), _before_copies(test.args[1 - side])
        stop_dim: Any = None
        if counter not in list(given)[: len(carries)]:
            continue
        position = list(given).index(counter)
        if isinstance(stop, Node) and ops.kind(stop) == "sym_size":
            stop_dim, stop = stop.args[1], given.get(ops.first(stop))
        else:
            fixed = dict(list(given.items())[len(carries) :])
            stop = fixed.get(stop) if isinstance(stop, Node) else stop
            stop = _number(program, module, stop) if shapes.is_tensor(stop) else stop
        start, step = _number(program, module, carries[position]), _step(body, position)
        if start is None or stop is None or not step or (step > 0) != (side == smaller):
            continue
        value = shapes.scalar(stop) if stop_dim is None else shapes.value(stop).shape[stop_dim]
        count = Count(position, start, step, stop, stop_dim, includes_stop)
        is_a_size = isinstance(value, (int, torch.SymInt))
        # A size of 0 fails the call, as it does for any `scan`.
        if is_a_size and is_at_least(_turns(count, value), 1, least_size=1):
            return count
    return None


def _before_copies(value: Any) -> Any:
    return alias.before(value, _SAME_VALUE) if isinstance(value, Node) else value


def _number(program: ExportedProgram, module: GraphModule, value: Any) -> int | None:
    if shapes.is_tensor(value) and shapes.value(value).dtype in (torch.int32, torch.int64):
        own = program if module is program.graph_module else None
        tensor = KnownValues(own, AliasAnalysis(program, module), LITERALS).peek(value)
        return int(tensor) if tensor is not None and tensor.numel() == 1 else None
    return value if type(value) is int else None


def _step(body: GraphModule, position: int) -> int | None:
    """What one turn adds to this carry. None if the turn does anything else to it."""
    value, total = _before_copies(body.graph.output_node().args[0][position]), 0  # type: ignore[index]
    while isinstance(value, Node) and ops.kind(value) in ("add", "sub"):
        earlier, step, *others = value.args
        if others or value.kwargs or type(step) is not int:
            return None
        total += step if ops.kind(value) == "add" else -step
        value = _before_copies(earlier)
    return total if value is bodies.inputs(body)[position] else None


def _turns(count: Count, stop: Any) -> Any:
    distance = stop - count.start if count.step > 0 else count.start - stop
    return (distance + count.includes_stop + abs(count.step) - 1) // abs(count.step)


def make_scans(program: ExportedProgram) -> bool:
    """Replace such loops of a functional program, and say whether there were any.

    Each becomes a call of a Python function that runs a `scan`. Tracing the program again turns
    that call into the `scan` operator.
    """
    found = False
    for module in reversed(list(programs.graph_modules(program.graph_module))):
        for node in module.graph.nodes:
            if ops.kind(node) == "while_loop" and (count := _count_of(program, module, node)):
                _, body = bodies.ControlFlow(node, module).bodies
                bodies.redirect(node, _scanning(body), tuple(count), *node.args[2:])
                found = True
            elif ops.kind(node) == "map_impl" and not isinstance(_rows_of(node), int):
                (body,) = bodies.ControlFlow(node, module).bodies
                bodies.redirect(node, _mapping(body), *node.args[1:3])
                found = True
    if found:
        programs.sync_outputs(program)
    return found


def _rows_of(loop: Node) -> int | torch.SymInt:
    return shapes.value(ops.nodes_in(loop.args[1])[0]).shape[0]


def _mapping(body: GraphModule) -> Callable[..., Any]:
    def map_as_scan(rows: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        def step(unused: torch.Tensor, *given: Any) -> list[torch.Tensor]:
            return [unused.clone(), *call(body, *given)]

        first = untracked(torch.zeros((), dtype=torch.bool))
        return tuple(torch.ops.higher_order.scan(step, [first], list(rows), operands)[1:])

    return map_as_scan


def _scanning(body: GraphModule) -> Callable[..., Any]:
    def counted_loop(fields: Any, first: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        count = Count(*fields)
        stop = count.stop if count.stop_dim is None else count.stop.shape[count.stop_dim]

        def step(*given: Any) -> list[torch.Tensor]:
            following = call(body, *given[: len(first)], *given[len(first) + 1 :])
            following[count.position] = given[count.position] + count.step
            return following

        start = list(map(untracked, as_tensors(first)))
        clock = torch.zeros(_turns(count, stop), dtype=torch.bool)
        return like(first, torch.ops.higher_order.scan(step, start, [clock], operands))

    return counted_loop
