"""Which elements of a contiguous tensor a chain of views and indices picks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes


@dataclass(frozen=True)
class Term:
    """A run-time index into a dimension of size `bound`, whose steps are `stride` elements."""

    index: Node
    bound: int
    stride: int
    # How the index broadcasts against the region. Empty for a single index.
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Region:
    """Element `i` of the region is element `offset + i . strides + terms` of its root."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    terms: tuple[Term, ...] = ()

    @staticmethod
    def whole(shape: Sequence[int]) -> Region:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return Region(tuple(shape), strides)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def steps(self) -> list[tuple[int, int]]:
        return [pair for pair in zip(self.sizes, self.strides, strict=True) if pair[0] != 1]

    def is_contiguous(self) -> bool:
        return self.steps() == Region.whole(self.sizes).steps()

    def picks_same_as(self, other: Region) -> bool:
        """Whether both pick the same elements in the same arrangement."""
        mine = (self.sizes, self.steps(), self.offset, set(self.terms))
        return mine == (other.sizes, other.steps(), other.offset, set(other.terms))

    def select(self, dim: int, index: Any) -> Region | None:
        dim %= len(self.sizes)
        bound, stride = self.sizes[dim], self.strides[dim]
        rest = replace(self, sizes=_without(self.sizes, dim), strides=_without(self.strides, dim))
        if isinstance(index, int):
            return replace(rest, offset=self.offset + index % bound * stride)
        return replace(rest, terms=(*self.terms, Term(index_source(index), bound, stride)))

    def slice(self, dim: int, start: Any, end: Any, step: Any) -> Region | None:
        if ops.nodes_in([start, end, step]):
            return None
        picked = range(self.sizes[dim])[start:end:step]
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = len(picked), strides[dim] * step
        offset = self.offset + picked.start * self.strides[dim]
        return Region(tuple(sizes), tuple(strides), offset, self.terms) if picked else None

    def index(self, indices: Sequence[Node | None]) -> Region | None:
        """Advanced indexing with integer tensors of static shape."""
        given = {dim: node for dim, node in enumerate(indices) if node is not None}
        tensors = [shapes.value(node) for node in given.values()]
        if not given or not all(is_integer_index(t) and shapes.is_static(t) for t in tensors):
            return None
        picked = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
        rest = [dim for dim in range(len(self.sizes)) if dim not in given]
        # Indices that are apart put their dimensions first.
        at = min(given) if max(given) - min(given) < len(given) else 0
        sizes = [self.sizes[dim] for dim in rest]
        strides = [self.strides[dim] for dim in rest]
        sizes[at:at], strides[at:at] = picked, [0] * len(picked)
        terms = list(self.terms)
        for (dim, node), tensor in zip(given.items(), tensors, strict=True):
            shape = (*tensor.shape, *[1] * (len(rest) - at))
            padded = (1,) * (len(sizes) - len(shape)) + shape if tensor.numel() > 1 else ()
            terms.append(Term(node, self.sizes[dim], self.strides[dim], padded))
        return Region(tuple(sizes), tuple(strides), self.offset, tuple(terms))

    def through(self, view: Node) -> Region | None:
        """The region that `view` picks when its operand is this region."""
        if not shapes.is_static(shapes.value(view)):
            return None
        args, sizes = ops.arguments(view), tuple(shapes.value(view).shape)
        if ops.kind(view) == "select":
            return self.select(args["dim"], args["index"])
        if ops.kind(view) == "slice":
            return self.slice(args["dim"], args["start"], args["end"], args["step"])
        if ops.kind(view) == "diagonal":
            return self.diagonal(args["offset"], args["dim1"], args["dim2"])
        if math.prod(sizes) != self.numel:
            return None
        if ops.kind(view) in ops.PERMUTES:
            strides = tuple(self.strides[dim] for dim in ops.permutation(view))
            return replace(self, sizes=sizes, strides=strides)
        try:
            return replace(self, sizes=sizes, strides=self._model().view(sizes).stride())
        except RuntimeError:  # A reshape that copies.
            return None

    def diagonal(self, offset: int, dim1: int, dim2: int) -> Region | None:
        picked = self._model().diagonal(offset, dim1, dim2)
        start = self.offset + int(picked.storage_offset())
        region = Region(tuple(picked.shape), picked.stride(), start, self.terms)
        return region if region.numel else None

    def _model(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, device="meta")


def _without(values: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return values[:dim] + values[dim + 1 :]


def is_integer_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def index_source(index: Node) -> Node:
    """The tensor behind `tensor.item()`, so that equal indices look equal."""
    if ops.kind(index) in ("item", "_local_scalar_dense"):
        tensor = ops.first(index)
        return tensor if is_integer_index(shapes.value(tensor)) else index
    return index


def locate(node: Node) -> tuple[Node, Region] | None:
    """The contiguous tensor of static shape that `node` is a view of, and which part."""
    chain = [node]
    while ops.kind(chain[-1]) in ops.STRIDED_VIEWS and ops.aliased(chain[-1]):
        chain.append(ops.first(chain[-1]))
    found: tuple[Node, Region] | None = None
    for link in reversed(chain):
        region = found[1].through(link) if found else None
        if found and region:
            found = (found[0], region)
            continue
        tensor = shapes.value(link)
        usable = shapes.is_static(tensor) and shapes.is_contiguous(tensor) and tensor.numel()
        found = (link, Region.whole(tensor.shape)) if usable else None
    return found
