"""Which values are known at export time, and what they are."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import compat, ops, origin, programs, shapes
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.lazy_weights import LazyWeight, pieces

LITERALS = frozenset({InputKind.CONSTANT_TENSOR})
WEIGHTS = LITERALS | {InputKind.PARAMETER}
WEIGHTS_AND_BUFFERS = WEIGHTS | {InputKind.BUFFER}

# `peek` computes no value larger than this, since its callers only want to inspect it.
_PEEK_BYTES = 1 << 22
_INDEX_ARGUMENTS = ("index", "indices", "target")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_OTHERS_THAT_MAY_FAIL = ("linalg_", "one_hot", "masked_scatter")


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's elements in memory order, as bytes."""
    with compat.unset_fake_temporarily():
        packed = tensor.detach().permute(shapes.dim_order(tensor)).contiguous()
        return packed.as_strided([tensor.numel()], [1]).view(torch.uint8)


def same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.nbytes == other.nbytes and torch.equal(bytes_of(one), bytes_of(other))


def digest(tensor: Tensor) -> str:
    """A hash that is the same for tensors of equal type, layout and bytes."""
    hashed = hashlib.sha256(repr((tensor.dtype, tensor.shape, shapes.dim_order(tensor))).encode())
    with compat.unset_fake_temporarily():
        is_in_pieces = isinstance(tensor, LazyWeight) and tensor.is_contiguous()
        for _, part in pieces(tensor) if is_in_pieces else [(None, tensor)]:
            hashed.update(bytes_of(part).numpy().data)
    return hashed.hexdigest()[:16]


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the address just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def overlap(first: Tensor, second: Tensor) -> bool:
    (start, end), (other_start, other_end) = byte_range(first), byte_range(second)
    if max(start, other_start) >= min(end, other_end):
        return False
    if first.is_contiguous() and second.is_contiguous():
        return True
    # Strided views of one tensor, such as two columns, can interleave and still share nothing.
    size = min(first.itemsize, second.itemsize)
    if first.itemsize != second.itemsize or (start - other_start) % size:
        return True
    base = min(start, other_start)
    marks = torch.zeros((max(end, other_end) - base) // size, dtype=torch.uint8)
    marks.as_strided(first.shape, first.stride(), (start - base) // size).fill_(1)
    return bool(marks.as_strided(second.shape, second.stride(), (other_start - base) // size).any())


def is_dense_tensor(value: Any) -> bool:
    """False for a subclass such as a quantized weight, which keeps its data in other tensors."""
    return type(value) in (Tensor, torch.nn.Parameter)


def is_plain(tensor: Any) -> bool:
    return isinstance(tensor, LazyWeight) or (
        is_dense_tensor(tensor) and tensor.device.type == "cpu"
    )


def is_repeatable(node: Node) -> bool:
    """Whether the operator is known to give the same result whenever its operands are the same."""
    return not (ops.is_foreign(node) or ops.is_random(node) or "empty" in ops.kind(node))


def may_fail(node: Node) -> bool:
    """Whether an operator rejects some values, as it does an index that is out of range."""
    kind, schema = ops.kind(node), ops.schema(node)
    if kind in _DIVISIONS:
        return not shapes.value(node).is_floating_point()
    arguments = schema.arguments if schema else ()
    is_indexed = any(a.name in _INDEX_ARGUMENTS and "Tensor" in str(a.type) for a in arguments)
    return is_indexed or kind.startswith(_OTHERS_THAT_MAY_FAIL)


class KnownValues:
    def __init__(
        self, program: ExportedProgram | None, aliases: AliasAnalysis, kinds: frozenset[InputKind]
    ) -> None:
        self._aliases = aliases
        self._values: dict[Node, Any] = {}
        self._is_known: dict[Node, bool] = {}
        if program is None:
            return
        for node, spec, tensor in programs.stored(program):
            kind = InputKind.CONSTANT_TENSOR if compat.is_lifted_scalar(spec) else spec.kind
            if kind not in kinds or aliases.is_mutated(node):
                continue
            # A tagged weight goes to a separate file. The app may replace that file.
            tagged = compat.DELEGATE_DATA_FILE in origin.notes(node) or programs.is_swappable(spec)
            if is_plain(tensor) and not tagged:
                self._values[node] = tensor.detach()
                self._is_known[node] = True

    def add(self, node: Node, tensor: Tensor) -> None:
        self._values[node], self._is_known[node] = tensor, True

    def _can_compute(self, node: Node) -> bool:
        if ops.schema(node) is None and ops.kind(node) != "getitem":
            return False
        if ops.written(node) or self._aliases.is_mutated(node) or not is_repeatable(node):
            return False
        results = pytree.tree_leaves(node.meta.get("val"))
        return all(isinstance(result, Tensor) and shapes.is_static(result) for result in results)

    def __contains__(self, node: Node) -> bool:
        pending = [node]
        while pending:
            top = pending[-1]
            if top in self._is_known:
                pending.pop()
            elif not self._can_compute(top):
                self._is_known[top] = False
            elif unseen := [n for n in top.all_input_nodes if n not in self._is_known]:
                pending += unseen
            else:
                has_operands = all(self._is_known[n] for n in top.all_input_nodes)
                self._is_known[top] = has_operands and not self._fails(top)
        return self._is_known[node]

    def _fails(self, node: Node) -> bool:
        """Whether computing it raises. It may be in a branch that is never taken, so it stays."""
        try:
            if may_fail(node):
                self.compute(node)
        except (IndexError, RuntimeError):
            return True
        return False

    def compute(self, node: Node) -> Any:
        pending = [node]
        with torch.no_grad(), compat.unset_fake_temporarily():
            while pending:
                top = pending[-1]
                if top in self._values:
                    pending.pop()
                elif missing := [n for n in top.all_input_nodes if n not in self._values]:
                    pending += missing
                else:
                    args, kwargs = map_arg((top.args, top.kwargs), self._values.__getitem__)
                    self._values[top] = top.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[node]

    def peek(self, argument: Any) -> Tensor | None:
        """A literal or a small known tensor's value."""
        if isinstance(argument, (bool, int)):
            return torch.tensor(argument)
        if isinstance(argument, float):
            return torch.tensor(argument, dtype=torch.float64)
        if shapes.is_tensor(argument) and argument in self:
            return self.compute(argument) if shapes.nbytes(argument) <= _PEEK_BYTES else None
        return None
