"""Whether an XNNPACK delegate may write an output over one of its inputs.

XNNPACK checks no overlap, and both ExecuTorch and XNNPACK fuse nodes, so this is judged on the
serialized graph, with room for the fusions that are still to come.
"""

from __future__ import annotations

from functools import lru_cache
from importlib import resources
from typing import NamedTuple

from executorch.backends.xnnpack import serialization
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

from unclone.backends.memory import outgraph
from unclone.backends.memory.model import Step, Value
from unclone.fx_passes import compat

_ELEMENTWISE = frozenset(
    [
        "Abs",
        "Add",
        "Ceiling",
        "Clamp",
        "Cos",
        "Div",
        "ELU",
        "Exp",
        "Floor",
        "Gelu",
        "Hardswish",
        "LeakyReLU",
        "Log",
        "Maximum",
        "Minimum",
        "Multiply",
        "Negate",
        "ReciprocalSquareRoot",
        "Sigmoid",
        "Sin",
        "Square",
        "SquareRoot",
        "Subtract",
        "Tanh",
    ]
)
# Nodes that XNNPACK may fold into a neighbour, which then reads or writes in their place.
_FOLDABLE = frozenset(
    [
        "Clamp",
        "Convert",
        "Copy",
        "Maximum",
        "Minimum",
        "StaticConstantPad",
        "StaticReshape",
        "StaticTranspose",
    ]
)


class _Node(NamedTuple):
    kind: str
    inputs: frozenset[int]
    output: int
    foldable: bool


@lru_cache(maxsize=64)
def _read(blob: bytes) -> tuple[list[_Node], dict[int, int]]:
    """The nodes in order, and the value id of each argument of the call."""
    header = XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH])
    schema = resources.files(serialization).joinpath("schema.fbs").read_bytes()
    start = header.flatbuffer_offset
    graph = compat.read_flatbuffer(schema, blob[start : start + header.flatbuffer_size])
    tensors = [v["xvalue_union"].get("tensor_value", v["xvalue_union"]) for v in graph["xvalues"]]
    arguments = {t.get("external_id", 0): t.get("id_out", 0) for t in tensors if t.get("flags")}
    static = {t.get("id_out", 0) for t in tensors if t.get("constant_buffer_idx")}
    nodes = []
    for entry in graph["xnodes"]:
        kind, fields = entry["xnode_union_type"].removeprefix("XNN"), entry["xnode_union"]
        ids = {name: value for name, value in fields.items() if name.endswith("_id")}
        output = ids.pop("output_id")
        inputs = frozenset(ids.values())
        by_constant = kind in _ELEMENTWISE and bool(inputs & static)
        nodes.append(_Node(kind, inputs, output, kind in _FOLDABLE or by_constant))
    return nodes, arguments


def may_overwrite(step: Step, operand: Value, result: Value) -> bool:
    assert step.blob is not None
    nodes, arguments = _read(step.blob)
    given = [spec for node in outgraph.operands(step.node) for spec in outgraph.specs(node)]
    given += outgraph.specs(step.node)
    old = {arguments.get(i) for i, spec in enumerate(given) if spec is operand.spec}
    new = {arguments.get(i) for i, spec in enumerate(given) if spec is result.spec}

    readers, writers = set(), set()
    for position, node in enumerate(nodes):
        if node.inputs & old:
            readers.add(position)
            if node.foldable:
                old.add(node.output)
    for position, node in reversed(list(enumerate(nodes))):
        if node.output in new:
            writers.add(position)
            if node.foldable:
                new |= node.inputs
    if not writers:
        return False
    late = {position for position in readers if position >= min(writers)}
    return not late or (
        late <= writers
        and all(nodes[position].kind in _ELEMENTWISE for position in writers)
        and all(nodes[p].kind in _ELEMENTWISE for p in readers if nodes[p].foldable)
    )
