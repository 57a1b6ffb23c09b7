"""Splits a max-pool whose indices nobody reads into slices of channels.

The portable kernel always writes int64 indices, twice the size of its result. Slice by slice,
only a part of them exists at once, and the result can take the place of input already pooled.
The planner then lays the slices inside their wholes, so slicing and joining copy nothing.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.backends.memory import outgraph
from unclone.backends.memory.outgraph import Inserter, aten
from unclone.fx_passes.core import ops, shapes

_SLICES = 8
# Below this, the extra instructions cost more of the file than the arena gains.
_SMALLEST_INDICES = 16 * 1024


def split_pools(module: GraphModule, alignment: int) -> None:
    for node in list(module.graph.nodes):
        if slices := _slices(node, alignment):
            _split(node, *slices)


def spared_indices(node: Node, alignment: int) -> int:
    """The bytes that `split_pools` will take off this instruction."""
    if not (slices := _slices(node, alignment)):
        return 0
    indices, (dim, width) = shapes.results(node)[1], slices
    return indices.nbytes - indices.nbytes // indices.shape[dim] * width


def _slices(node: Node, alignment: int) -> tuple[int, int] | None:
    """The dimension to slice, and the width of a slice."""
    if ops.kind(node) != "max_pool2d_with_indices" or outgraph.is_piece(node):
        return None
    if any(user.users for user in node.users if user.args[1] == 1):
        return None
    source, (pooled, indices) = shapes.value(ops.first(node)), shapes.results(node)
    if not shapes.is_static(source) or indices.nbytes < _SMALLEST_INDICES:
        return None
    if outgraph.label(ops.first(node)) != list(range(source.dim())):
        return None
    dim = next((dim for dim in range(source.dim() - 2) if source.shape[dim] > 1), None)
    if dim is None:
        return None
    count = source.shape[dim]
    for width in range(-(-count // _SLICES), count):
        if not any(tensor.nbytes // count * width % alignment for tensor in (source, pooled)):
            return dim, width
    return None


def _split(node: Node, dim: int, width: int) -> None:
    add, source = Inserter(node), ops.first(node)
    count = shapes.value(source).shape[dim]
    bounds = [(start, min(start + width, count)) for start in range(0, count, width)]

    def narrowed(tensor: Tensor, start: int, end: int) -> list[int]:
        return [*tensor.shape[:dim], end - start, *tensor.shape[dim + 1 :]]

    slices = [
        add.call(aten.slice_copy.Tensor_out, [source, dim, *b], narrowed(shapes.value(source), *b))
        for b in bounds
    ]
    pieces: list[Node] = []
    # Last slice first: packed above the input, the result then grows down into what is freed.
    for channels, bound in reversed(list(zip(slices, bounds, strict=True))):
        results = [add.fake(narrowed(one, *bound), one.dtype) for one in shapes.results(node)]
        args = ops.arguments(node) | {"self": channels}
        pieces.insert(0, add.again(node, args, results, [None] * len(results)))
    whole = add.call_like(aten.cat.out, [pieces, dim], shapes.results(node)[0])
    for user in node.users:
        user.replace_all_uses_with(whole)
    outgraph.erase(node)
