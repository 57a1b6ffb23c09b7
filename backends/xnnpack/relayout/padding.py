"""Lets a float16 convolution do the padding before it. XNNPACK arranges that for other types."""

from __future__ import annotations

from unclone.backends.pte import xnnpack_operators as xnn


def merge_padding(graph: xnn.XnnGraph) -> bool:
    """Edit the graph, and say whether it has changed."""
    before, readers = graph.operators, xnn.readers_of(graph.operators)
    for pad in (one for one in before if one.kind == xnn.PAD and one.result.dtype == "fp16"):
        if convolution := xnn.padded_convolution(pad, readers):
            for side, size in xnn.padded_sides(pad).items():
                convolution.settings[side] += size
            convolution.inputs["input1_id"] = pad.operands[0]
    graph.operators = xnn.without_unused(before)
    return len(graph.operators) < len(before)
