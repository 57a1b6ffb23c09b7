"""What planning has to know of a finished XNNPACK delegate: its graph, layouts and copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.backends.xnnpack.delegates import provenance
from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.alias import Refusal

_WANTS_ANOTHER_LAYOUT = Refusal("XNNPACK changes the layout around this operator")
_RESHAPES_A_SHARED_VALUE = Refusal("XNNPACK copies to reshape what something else reads too")


def delegate_of(module: GraphModule, node: Node) -> Any:
    """The lowered module that `node` calls, or None if it is no call of an XNNPACK delegate."""
    if ops.kind(node) != "executorch_call_delegate":
        return None
    delegate = getattr(module, str(ops.first(node).target))
    return delegate if delegate.backend_id == xnn.BACKEND else None


def dim_orders(delegate: Any) -> list[list[list[int]]]:
    """The dim orders that its inputs, and then its outputs, must be labelled with.

    XNNPACK reads the label, and expects the one that it was compiled for. Where dimensions of size
    1 allow two orders, a later trace may have chosen the other.
    """
    program = delegate.original_module
    return [
        [shapes.dim_order(shapes.value(node)) if shapes.is_tensor(node) else [] for node in nodes]
        for nodes in (programs.user_inputs(program), programs.user_outputs(program))
    ]


def copies(delegate: Any) -> Iterator[tuple[Node, int, Refusal | None]]:
    """Each copy inside it, with its bytes. One that XNNPACK adds itself comes with the reason."""
    graph = xnn.XnnGraph(delegate.processed_bytes)
    nodes = provenance.of_operators(delegate, graph)
    for copy in graph.copies():
        node = nodes[copy]
        why = None if ops.is_copy(node) else _WANTS_ANOTHER_LAYOUT
        is_reshape = ops.kind(node) in ops.RESHAPES
        yield node, copy.result.nbytes, _RESHAPES_A_SHARED_VALUE if is_reshape else why
