"""Whether an XNNPACK delegate is still right with an output on top of an input.

XNNPACK checks no overlap, and it fuses, converts and reorders nodes differently on each processor.
So only data dependence is trusted, and an output may lie on an input in two cases:

- It is a copy of the input. Then no byte changes, whenever it is written.
- No other output depends on the input, and every node that does is elementwise and has the
  input's element count. However these nodes are fused or ordered, element i of the input is then
  needed only for element i of the output, which cannot be stored before it has been computed.

This assumes that a kernel, fused or not, keeps no partial result in an element of its output
while it has yet to load that element of an elementwise operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from unclone.backends.checker.operators import names
from unclone.backends.pte.xnnpack_operators import Operator, XnnGraph, XnnTensor, readers_of

OVER_READ = 16  # bytes that its kernels may load past the end of an input

_ELEMENTWISE = names("""
    Abs Add ApproxGelu Ceiling Clamp Convert Cos Div ELU Exp Floor Gelu Hardswish LeakyReLU Log
    Maximum Minimum Multiply Negate PReLU ReciprocalSquareRoot Sigmoid Sin Square SquareRoot
    Subtract Tanh
""")


class Graph:
    def __init__(self, blob: memoryview) -> None:
        self._graph = XnnGraph(blob)
        self._readers = readers_of(self._graph.operators)
        self._written = {t for node in self._graph.operators for t in node.outputs.values()}

    def conflict(self, input_position: int, output_position: int) -> str | None:
        """Why these two arguments of the call cannot share their bytes, or None if they can."""
        olds, news = self._external(input_position), self._external(output_position)
        if not news or not self._written.issuperset(news):
            return "no node writes that output"
        if {value for _, value in self._dependents(olds, _is_copy)}.issuperset(news):
            return None
        counts = {math.prod(value.dims) for value in olds + news}
        for node, value in self._dependents(olds, lambda _: True):
            name = f"node {self._graph.operators.index(node)} ({node.kind})"
            if node.kind not in _ELEMENTWISE and not _is_copy(node):
                return f"{name} depends on it and is not elementwise"
            if counts != {math.prod(value.dims)}:
                return f"{name} depends on it and has another number of elements"
            if value not in news and value.is_external:
                return f"{name} computes another output from it, and may run after the write"
        return None

    def _dependents(
        self, sources: list[XnnTensor], through: Callable[[Operator], bool]
    ) -> Iterator[tuple[Operator, XnnTensor]]:
        """Each value computed from the sources by way of such nodes, with its producer."""
        pending, seen = list(sources), set(sources)
        while pending:
            for node in filter(through, self._readers[pending.pop()]):
                for value in node.outputs.values():
                    if value not in seen:
                        seen.add(value)
                        pending.append(value)
                        yield node, value

    def _external(self, position: int) -> list[XnnTensor]:
        return [value for value in self._graph.tensors if value.fields["external_id"] == position]


def _is_copy(node: Operator) -> bool:
    if node.kind == "StaticTranspose":
        order = [dim for dim in node.settings["perm"] if node.operands[0].dims[dim] != 1]
        return order == sorted(order)
    return node.kind in ("Copy", "StaticReshape")
