"""Carries each dynamically quantized linear through `to_edge` as one operator.

torchao's operators are slow to trace, and `to_edge` traces a dozen times without changing them.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.backends.xnnpack.guards.quantized_weights import why_unpackable
from unclone.fx_passes.copies import row_wise
from unclone.fx_passes.core import compat, ops, shapes
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, Rule

_KIND = "unclone::held_linear"


@dataclass(frozen=True)
class _Reference:
    """An operand of the held operator, or after those, an earlier step."""

    number: int


# An operator with its arguments and keyword arguments.
_HeldCall = tuple[Any, Any, Any]


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("unclone", "FRAGMENT")
    library.define("held_linear(Tensor[] operands, int columns, int number) -> Tensor")
    torch.library.register_fake(_KIND, _fake, lib=library)
    return library


def _fake(operands: list[Tensor], columns: int, number: int) -> Tensor:
    return operands[0].new_empty([*operands[0].shape[:-1], columns])


class HeldLinears:
    """`hold` is a rule for the ATen program. `release` puts the operators back, on Edge."""

    def __init__(self) -> None:
        self._held: list[list[_HeldCall]] = []
        self.hold = Rule(self._hold, Dialect.ATEN, exact=True, in_bodies=False)
        self.release = Rule(self._release, Dialect.EDGE, exact=True, in_bodies=False)

    def _hold(self, rewriter: Rewriter) -> None:
        for linear in rewriter.calls("linear"):
            if not (members := _members(linear)):
                continue
            _library()
            read = (operand for member in members for operand in member.all_input_nodes)
            operands = [operand for operand in dict.fromkeys(read) if operand not in members]
            references: dict[Node, Any] = {
                node: _Reference(number) for number, node in enumerate([*operands, *members])
            }
            self._held.append(
                [(m.target, *map_arg((m.args, m.kwargs), references.__getitem__)) for m in members]
            )
            arguments = operands, shapes.value(linear).shape[-1], len(self._held) - 1
            held = rewriter.before(linear)(torch.ops.unclone.held_linear.default, *arguments)
            rewriter.swap(linear, held)

    def _release(self, rewriter: Rewriter) -> None:
        for node in rewriter.calls(_KIND):
            operands, _, number = ops.arguments(node).values()
            build, values = rewriter.before(node), list(operands)
            look_up = functools.partial(_value_of, values)
            for target, *arguments in self._held[number]:
                args, kwargs = compat.pytree.tree_map_only(_Reference, look_up, arguments)
                values.append(build(target, *args, **kwargs))
            rewriter.swap(node, values[-1])


def _value_of(values: list[Node], reference: _Reference) -> Node:
    return values[reference.number]


def _members(linear: Node) -> list[Node]:
    """The linear with the quantization that only it uses, the activation's first."""
    dequantized, weight = ops.nodes_in(linear.args[:2])
    result = shapes.value(linear)
    # An image may need its layout restored before it is quantized.
    if result.dim() not in (2, 3) or not row_wise.is_quantized_by_rows(dequantized, 0):
        return []
    is_stored = all(operand.op == "placeholder" for operand in weight.all_input_nodes)
    if ops.kind(weight) != ops.kind(dequantized) or len(weight.users) > 1 or not is_stored:
        return []
    if why_unpackable(weight):
        return []
    quantize = ops.first(dequantized)
    source, scales = shapes.value(ops.first(quantize)), ops.nodes_in(quantize.args[2:4])
    if source.dtype != result.dtype or not shapes.is_contiguous(source):
        return []
    return [ops.first(scales[0]), *scales, quantize, dequantized, weight, linear]
