"""Runs a `while_loop`'s functions inside a `scan`, which carries only tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, traceback
from torch.fx.node import map_arg

from unclone.fx_passes.core import ops
from unclone.fx_passes.core.compat import pytree

# These mean the same for a Python integer and for an int64 tensor.
_ARITHMETIC = {
    getattr(operator, name)
    for name in "add sub mul floordiv mod neg lt le gt ge eq ne and_ or_".split()
}


def as_tensors(values: Sequence[Any]) -> list[Tensor]:
    return [_as_tensor(value) for value in values]


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    is_flag = isinstance(value, (bool, torch.SymBool))
    return torch.scalar_tensor(value, dtype=torch.bool if is_flag else torch.int64)


def like(first: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The last values of the carries, as numbers where the first ones were."""
    pairs = zip(first, tensors, strict=False)
    return tuple(last if isinstance(given, Tensor) else last.item() for given, last in pairs)


def untracked(tensor: Tensor) -> Tensor:
    """Tracing remembers the value of `torch.tensor(0)`, even through a clone, and would use that
    first value in every turn. It does not follow a value through `copy_`.
    """
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def call(function: GraphModule, *given: Any) -> list[Tensor]:
    """Its results as tensors. A tensor may be given where it takes a Python integer."""
    with traceback.preserve_node_meta():
        return as_tensors(pytree.tree_leaves(_WithTensorsForNumbers(function).run(*given)))


class _WithTensorsForNumbers(Interpreter):
    """ExecuTorch cannot trace arithmetic on a number that a loop carries, so it stays a tensor."""

    def _stands_for_a_number(self, node: Node) -> bool:
        is_number = isinstance(node.meta.get("val"), (*torch.types.py_sym_types, int))
        return is_number and isinstance(self.env[node], Tensor)

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[tuple, dict]:
        if n.op != "call_function" or n.target in _ARITHMETIC:
            return super().fetch_args_kwargs_from_env(n)

        def value(node: Node) -> Any:
            return self.env[node].item() if self._stands_for_a_number(node) else self.env[node]

        return map_arg(n.args, value), map_arg(n.kwargs, value)

    def run_node(self, n: Node) -> Any:
        # The kernels check their indices themselves.
        is_assertion = ops.kind(n) == "_assert_scalar"
        if is_assertion and any(map(self._stands_for_a_number, n.all_input_nodes)):
            return None
        return super().run_node(n)
