"""The copies inside a finished XNNPACK delegate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from unclone.backends.backend import InnerCopy
from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.delegates import provenance
from unclone.fx_passes.core import compat, ops
from unclone.fx_passes.core.alias import Refusal

_WANTS_ANOTHER_LAYOUT = Refusal("XNNPACK changes the layout around this operator")
_RESHAPES_A_SHARED_VALUE = Refusal("XNNPACK copies to reshape what something else reads too")
_MOVES_TILES = Refusal(
    "the faster form of this convolution moves its pixels",
    hint="pass weight_growth=0 for the direct one",
)


def copies_in(delegate: Any) -> Iterator[InnerCopy]:
    graph = xnn.XnnGraph(delegate.processed_bytes)
    nodes = provenance.of_operators(delegate, graph)
    for copy in graph.copies():
        node = nodes[copy]
        yield node, copy.result.nbytes, _why(copy, node)


def _why(copy: xnn.Operator, node: Node) -> Refusal | None:
    if ops.kind(node) in ops.RESHAPES:
        return _RESHAPES_A_SHARED_VALUE
    # A change of layout has no handle, or that of an operator which moves data.
    if ops.kind(node) == "convolution" and copy.debug_handle == node.meta.get(compat.DEBUG_HANDLE):
        return _MOVES_TILES
    return None if ops.is_copy(node) else _WANTS_ANOTHER_LAYOUT
