"""Operators that ExecuTorch neither decomposes nor accepts, in terms of ones that it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from unclone.fx_passes.core import compat, ops, programs, recurrence, shapes

aten = torch.ops.aten


def _var_mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    dims = list(dim or range(x.dim()))
    variance = aten.var.correction(x, dims, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dims, keepdim)


def table_for(root: GraphModule, prefers_loops: bool) -> dict[Any, Callable[..., Any]]:
    nodes = list(programs.all_nodes(root))
    # An instance norm's schema hides that it updates its running statistics.
    to_decompose = {
        node.target
        for node in nodes
        if ops.kind(node) == "var_mean" or (ops.kind(node) == "instance_norm" and ops.written(node))
    }
    defaults = torch.export.default_decompositions() if to_decompose else {}
    looping = {
        node.target: functools.partial(recurrence.layers, recurrence.CELLS[node.target])
        for node in nodes
        if node.target in recurrence.CELLS and (prefers_loops or _has_dynamic_length(node))
    }
    return {
        **{op: defaults[op] for op in to_decompose if op in defaults},
        **compat.get_decompositions([aten._native_batch_norm_legit_functional]),
        aten.var_mean.correction: _var_mean,
        **looping,
    }


def _has_dynamic_length(layer: Node) -> bool:
    steps = shapes.value(ops.first(layer)).shape[int(ops.arguments(layer)["batch_first"])]
    return not isinstance(steps, int)
