"""What models of text and of speech share that have an encoder: the method `text_decoder`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from unclone.fx_passes.core import compat
from unclone.scripts.huggingface import caches, limits, repairs
from unclone.scripts.huggingface.trials import some_target, some_tokens
from unclone.scripts.huggingface.wrapping import Exportable

# A row of the encoder's output is padding if it starts with this many zeros.
_ZEROS_OF_PADDING = 8
# However large the model, the longest target of a trial has this many tokens.
_FEWEST_STEPS = 10
# The target gets one share of a trial's work. The others are for the longest source.
_SHARES_OF_THE_WORK = 3


class _CrossLayer(cache_utils.DynamicLayer):
    """Writes the rows that it is given over the first ones, and gives all."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values = keys, values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        rows = torch.arange(key_states.shape[-2])
        assert self.keys is not None and self.values is not None
        if self.values.is_contiguous():
            self.values.index_copy_(2, rows, value_states)
        else:
            self.values.mT.index_copy_(3, rows, value_states.mT)
        return self.keys.index_copy_(2, rows, key_states), self.values


class TextDecoder(nn.Module):
    """Gives the logits after one token. The encoder's keys and values are computed at position 0.

    A branch would have to copy them at every other position. So there, `fewest_rows` are computed
    again.
    """

    def __init__(
        self,
        model: Any,
        length: int,
        encoded: Tensor,
        source_length: int | None,
        is_quantized: bool,
    ) -> None:
        """`source_length` is the most rows that the encoder gives, if they vary or are padded."""
        super().__init__()
        # torchao asks whether a linear has one row, which export cannot say if it depends on data.
        self._fewest_rows = min(2, encoded.shape[1]) if is_quantized else 1
        self.model, self._source_length = repairs.for_a_fixed_cache(model), source_length
        self._argument = caches.cache_argument(model)
        cross: Any = None

        def fill(own: Any) -> None:
            nonlocal cross
            cross = cache_utils.DynamicCache()
            self._call(torch.zeros(1, 1, dtype=torch.int64), encoded, own, cross, None)

        self.cache = caches.CacheBuffers(caches.filled_cache(model.config, length, fill))
        self.used, self.used_by_source = caches.UsedSlots(), caches.UsedSlots()
        self._layers = len(cross.layers)
        for index, layer in enumerate(cross.layers):
            batch, heads, rows, width = layer.keys.shape
            keys = layer.keys.new_zeros(batch, heads, source_length or rows, width)
            self.register_buffer(f"cross_keys_{index}", keys, persistent=False)
            # Transposed, XNNPACK reads them where they lie. With a mask, only some are read anyway.
            values = torch.zeros_like(keys) if source_length else keys.mT.contiguous()
            self.register_buffer(f"cross_values_{index}", values, persistent=False)

    def _call(
        self, token: Tensor, rows: Tensor, own: Any, cross: Any, mask: Tensor | None
    ) -> Tensor:
        cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
        cache.cross_attention_cache = cross
        return self.model(
            decoder_input_ids=token,
            encoder_outputs=BaseModelOutput(rows),
            attention_mask=mask,
            use_cache=True,
            **{self._argument: cache},
        ).logits

    def forward(self, input_ids: Tensor, encoder_output: Tensor, cache_position: Tensor) -> Tensor:
        position, length, mask = cache_position[0], encoder_output.shape[1], None
        is_new = position == 0
        self.cache.advance(position, position)
        self.used(self.cache.keys_and_values(), is_new, position, position)
        rows = self._rows_to_project(encoder_output, is_new)
        if self._source_length:
            held = [state for _, state in self.named_buffers(recurse=False)]
            self.used_by_source(held, is_new, 0, torch.full((1,), length - 1))
            slots = torch.arange(self._source_length)
            is_token = (encoder_output[0, :, :_ZEROS_OF_PADDING] != 0).any(-1)
            is_open = (slots < length) & is_token.index_select(0, slots.clamp(max=length - 1))
            mask = self._mask(is_open, encoder_output.dtype)
        cross = cache_utils.Cache(layers=list(map(self._cross_layer, range(self._layers))))
        return self._call(input_ids, rows, self.cache.at(position), cross, mask)

    def _rows_to_project(self, encoder_output: Tensor, is_new: Tensor) -> Tensor:
        length = encoder_output.shape[1]
        count: Any = (is_new * length).clamp(min=self._fewest_rows).item()
        compat.assume(count >= self._fewest_rows)
        compat.assume(count <= (self._source_length or length))
        if self._source_length and self._fewest_rows > 1:
            # A source of one token has its row twice. The mask hides the second.
            return encoder_output.index_select(1, torch.arange(count).clamp(max=length - 1))
        compat.assume(count <= length)
        return encoder_output[:, :count]

    def _mask(self, is_open: Tensor, dtype: torch.dtype) -> Tensor:
        """transformers passes this mask on as it is, and its eager attention adds it to scores."""
        is_open = is_open.view(1, 1, 1, -1)
        decoder = self.model.get_decoder()
        config = getattr(decoder, "config", self.model.config)
        # transformers documents this attribute, despite its underscore.
        if config._attn_implementation == "sdpa":  # noqa: SLF001
            return is_open
        return torch.where(is_open, 0.0, torch.finfo(dtype).min).to(dtype)

    def _cross_layer(self, index: int) -> _CrossLayer:
        keys, values = (getattr(self, f"cross_{name}_{index}") for name in ("keys", "values"))
        return _CrossLayer(keys, values if self._source_length else values.mT)


def as_method(decoder: nn.Module, config: Any, encoded: Tensor, rows: Any = None) -> Exportable:
    """`rows` has the dynamic sizes of the encoder's output."""
    step = (some_tokens(config, 1), encoded, torch.zeros(1, dtype=torch.int64))
    return Exportable(decoder, step, ("logits",), (None, rows, None))


def facts_of(model: Any, length: int) -> dict[str, Any]:
    return {
        "get_max_seq_len": length,
        "get_vocab_size": model.config.vocab_size,
        "get_eos_ids": model.generation_config.eos_token_id,
        "decoder_start_token_id": model.generation_config.decoder_start_token_id,
    }


def longest_target(model: Any, slots: int) -> tuple[Tensor, list[str]]:
    """Tokens that fill the decoder's cache, or as many as are affordable and a note of that."""
    affordable = limits.affordable_tokens(model.get_decoder(), 1) // _SHARES_OF_THE_WORK
    count = min(slots, max(_FEWEST_STEPS, affordable))
    note = f"To save time, the decoder was tried up to {count:,} of its {slots:,} tokens."
    return some_target(model.config, count), [note] * (count < slots)
