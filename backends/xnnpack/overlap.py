"""Whether an XNNPACK delegate may write an output over one of its inputs.

XNNPACK checks no overlap, and fuses and re-sorts nodes differently on each processor. So only
data dependence counts, and any node may merge with its neighbours. That leaves one safe shape:
all that is computed from the input is elementwise and ends in the output, which nothing reads.
A reader of the output could take over its producer's work, and so read the input once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from unclone.backends.pte.delegate_blobs import xnnpack_graph

# XNNPACK reads a little past the end of its inputs.
PADDING = 64

ELEMENTWISE = frozenset(
    """Abs Add ApproxGelu Ceiling Clamp Cos Div ELU Exp Floor Gelu Hardswish LeakyReLU Log Maximum
    Minimum Multiply Negate ReciprocalSquareRoot Sigmoid Sin Square SquareRoot Subtract Tanh
    """.split()
)


class _Flow(NamedTuple):
    # By value id: the result of each node that reads it, or None if that node is not elementwise.
    results: dict[int, list[int | None]]
    # The value id of each argument of the call, by position.
    arguments: dict[int, int]


@lru_cache(maxsize=64)
def _read(blob: bytes) -> _Flow:
    graph = xnnpack_graph(blob)
    tensors = [v["xvalue_union"].get("tensor_value", v["xvalue_union"]) for v in graph["xvalues"]]
    flow = _Flow(defaultdict(list), {t["external_id"]: t["id_out"] for t in tensors if t["flags"]})
    for entry in graph["xnodes"]:
        kind, fields = entry["xnode_union_type"].removeprefix("XNN"), entry["xnode_union"]
        for name, value in fields.items():
            if name.endswith("_id") and not name.startswith("output"):
                flow.results[value].append(fields["output_id"] if kind in ELEMENTWISE else None)
    return flow


def may_overwrite(blob: bytes, inputs: Collection[int], outputs: Collection[int]) -> bool:
    """For the positions at which the call gets one tensor, and those at which it gives another.

    The two must have one shape and layout, which every value between them then has too.
    """
    flow = _read(blob)
    new = {value for position, value in flow.arguments.items() if position in outputs}
    reached = {value for position, value in flow.arguments.items() if position in inputs}
    if not new or any(flow.results[value] for value in new):
        return False
    others = set(flow.arguments.values()) - new
    pending = list(reached)
    while pending:
        for later in flow.results[pending.pop()]:
            if later is None or later in others:
                return False
            if later not in reached:
                reached.add(later)
                pending.append(later)
    return True
