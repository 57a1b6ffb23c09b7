"""A decoder's cache as buffers, which export then takes for state."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from unclone.fx_passes.core import compat
from unclone.scripts.models.huggingface.wrapping import Unsupported

_CARRIED = ("conv_states", "recurrent_states")


def cache_argument(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values", "cache_params"):
        if name in parameters:
            return name
    raise Unsupported(model.config, "takes no cache of transformers' kind")


def empty_cache(config: Any, length: int) -> Any:
    """A sliding window gets all slots too, and its mask does the sliding."""
    cache = cache_utils.StaticCache(config=config, max_cache_len=length)
    for position, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.StaticSlidingWindowLayer:
            cache.layers[position] = cache_utils.StaticLayer(length)
        elif getattr(layer, "is_sliding", False) or "Compressed" in type(layer).__name__:
            raise Unsupported(config, f"has a cache of the kind {type(layer).__name__}")
    return cache


class UsedSlots(nn.Module):
    """Clears the slots that the last text used, when a new one starts.

    A mask is not enough: it gives them a weight of 0, and 0 times a NaN is NaN.
    """

    highest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("highest", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(
        self, caches: list[Tensor], is_new: Tensor, first: Tensor | int, last: Tensor
    ) -> None:
        """Call it before the slots from `first` to `last` are written, in each of `caches`."""
        if not caches:
            return
        slots = caches[0].shape[2]
        # A branch would copy the caches. So within a text, it clears the slot that is written next.
        stale = self.highest * is_new
        count: Any = stale.clamp(max=slots - 1).item() + 1
        compat.assume(count >= 1)
        compat.assume(count <= slots)
        rows = torch.arange(count) + first
        zeros: dict[Any, Tensor] = {}
        for cache in caches:
            batch, heads, _, width = cache.shape
            if (kind := (cache.shape, cache.dtype)) not in zeros:
                # In the order of a paged cache. `cache.new_zeros` would keep it from being paged.
                by_slots = torch.zeros(count, batch, heads, width, dtype=cache.dtype)
                zeros[kind] = by_slots.permute(1, 2, 0, 3)
            cache.index_copy_(2, rows, zeros[kind])
        self.highest.copy_((self.highest - stale).maximum(last))


class CacheBuffers(nn.Module):
    """Made from a cache that one call has filled, and so given its shapes."""

    def __init__(self, filled: Any) -> None:
        super().__init__()
        self._cache = filled
        self.is_recurrent = False
        for position, layer in enumerate(filled.layers):
            for name in ("keys", "values"):
                self._keep(f"{name}_{position}", getattr(layer, name, None))
            for name in _CARRIED:
                for number, state in getattr(layer, name, {}).items():
                    self._keep(f"{name}_{position}_{number}", state)
                    self.is_recurrent |= name == "recurrent_states" and state is not None
        self._cache = self._lend(None)

    def _keep(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.register_buffer(name, torch.zeros_like(tensor), persistent=False)

    def keys_and_values(self) -> list[Tensor]:
        return [state for name, state in self.named_buffers() if not name.startswith(_CARRIED)]

    def at(self, position: Tensor) -> Any:
        """The cache for a call that starts at `position`. At 0, nothing is carried over."""
        for name, state in self.named_buffers():
            if name.startswith(_CARRIED):
                state.masked_fill_(position == 0, 0)
        return self._lend(position)

    def _lend(self, position: Tensor | None) -> Any:
        # Export swaps the buffers for tracers, so the layers must get them anew at each call.
        cache = copy.copy(self._cache)
        cache.layers = list(map(copy.copy, cache.layers))
        for index, layer in enumerate(cache.layers):
            for name in ("keys", "values"):
                if hasattr(layer, name):
                    setattr(layer, name, getattr(self, f"{name}_{index}", None))
            for name in _CARRIED:
                if hasattr(layer, name):
                    numbers = getattr(layer, name)
                    states = {n: getattr(self, f"{name}_{index}_{n}", None) for n in numbers}
                    setattr(layer, name, states)
            for name in ("cumulative_length", "cumulative_length_linear"):
                if hasattr(layer, name):
                    setattr(layer, name, None if position is None else position.clone())
        return cache
