"""What a plain PyTorch function gets for a tensor when a builder traces it.

Each call on such a value adds one node at once: the ATen operator of that name, not decomposed, so
a backend gets just what the function says. A number stays a number: `x * 2` is `mul.Scalar`. A
reshape, permute, slice or cast that changes nothing adds no node.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from unclone.fx_passes.core import compat, shapes

if TYPE_CHECKING:
    from unclone.fx_passes.core.builder import Builder

aten = torch.ops.aten
# Any other name means its `Tensor` or `Scalar` overload if it has both, and else its default one.
_OVERLOADS = {
    "flatten": aten.flatten.using_ints,
    "max": aten.max.dim,
    "mean": aten.mean.dim,
    "squeeze": aten.squeeze.dim,
    "sum": aten.sum.dim_IntList,
    "unflatten": aten.unflatten.int,
    "where": aten.where.self,
}


def call(build: Builder, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of tensors on nodes, and give its results as nodes."""

    def as_traced(one: Any) -> Any:
        return Traced(build, one) if shapes.is_tensor(one) else one

    args, kwargs = map_aggregate((args, kwargs), as_traced)
    return _as_nodes(function(*args, **kwargs))


def _as_nodes(values: Any) -> Any:
    return map_aggregate(values, lambda one: one.node if isinstance(one, Traced) else one)


@functools.cache
def _overload(name: str, of_tensors: bool) -> Any:
    packet = getattr(aten, name)
    if name == "pow":
        return packet.Tensor_Tensor if of_tensors else packet.Tensor_Scalar
    if {"Tensor", "Scalar"} <= set(packet.overloads()):
        return packet.Tensor if of_tensors else packet.Scalar
    return _OVERLOADS.get(name) or packet.default


def _listed(given: Sequence[Any]) -> Sequence[Any]:
    """PyTorch takes both `x.reshape(2, 3)` and `x.reshape([2, 3])`."""
    return given[0] if given and isinstance(given[0], Sequence) else given


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.apply(name, self, *others)


class Traced:
    def __init__(self, build: Builder, node: Node) -> None:
        self._build, self.node = build, node

    def _add(self, how: Callable[..., Any], *args: Any, **kwargs: Any) -> Traced:
        return Traced(self._build, how(*_as_nodes(args), **_as_nodes(kwargs)))

    def exactly(self, op: Any, /, *args: Any, **kwargs: Any) -> Traced:
        return self._add(self._build, op, *args, **kwargs)

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Traced:
        """Give the arguments as export would, since ExecuTorch's passes read them by position."""
        op = _overload(name, len(args) > 1 and isinstance(args[1], (Traced, torch.Tensor)))
        formals = [one for one in compat.schema_of(op).arguments if not one.kwarg_only]  # type: ignore[union-attr]
        while any(formal.name in kwargs for formal in formals[len(args) :]):
            args += (kwargs.pop(formals[len(args)].name, formals[len(args)].default_value),)
        given = (
            [one] if isinstance(one, int) and "List" in str(formal.type) else one
            for one, formal in zip(args, formals[: len(args)], strict=True)
        )
        return self.exactly(op, *given, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Traced:
        first = next(one for one in compat.pytree.tree_leaves(args) if isinstance(one, cls))
        if isinstance(function, compat.OpOverload):
            return first.exactly(function, *args, **(kwargs or {}))
        return first.apply(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name.startswith("__") or not hasattr(aten, name):
            raise AttributeError(f"A traced tensor has no {name!r}.")
        return functools.partial(self.apply, name, self)

    def __bool__(self) -> bool:
        raise TypeError("A traced function cannot branch on a tensor's values.")

    __add__, __sub__, __mul__, __truediv__ = map(_method, ["add", "sub", "mul", "div"])
    __radd__, __rsub__, __rmul__, __neg__ = map(_method, ["add", "rsub", "mul", "neg"])
    __mod__, __and__, __pow__, __matmul__ = map(_method, ["remainder", "bitwise_and", "pow", "bmm"])
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_method, "lt le gt ge eq ne".split())

    def __floordiv__(self, divisor: Any) -> Traced:
        op = aten.div.Tensor_mode if isinstance(divisor, Traced) else aten.div.Scalar_mode
        return self._add(self._build, op, self, divisor, rounding_mode="floor")

    def __getitem__(self, key: Any) -> Traced:
        """Takes slices, `None` and `...`, or the number of one of several results."""
        if not shapes.is_tensor(self.node):
            return self._add(self._build, operator.getitem, self, key)
        parts, x, dim = key if isinstance(key, tuple) else (key,), self, 0
        for part in parts:
            if part is Ellipsis:
                dim += self.dim() - sum(isinstance(one, slice) for one in parts)
                continue
            if part is None:
                x = x.unsqueeze(dim)
            elif part.start or part.stop is not None or part.step not in (None, 1):
                bounds = part.start or 0, part.stop, part.step or 1
                x = self._add(self._build, aten.slice.Tensor, x, dim, *bounds)
            dim += 1
        return x

    @property
    def shape(self) -> torch.Size:
        """For `shapes.equal`, and for a reshape with at most one dynamic size."""
        return shapes.value(self.node).shape

    def size(self, dim: int | None = None) -> Any:
        """Here a dynamic size is a node that reads it at run time, and can only be passed on."""
        return self._build.sizes(self.node) if dim is None else self._build.size(self.node, dim)

    @property
    def dtype(self) -> torch.dtype:
        return shapes.value(self.node).dtype

    def dim(self) -> int:
        return len(self.shape)

    def to(self, dtype: torch.dtype) -> Traced:
        return self._add(self._build.cast, self, dtype)

    def contiguous(self) -> Traced:
        return self._add(self._build.contiguous, self)

    def reshape(self, *sizes: Any) -> Traced:
        return self._add(self._build.view, self, _listed(sizes))

    def expand(self, *sizes: Any) -> Traced:
        return self._add(self._build.expand, self, _listed(sizes))

    def permute(self, *order: Any) -> Traced:
        return self._add(self._build.permute, self, _listed(order))

    @property
    def mT(self) -> Traced:
        return self.permute(*range(self.dim() - 2), self.dim() - 1, self.dim() - 2)

    def narrow(self, dim: int, start: int, length: int) -> Traced:
        return self[(*[slice(None)] * (dim % self.dim()), slice(start, start + length))]

    def softmax(self, dim: int) -> Traced:
        return self.apply("_softmax", self, dim, False)

    def where(self, condition: Traced, other: Traced) -> Traced:
        return self.apply("where", condition, self, other)

    def new_full(self, sizes: Sequence[Any], fill: Any) -> Traced:
        return self._add(self._build.full, sizes, fill, self.dtype)
