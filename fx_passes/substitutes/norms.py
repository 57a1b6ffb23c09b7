"""PyTorch's norms, which ask whether their input is empty, or a single value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from unclone.fx_passes.core import compat, shapes


def batch_norm(
    original: Callable[..., Tensor],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training or not isinstance(input, Tensor) or not shapes.is_data_dependent(input):
        return original(input, running_mean, running_var, weight, bias, training, momentum, eps)
    statistics = running_mean, running_var
    return compat.FROZEN_BATCH_NORM(input, weight, bias, *statistics, momentum, eps)[0]


def refuse_a_single_value(original: Callable[..., None], size: Sequence[shapes.Size]) -> None:
    """Group and instance norms raise for a single value. The file gives their bias instead."""
    if not has_free_unbacked_symbols(list(size)):
        original(size)
