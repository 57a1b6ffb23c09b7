"""Dynamic sizes that XNNPACK's configs refuse, though its runtime takes them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from unclone.fx_passes.core import ops, shapes

# The configs of these operators look at sizes only to check that no tensor is empty.
_TAKE_ANY_SIZE = ops.ELEMENTWISE | {"bmm", "_softmax", "permute", "view", "cat", "linear"}


def _is_fixed_slice(node: Node) -> bool:
    """Whether it slices a dynamic tensor along a fixed dimension.

    The slice then has the other dimensions' upper bounds, which XNNPACK cuts down at run time.
    """
    if ops.kind(node) != "slice" or ops.nodes_in(node.args[1:]):
        return False
    source = shapes.value(ops.first(node))
    is_fixed = isinstance(source.shape[ops.arguments(node)["dim"]], int)
    return is_fixed and not shapes.is_static(source) and all(map(shapes.is_bounded, source.shape))


def _is_never_empty(tensor: Tensor) -> bool:
    return all(statically_known_true(size > 0) and shapes.is_bounded(size) for size in tensor.shape)


@contextlib.contextmanager
def at_their_bounds(node: Node) -> Iterator[None]:
    """Give `node` its largest sizes while a config checks it, if XNNPACK can run any size."""
    fakes = {n: shapes.value(n) for n in (node, *node.all_input_nodes) if shapes.is_tensor(n)}
    from_data = list(filter(shapes.is_data_dependent, fakes.values()))
    takes_them = _is_fixed_slice(node) or (from_data and ops.kind(node) in _TAKE_ANY_SIZE)
    # Of a 4-D tensor, the backend asks whether it is channels-last, which depends on its sizes.
    if not takes_them or not all(_is_never_empty(fake) and fake.dim() < 4 for fake in from_data):
        yield
        return
    try:
        for value, fake in fakes.items():
            value.meta["val"] = fake.new_empty(list(map(shapes.upper_bound, fake.shape)))
        yield
    finally:
        for value, fake in fakes.items():
            value.meta["val"] = fake
