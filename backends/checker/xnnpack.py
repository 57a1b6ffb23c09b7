"""Whether an XNNPACK delegate is still right with an output on top of an input.

XNNPACK runs its nodes in order and checks no overlap. Before that it fuses and removes nodes,
which can make a read later or a write earlier than the serialized graph shows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

from unclone.backends.checker.operators import names
from unclone.backends.delegate_blobs import xnnpack_graph

BACKEND = "XnnpackBackend"
OVER_READ = 16  # bytes that its kernels may load past the end of an input

_ELEMENTWISE = names("""
    Abs Add ApproxGelu Ceiling Clamp Convert Cos Div ELU Exp Floor Gelu Hardswish LeakyReLU Log
    Maximum Minimum Multiply Negate PReLU ReciprocalSquareRoot Sigmoid Sin Square SquareRoot
    Subtract Tanh
""")
_PRODUCTS = names("FullyConnected BatchMatrixMultiply")
_WINDOWS = names("Conv2d DepthwiseConv2d AvgPooling2d MaxPooling2d")
_DYNAMICALLY_QUANTIZED = names("xnn_datatype_qdint8 xnn_datatype_qpint8")
_NO_VALUE = 2**32 - 1


class _Node(NamedTuple):
    kind: str
    inputs: list[int]
    outputs: list[int]
    fields: dict[str, Any]


class Graph:
    def __init__(self, blob: memoryview) -> None:
        graph = xnnpack_graph(blob)
        values = [entry["xvalue_union"] for entry in graph.get("xvalues", [])]
        self._values = {v["id_out"]: v for v in (v.get("tensor_value", v) for v in values)}
        self._nodes: list[_Node] = []
        self._producer: dict[int, int] = {}
        self._consumers: defaultdict[int, list[int]] = defaultdict(list)
        for position, entry in enumerate(graph.get("xnodes", [])):
            node = _Node(
                entry["xnode_union_type"].removeprefix("XNN"), [], [], entry["xnode_union"]
            )
            for field, value in node.fields.items():
                if field.endswith("_id") and value != _NO_VALUE:
                    (node.outputs if field.startswith("output") else node.inputs).append(value)
            if node.kind.startswith("Concatenate"):  # the unused inputs may be left at 0
                count = int(node.kind[-1])
                node.inputs[:] = [node.fields[f"input{i + 1}_id"] for i in range(count)]
            self._nodes.append(node)
            self._producer.update(dict.fromkeys(node.outputs, position))
            for value in node.inputs:
                self._consumers[value].append(position)

    def conflict(self, input_position: int, output_position: int) -> str | None:
        """Why these two arguments of the call cannot share their bytes, or None if they can."""
        olds = self._external(input_position)
        for new in self._external(output_position):
            if new not in self._producer:
                return "no node writes that output"
            writer = self._earliest_writer(new)
            node = self._nodes[writer]
            for reader, value in self._readers(olds):
                if reader > writer and not self._only_copies(new, olds):
                    return f"{self._name(reader)} reads it after {self._name(writer)} writes"
                elementwise = node.kind in _ELEMENTWISE or self._is_copy(node)
                if reader == writer and not (
                    elementwise and self._count(value) == self._count(new)
                ):
                    return f"{self._name(writer)} reads it while writing, and is not elementwise"
        return None

    def _only_copies(self, value: int, olds: list[int]) -> bool:
        """Whether the value is the input itself, so that writing it changes no byte."""
        for node in reversed(self._nodes):
            if value in node.outputs and self._is_copy(node):
                value = node.inputs[0]
        return value in olds

    def _name(self, position: int) -> str:
        return f"node {position} ({self._nodes[position].kind})"

    def _external(self, position: int) -> list[int]:
        return [key for key, value in self._values.items() if value["external_id"] == position]

    def _count(self, value: int) -> int:
        return math.prod(self._values[value].get("dims", ()))

    def _is_copy(self, node: _Node) -> bool:
        if node.kind == "StaticTranspose":
            dims = self._values[node.inputs[0]]["dims"]
            order = [dim for dim in node.fields["perm"] if dims[dim] != 1]
            return order == sorted(order)
        return node.kind in ("Copy", "StaticReshape")

    def _passed_through(self, node: _Node) -> int | None:
        """The input whose producer may be made to write this node's output instead."""
        if node.kind == "Clamp" or self._is_copy(node):
            return node.inputs[0]
        if node.kind in ("Minimum", "Maximum"):
            for value, other in (node.inputs, node.inputs[::-1]):
                if self._values[other]["constant_buffer_idx"] and self._count(other) == 1:
                    return value
        return None

    def _earliest_writer(self, value: int) -> int:
        writer = self._producer[value]
        while (source := self._passed_through(self._nodes[writer])) in self._producer:
            if self._values[source]["external_id"] != _NO_VALUE or self._producer[source] >= writer:
                break
            writer = self._producer[source]
        return writer

    def _absorbs(self, consumer: _Node, producer: _Node, value: int) -> bool:
        """Whether the consumer may take over the producer's work, and read its input itself."""
        if producer.kind == "StaticConstantPad":
            return consumer.kind in _WINDOWS
        if producer.kind == "StaticTranspose":
            return consumer.kind in _PRODUCTS and value == consumer.inputs[1]
        quantizes_at_run_time = self._values[value]["datatype"] in _DYNAMICALLY_QUANTIZED
        return quantizes_at_run_time and consumer.kind in _PRODUCTS

    def _absorbers(self, producer: _Node) -> list[int]:
        found, values = [], [producer.outputs[0]]
        for value in values:  # grows, as copies between the two may vanish first
            for position in self._consumers[value]:
                node = self._nodes[position]
                if self._is_copy(node) and node.outputs[0] not in values:
                    values.append(node.outputs[0])
                elif self._absorbs(node, producer, value):
                    found.append(position)
        return found

    def _readers(self, olds: list[int]) -> list[tuple[int, int]]:
        """Each node that may read the input's bytes, and the value through which it does."""
        readers = []
        pending = list(olds)
        seen = set(olds)
        while pending:
            value = pending.pop()
            for position in self._consumers[value]:
                readers.append((position, value))
                node = self._nodes[position]
                result = node.outputs[0]
                if not self._is_copy(node):
                    readers += [(user, result) for user in self._absorbers(node)]
                elif result not in seen:
                    seen.add(result)
                    pending.append(result)
        return readers
