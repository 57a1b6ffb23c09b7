"""Gives layers other weights, with which the float program computes the same."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unclone.backends.quantization.layers import (
    CONVOLUTION,
    WEIGHTED,
    Layer,
    ancestors,
    bias_of,
    weight_of,
)
from unclone.backends.xnnpack.forms.layers import folded_norm, norm_after
from unclone.fx_passes.core import ops, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter


class WeightEditor:
    """Edits a functional program in place. It takes `linear` and convolutions."""

    def __init__(self, program: ExportedProgram) -> None:
        self._rewriter = Rewriter(program, program.graph_module, Record(), Options())
        self._replaced: set[Node] = set()

    def bias(self, node: Node) -> Tensor | None:
        return self._rewriter.known.compute(bias) if (bias := bias_of(node)) else None

    def replace(self, node: Node, rows: Tensor, bias: Tensor | None) -> None:
        self._replaced.update(*map(ancestors, filter(None, (weight_of(node), bias_of(node)))))
        weight = WEIGHTED[ops.kind(node)].by_rows(rows)
        stored = (
            x if x is None else self._rewriter.constant(x.float(), node) for x in (weight, bias)
        )
        node.args = (node.args[0], *stored, *node.args[3:])
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "bias"}

    def fold(self, node: Node, layer: Layer) -> None:
        """The layer takes in a batch norm after it, and its weight gets the plain order."""
        x, rows, bias = ops.first(node), layer.weight, self.bias(node)
        is_plain = shapes.is_contiguous(shapes.value(weight_of(node)))
        result = norm_after(self._rewriter, node) if has_channels_second(node) else None
        if result:
            rows, bias = folded_norm(self._rewriter, result, rows, bias)
            self._replaced.update(*map(ancestors, ops.nodes_in(ops.first(result).args[1:])))
            result.replace_all_uses_with(node)
            self._rewriter.erase_unused(result)
        if (
            layer.role == CONVOLUTION
            and not is_plain
            and not shapes.is_contiguous(shapes.value(node))
        ):
            # The result's layout came from the weight, and a later `view` may rely on it.
            build = self._rewriter.before(node)
            node.update_arg(0, build(aten.clone.default, x, memory_format=torch.channels_last))
        if result or not is_plain:
            self.replace(node, rows, bias)

    def store_number(self, product: Node) -> None:
        """Only a tensor can be rounded."""
        number = torch.tensor([product.args[1]], dtype=torch.float32)
        product.target = aten.mul.Tensor
        product.update_arg(1, self._rewriter.constant(number, product))

    def finish(self) -> None:
        programs.drop_unread(self._rewriter.program, self._replaced)
        programs.sync_outputs(self._rewriter.program)


def has_channels_second(node: Node) -> bool:
    """Whether a layer's input and result have a batch, then channels, then any positions."""
    return shapes.value(node).dim() == shapes.value(weight_of(node)).dim()
