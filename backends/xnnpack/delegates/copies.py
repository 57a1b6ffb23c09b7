"""The copies inside a finished XNNPACK delegate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unclone.backends.backend import InnerCopy
from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.delegates import provenance
from unclone.fx_passes.core import ops
from unclone.fx_passes.core.alias import Refusal

_WANTS_ANOTHER_LAYOUT = Refusal("XNNPACK changes the layout around this operator")
_RESHAPES_A_SHARED_VALUE = Refusal("XNNPACK copies to reshape what something else reads too")


def copies_in(delegate: Any) -> Iterator[InnerCopy]:
    graph = xnn.XnnGraph(delegate.processed_bytes)
    nodes = provenance.of_operators(delegate, graph)
    for copy in graph.copies():
        node = nodes[copy]
        why = None if ops.is_copy(node) else _WANTS_ANOTHER_LAYOUT
        is_reshape = ops.kind(node) in ops.RESHAPES
        yield node, copy.result.nbytes, _RESHAPES_A_SHARED_VALUE if is_reshape else why
