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
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unclone.backends.checker.operators import names
from unclone.backends.pte.delegate_blobs import xnnpack_graph

BACKEND = "XnnpackBackend"
OVER_READ = 16  # bytes that its kernels may load past the end of an input

_ELEMENTWISE = names("""
    Abs Add ApproxGelu Ceiling Clamp Convert Cos Div ELU Exp Floor Gelu Hardswish LeakyReLU Log
    Maximum Minimum Multiply Negate PReLU ReciprocalSquareRoot Sigmoid Sin Square SquareRoot
    Subtract Tanh
""")
_NO_VALUE = 2**32 - 1


class _Node(NamedTuple):
    number: int
    kind: str
    inputs: list[int]
    outputs: list[int]
    fields: dict[str, Any]


class Graph:
    def __init__(self, blob: memoryview) -> None:
        graph = xnnpack_graph(blob)
        values = [entry["xvalue_union"] for entry in graph.get("xvalues", [])]
        self._values = {v["id_out"]: v for v in (v.get("tensor_value", v) for v in values)}
        self._written: set[int] = set()
        self._consumers: defaultdict[int, list[_Node]] = defaultdict(list)
        for number, entry in enumerate(graph.get("xnodes", [])):
            kind = entry["xnode_union_type"].removeprefix("XNN")
            node = _Node(number, kind, [], [], entry["xnode_union"])
            for field, value in node.fields.items():
                if field.endswith("_id") and value != _NO_VALUE:
                    (node.outputs if field.startswith("output") else node.inputs).append(value)
            if kind.startswith("Concatenate"):  # the unused inputs may be left at 0
                node.inputs[:] = [node.fields[f"input{i + 1}_id"] for i in range(int(kind[-1]))]
            self._written.update(node.outputs)
            for value in node.inputs:
                self._consumers[value].append(node)

    def conflict(self, input_position: int, output_position: int) -> str | None:
        """Why these two arguments of the call cannot share their bytes, or None if they can."""
        olds, news = self._external(input_position), self._external(output_position)
        if not news or not news <= self._written:
            return "no node writes that output"
        if news <= {value for _, value in self._dependents(olds, self._is_copy)}:
            return None
        counts = {self._count(value) for value in olds | news}
        for node, value in self._dependents(olds, lambda _: True):
            name = f"node {node.number} ({node.kind})"
            if node.kind not in _ELEMENTWISE and not self._is_copy(node):
                return f"{name} depends on it and is not elementwise"
            if counts != {self._count(value)}:
                return f"{name} depends on it and has another number of elements"
            if value not in news and self._values[value]["external_id"] != _NO_VALUE:
                return f"{name} computes another output from it, and may run after the write"
        return None

    def _dependents(
        self, sources: set[int], through: Callable[[_Node], bool]
    ) -> Iterator[tuple[_Node, int]]:
        """Each value computed from the sources by way of such nodes, with its producer."""
        pending, seen = sorted(sources), set(sources)
        while pending:
            for node in filter(through, self._consumers[pending.pop()]):
                for value in node.outputs:
                    if value not in seen:
                        seen.add(value)
                        pending.append(value)
                        yield node, value

    def _external(self, position: int) -> set[int]:
        return {key for key, value in self._values.items() if value["external_id"] == position}

    def _count(self, value: int) -> int:
        return math.prod(self._values[value].get("dims", ()))

    def _is_copy(self, node: _Node) -> bool:
        if node.kind == "StaticTranspose":
            dims = self._values[node.inputs[0]]["dims"]
            order = [dim for dim in node.fields["perm"] if dims[dim] != 1]
            return order == sorted(order)
        return node.kind in ("Copy", "StaticReshape")
