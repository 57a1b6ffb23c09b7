"""Speech and text models with an encoder, as the two methods that ExecuTorch's ASR runner calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from unclone.fx_passes.core import compat
from unclone.scripts.models.huggingface import caches, repairs, whisper
from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import Translation, some_floats, some_tokens
from unclone.scripts.models.huggingface.wrapping import Exportable, Unsupported, Wrapped, length_for

_TEXT_LENGTH = 512


class Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, source: Tensor) -> Tensor:
        return self.encoder(source, return_dict=True).last_hidden_state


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
        self, model: Any, length: int, encoded: Tensor, source_length: int | None, fewest_rows: int
    ) -> None:
        """`source_length` is the most rows that the encoder gives, if that varies."""
        super().__init__()
        self._fewest_rows = fewest_rows
        self.model, self._source_length = repairs.for_a_fixed_cache(model), source_length
        self._argument = caches.cache_argument(model)
        own = caches.empty_cache(model.config, length)
        cross: Any = cache_utils.DynamicCache()
        with torch.no_grad():
            self._call(torch.zeros(1, 1, dtype=torch.int64), encoded, own, cross, None)
        self.cache = caches.CacheBuffers(own)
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
        self.used(self.cache.keys_and_values(), is_new, position, position)
        rows = self._rows_to_project(encoder_output, is_new)
        if self._source_length:
            held = [state for _, state in self.named_buffers(recurse=False)]
            self.used_by_source(held, is_new, 0, torch.full((1,), length - 1))
            mask = self._mask(torch.arange(self._source_length) < length, encoder_output.dtype)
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


def wrap(model: Any, options: HuggingFaceOptions, is_quantized: bool = False) -> Wrapped:
    config, encoder = model.config, Encoder(model)
    source_length = source_shapes = encoded_shape = None
    if model.main_input_name == "input_ids":
        length = length_for(config, options, _TEXT_LENGTH)
        source = some_tokens(config, length if options.disable_dynamic_shapes else min(length, 7))
        sources = [some_tokens(config, length), some_tokens(config, length).flip(1)]
        if not options.disable_dynamic_shapes and length > 2:
            sources[1] = sources[1][:, : min(length - 1, 5)]
            source_length, encoded_shape = length, {1: Dim("tokens", min=1, max=length)}
            source_shapes = (encoded_shape,)
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_target_positions"):
        length = length_for(config, options, config.max_target_positions)
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        source = some_floats(shape, model.dtype)
        sources = [source, -source]
    else:
        raise Unsupported(
            config, f"has an encoder that takes {model.main_input_name} of an unknown shape"
        )
    with torch.no_grad():
        encoded = encoder(source)
    # torchao asks whether a linear has one row, and export cannot answer if that depends on data.
    fewest_rows = min(2, encoded.shape[1]) if is_quantized else 1
    decoder = TextDecoder(model, length, encoded, source_length, fewest_rows)
    step = (some_tokens(config, 1), encoded, torch.zeros(1, dtype=torch.int64))
    facts = {
        "get_max_seq_len": length,
        "get_vocab_size": config.vocab_size,
        "get_eos_ids": model.generation_config.eos_token_id,
        "decoder_start_token_id": model.generation_config.decoder_start_token_id,
    }
    methods = {
        "encoder": Exportable(encoder, (source,), source_shapes),
        "text_decoder": Exportable(decoder, step, (None, encoded_shape, None)),
    }
    # ExecuTorch's ASR module for Android calls `forward` of the file that it is given for this.
    first = {"forward": whisper.log_mel(model)} if options.log_mel else {}
    # A planned input would be copied at every token.
    trial = Translation(config, sources, length)
    return Wrapped(methods, trial, facts, borrows_inputs=True, preprocessing=first)
