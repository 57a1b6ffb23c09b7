"""Rewrites any `while_loop` as a `scan`, inside a `cond` that skips it if it takes no turn.

ExecuTorch's emitter has no `while_loop`, but the jump that ends a `scan` can test any boolean. So
this `scan` runs over a sequence of one item, and its last carry says whether the loop is done.
`pte/edits/open_loops.py` then has the jump test that. It knows the loop by its sequence's odd
shape. Until then the graph seems to take one turn, so no pass may run or unroll it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from unclone.fx_passes.control_flow import bodies
from unclone.fx_passes.control_flow.carries import as_tensors, call, like, untracked
from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.errors import UncloneError

CLOCK = (1,) * 8 + (3,)


def make_scans(program: ExportedProgram) -> bool:
    """Replace the loops of a functional program, which must then be traced, if it has any."""
    found = False
    for module in reversed(list(programs.graph_modules(program.graph_module))):
        for node in module.graph.nodes:
            if ops.kind(node) in ("scan", "map_impl") and any(map(_is_clock, node.all_input_nodes)):
                raise UncloneError(f"A loop cannot take a tensor of the shape {list(CLOCK)}.")
            if ops.kind(node) == "while_loop":
                function = _looping(*bodies.ControlFlow(node, module).bodies)
                bodies.redirect(node, function, *node.args[2:])
                found = True
    if found:
        programs.sync_outputs(program)
    return found


def _is_clock(node: Node) -> bool:
    return shapes.is_tensor(node) and shapes.same_sizes(shapes.value(node).shape, CLOCK)


def _looping(condition: GraphModule, body: GraphModule) -> Callable[..., Any]:
    def open_loop(first: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        count = len(first)

        def goes_on(values: Sequence[Any], operands: Sequence[Any]) -> Tensor:
            return call(condition, *values, *operands)[0].reshape(())

        def turn(*given: Any) -> list[Tensor]:
            operands = given[count + 2 :]
            following = call(body, *given[:count], *operands)
            return [*following, ~goes_on(following, operands)]

        def enter(*given: Any) -> tuple[Tensor, ...]:
            start = [*map(untracked, given[:count]), untracked(torch.zeros((), dtype=torch.bool))]
            clock = torch.zeros(CLOCK, dtype=torch.bool)
            return tuple(torch.ops.higher_order.scan(turn, start, [clock], given[count:])[:count])

        def skip(*given: Any) -> tuple[Tensor, ...]:
            return tuple(map(untracked, given[:count]))

        given = (*map(untracked, as_tensors(first)), *operands)
        results = torch.ops.higher_order.cond(goes_on(given[:count], operands), enter, skip, given)
        return like(first, results)

    return open_loop
