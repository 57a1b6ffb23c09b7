"""A decoder's cache as buffers, which export then takes for state."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from unclone.fx_passes.core import compat
from unclone.scripts.huggingface import limits
from unclone.scripts.huggingface.refusals import Unsupported

# A cache is measured at this length before a longer one is made.
_SLOTS_TO_MEASURE = 1024
_IN_SLOTS, _CARRIED = ("keys", "values"), ("conv_states", "recurrent_states")
_NO_WAY_BACK = "it starts at position 0 or where the last ended, since its state cannot go back"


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


def filled_cache(config: Any, length: int, call: Callable[[Any], Any]) -> Any:
    """A cache of `length` slots, after `call` has put one token into it."""

    def filled(slots: int) -> Any:
        with torch.no_grad():
            call(cache := empty_cache(config, slots))
        return cache

    if length > _SLOTS_TO_MEASURE:
        held = CacheBuffers(filled(_SLOTS_TO_MEASURE)).keys_and_values()
        nbytes = sum(state.nbytes for state in held) * length // _SLOTS_TO_MEASURE
        limits.require_room(f"A cache of {length:,} tokens", nbytes, "--max_seq_len")
    return filled(length)


class UsedSlots(nn.Module):
    """Clears the slots that the last text used, when a new one starts.

    A mask is not enough: it gives them a weight of 0, and 0 times a NaN is NaN.
    """

    # The highest slot in use. The name's end lets a saved cache be cut at an earlier token.
    highest_unclone_bookkeeping: Tensor

    def __init__(self) -> None:
        super().__init__()
        zero = torch.zeros(1, dtype=torch.int64)
        self.register_buffer("highest_unclone_bookkeeping", zero, persistent=False)

    def forward(
        self, caches: list[Tensor], is_new: Tensor, first: Tensor | int, last: Tensor
    ) -> None:
        """Call it before the slots from `first` to `last` are written, in each of `caches`."""
        if not caches:
            return
        slots = caches[0].shape[2]
        # A branch would copy the caches. So within a text, it clears the slot that is written next.
        highest = self.highest_unclone_bookkeeping
        stale = highest * is_new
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
        highest.copy_((highest - stale).maximum(last))


class CacheBuffers(nn.Module):
    """Made from a cache that one call has filled, and so given its shapes."""

    next_position: Tensor

    def __init__(self, filled: Any) -> None:
        super().__init__()
        self._cache = filled
        self.is_recurrent = False
        for position, layer in enumerate(filled.layers):
            for name in _IN_SLOTS:
                self._keep(f"{name}_{position}", getattr(layer, name, None))
            for name in _CARRIED:
                for number, state in getattr(layer, name, {}).items():
                    self._keep(f"{name}_{position}_{number}", state)
                    self.is_recurrent |= name == "recurrent_states" and state is not None
        self._cache = self._lend(None)
        if self._carried():
            next_position = torch.zeros(1, dtype=torch.int64)
            self.register_buffer("next_position", next_position, persistent=False)

    def _keep(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.register_buffer(name, torch.zeros_like(tensor), persistent=False)

    def keys_and_values(self) -> list[Tensor]:
        return [state for name, state in self.named_buffers() if name.startswith(_IN_SLOTS)]

    def _carried(self) -> list[Tensor]:
        return [state for name, state in self.named_buffers() if name.startswith(_CARRIED)]

    def advance(self, first: Tensor, last: Tensor) -> None:
        """Call it before any state changes, for a call from position `first` to `last`."""
        if self._carried():
            follows = (first == 0) | (first == self.next_position)
            compat.assert_tensor(follows, _NO_WAY_BACK)
            self.next_position.copy_(last[None] + 1)

    def at(self, position: Tensor) -> Any:
        """The cache for a call that starts at `position`. At 0, nothing is carried over."""
        for state in self._carried():
            state.masked_fill_(position == 0, 0)
        return self._lend(position)

    def _lend(self, position: Tensor | None) -> Any:
        # Export swaps the buffers for tracers, so the layers must get them anew at each call.
        cache = copy.copy(self._cache)
        cache.layers = list(map(copy.copy, cache.layers))
        for index, layer in enumerate(cache.layers):
            for name in _IN_SLOTS:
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
