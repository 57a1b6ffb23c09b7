"""Steps in wherever a running model uses a layer's weight.

Weights are recognised by their values. So this works alike on an exported program, and on the
module that it came from, even where that has another dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from unclone.backends.quantization.layers import LINEAR, WEIGHTED, Layer
from unclone.backends.quantization.rounding import Rounded
from unclone.fx_passes.control_flow import recurrence
from unclone.fx_passes.core import expert_product
from unclone.fx_passes.core.compat import pytree

# A layer's operator, as a function of its input and of its weight by rows.
Apply = Callable[[Tensor, Tensor], Tensor]
# Takes a layer, its operator and those two, and returns the layer's result.
Visitor = Callable[[Layer, Apply, Tensor, Tensor], Tensor]

_SAMPLED = 16
_CELLS = {layer.overloadpacket.__name__: cell for layer, cell in recurrence.CELLS.items()}


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _scan(body: Any, carries: Sequence[Any], sequences: Any, operands: Sequence[Any]) -> Any:
    turns = []
    for slices in zip(*sequences, strict=True):
        results = body(*carries, *slices, *operands)
        carries = results[: len(carries)]
        turns.append(results[len(carries) :])
    return [*carries, *map(torch.stack, zip(*turns, strict=True))]


def _while(goes_on: Any, body: Any, carries: Sequence[Any], operands: Sequence[Any]) -> Any:
    while pytree.tree_leaves(goes_on(*carries, *operands))[0]:
        carries = body(*carries, *operands)
    return tuple(carries)


_IN_PYTHON: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.scan: _scan,
    torch.ops.higher_order.while_loop: _while,
    torch.ops.higher_order.map_impl: lambda body, *rest: _scan(body, (), *rest),
}


@dataclass(frozen=True)
class Routed:
    """The operator of a stack of experts, in one call."""

    indices: Tensor
    sizes: torch.Size

    def rows_of(self, expert: int) -> slice:
        return slice(expert * self.sizes[1], (expert + 1) * self.sizes[1])

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        def expert(number: int, own: Tensor) -> Tensor:
            return functional.linear(own, weight[self.rows_of(number)])

        return expert_product.routed(x, self.indices, self.sizes, expert)


def _experts_of_rows(
    rows: Tensor, stack: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    """For the operands of `grouped_mm`, if it only multiplies each row by its expert's matrix."""
    if (rows.dim(), stack.dim()) != (2, 3) or bias is not None:
        return None
    places = torch.arange(len(rows))
    return torch.searchsorted(offs, places, right=True) if out_dtype in (None, rows.dtype) else None


def _fingerprint(role: str, weight: Tensor) -> tuple[Any, ...]:
    steps = [slice(None, None, max(1, size // _SAMPLED)) for size in weight.shape[:2]]
    return role, weight.shape, weight.detach()[tuple(steps)].half().contiguous().numpy().tobytes()


class Watching(TorchFunctionMode):
    def __init__(self, layers: Iterable[Layer], visit: Visitor) -> None:
        super().__init__()
        self._visit = visit
        self._layers: dict[tuple[Any, ...], list[Layer]] = {}
        for layer in layers:
            self._layers.setdefault(_fingerprint(layer.role, layer.weight), []).append(layer)

    def _find(self, role: str, weight: Tensor) -> Layer | None:
        alike = self._layers.get(_fingerprint(role, weight), [])
        if len(alike) > 1:
            alike = [one for one in alike if torch.equal(one.weight, weight.to(one.weight.dtype))]
        return alike[0] if alike else None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (functional.embedding, functional.multi_head_attention_forward):
            # These are written in Python, and the operators are inside.
            with self:
                return redispatch_function(func, types, args, kwargs)
        if plain := _IN_PYTHON.get(func):
            # torch would run a body out of this mode's sight. Its keywords matter only to tracing.
            with self:
                return plain(*args)
        name = getattr(func, "__name__", "").strip("_").partition(".")[0]
        # A packed sequence has its hidden state third.
        if name in _CELLS and isinstance(args[3], bool):
            with self:
                return partial(recurrence.layers, may_loop=False)(_CELLS[name], *args)
        if name == "grouped_mm" and (indices := _experts_of_rows(*args, **kwargs)) is not None:
            return self._experts(args[0], indices, args[1].mT)
        if name == "experts" and args[3] is None:
            return self._experts(*args[:3])
        how = WEIGHTED.get(name)
        if how and len(args) > max(how.input, how.weight):
            x, weight = args[how.input], args[how.weight]
            is_weight = weight.dim() > 1 and weight.is_floating_point()
            if is_weight and (layer := self._find(how.role, how.by_rows(weight))):

                def apply(x: Tensor, rows: Tensor) -> Any:
                    changed = list(args)
                    changed[how.input], changed[how.weight] = x, how.by_rows(rows)
                    return func(*changed, **kwargs)

                return self._visit(layer, apply, x, how.by_rows(weight))
        return func(*args, **kwargs)

    def _experts(self, x: Tensor, indices: Tensor, stack: Tensor) -> Tensor:
        """As our operator has them, or as transformers does, with the rows sorted by expert."""
        apply, rows = Routed(indices % len(stack), stack.shape), stack.flatten(0, 1)
        layer = self._find(LINEAR, rows)
        return self._visit(layer, apply, x, rows) if layer else apply(x, rows)


def with_rounded_weights(rounded: Mapping[Layer, Rounded]) -> Watching:
    """In this context, the float model computes with the values that were rounded to."""
    return Watching(
        rounded, lambda layer, apply, x, own: apply(x, rounded[layer].values(own.dtype))
    )
