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

from unclone.fx_passes.core import compat, ops, programs, shapes
from unclone.fx_passes.core.alias import AliasAnalysis
from unclone.fx_passes.core.compat import pytree

LITERALS = frozenset({InputKind.CONSTANT_TENSOR})
WEIGHTS = LITERALS | {InputKind.PARAMETER}
WEIGHTS_AND_BUFFERS = WEIGHTS | {InputKind.BUFFER}

# A rule that only wants to look at a value does not get to compute a large one.
_PEEK_BYTES = 1 << 22


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's elements in memory order, as bytes."""
    with compat.unset_fake_temporarily():
        packed = tensor.detach().permute(shapes.dim_order(tensor)).contiguous()
        return packed.as_strided([tensor.numel()], [1]).view(torch.uint8)


def same_bytes(one: Tensor, other: Tensor) -> bool:
    return one.nbytes == other.nbytes and torch.equal(bytes_of(one), bytes_of(other))


def digest(tensor: Tensor) -> str:
    """The same for tensors of equal type, layout and bytes."""
    hashed = hashlib.sha256(repr((tensor.dtype, tensor.shape, shapes.dim_order(tensor))).encode())
    with compat.unset_fake_temporarily():
        hashed.update(bytes_of(tensor).numpy().data)
    return hashed.hexdigest()[:16]


def is_dense_tensor(value: Any) -> bool:
    """Not a subclass, such as a quantized weight, whose storage is not its data."""
    return type(value) in (Tensor, torch.nn.Parameter)


def is_plain(tensor: Any) -> bool:
    return is_dense_tensor(tensor) and tensor.device.type == "cpu"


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
            # A tagged weight goes to a separate file, where it can be swapped.
            tagged = compat.DELEGATE_DATA_FILE in node.meta.get(compat.CUSTOM, {})
            if is_plain(tensor) and not tagged:
                self._values[node] = tensor.detach()
                self._is_known[node] = True

    def add(self, node: Node, tensor: Tensor) -> None:
        self._values[node], self._is_known[node] = tensor, True

    def _can_compute(self, node: Node) -> bool:
        if node.op != "call_function" or ops.is_foreign(node) or ops.is_random(node):
            return False
        if ops.schema(node) is None and ops.kind(node) != "getitem":
            return False
        if ops.written(node) or self._aliases.is_mutated(node) or "empty" in ops.kind(node):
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
                self._is_known[top] = all(self._is_known[n] for n in top.all_input_nodes)
        return self._is_known[node]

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
