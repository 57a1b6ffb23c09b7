"""Causal language models, with a static cache as state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.wrapping import (
    Wrapped,
    length_for,
    some_tokens,
)

_CACHE_LENGTH = 1024


class Decoder(nn.Module):
    """Gives logits for tokens at consecutive positions, and keeps their keys and values."""

    def __init__(self, model: Any, cache_length: int) -> None:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        super().__init__()
        model.generation_config.use_cache = True
        model.generation_config.cache_implementation = "static"
        self.cached = TorchExportableModuleWithStaticCache(model, 1, cache_length)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        # Export swaps the registered buffers for tracers, but not the cache's own references to
        # them. It would take those for constants, and the cache would not be state.
        layers: Any = self.cached.static_cache.layers
        held = [(layer.keys, layer.values, layer.cumulative_length) for layer in layers]
        try:
            for i, layer in enumerate(layers):
                layer.keys = getattr(self.cached, f"key_cache_{i}")
                layer.values = getattr(self.cached, f"value_cache_{i}")
                layer.cumulative_length = getattr(self.cached, f"cumulative_length_{i}")
            return self.cached(input_ids=input_ids, cache_position=cache_position)
        finally:
            for layer, tensors in zip(layers, held, strict=True):
                layer.keys, layer.values, layer.cumulative_length = tensors


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    config = model.config.get_text_config()
    length = length_for(config, options, _CACHE_LENGTH)
    dynamic = not options.disable_dynamic_shapes and length > 4
    count, shapes = 1, None
    if dynamic:
        # Export cannot prove its guards for a call that fills the whole cache at once.
        tokens = Dim("tokens", min=1, max=length - 1)
        count, shapes = 3, ({1: tokens}, {0: tokens})
    # What ExecuTorch's LLM runner asks a program.
    ends = model.generation_config.eos_token_id
    facts = {
        "get_max_seq_len": length - dynamic,
        "get_max_context_len": length,
        "get_vocab_size": config.vocab_size,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": dynamic,
    }
    inputs = (some_tokens(config, count), torch.arange(count))
    known = {name: value for name, value in facts.items() if value is not None}
    return Wrapped(Decoder(model, length), inputs, shapes, known)
