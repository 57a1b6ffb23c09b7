"""Causal language models, with a static cache as state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface import repairs
from unclone.scripts.models.huggingface.options import LOGITS, HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import Generation, main_result, some_tokens
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped, length_for

_CACHE_LENGTH = 1024


class Decoder(nn.Module):
    """Gives logits for tokens at consecutive positions, and keeps their keys and values.

    With `logits="last"`, it gives those of the last token only. With `clears_slots`, a call at
    position 0 zeroes the last text's keys and values, so that no NaN among them reaches the new
    one. That takes a size that depends on data, which `lower` allows and few other backends do.
    """

    def __init__(
        self, model: Any, cache_length: int, logits: str = "all", *, clears_slots: bool = False
    ) -> None:
        from unclone.scripts.models.huggingface import caches

        super().__init__()
        if logits not in LOGITS:
            raise UncloneError(f"`logits` is {logits!r}. Give 'last' or 'all'.")
        self.model, self._logits = repairs.for_a_fixed_cache(model), logits
        self._argument = caches.cache_argument(model)
        cache = caches.empty_cache(model.config, cache_length)
        with torch.no_grad():
            self._call(some_tokens(model.config.get_text_config(), 1), torch.arange(1), cache)
        self.cache = caches.CacheBuffers(cache)
        self.used = caches.UsedSlots() if clears_slots else None

    def _call(self, input_ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        given = {self._argument: cache, **repairs.missing_arguments(self.model, positions)}
        return main_result(self.model(input_ids, use_cache=True, **given))

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        first = cache_position[0]
        if self.used:
            self.used(self.cache.keys_and_values(), first == 0, first, cache_position[-1])
        logits = self._call(input_ids, cache_position, self.cache.at(first))
        return logits[:, -1:] if self._logits == "last" else logits


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    config = model.config.get_text_config()
    length = length_for(config, options, _CACHE_LENGTH)
    decoder = Decoder(model, length, options.logits or "all", clears_slots=True)
    # Export cannot prove its guards for a call that fills the whole cache at once.
    most = min(options.max_prompt_len or length, length - 1)
    # transformers writes a recurrence as a Python loop over the tokens.
    takes_one = options.disable_dynamic_shapes or decoder.cache.is_recurrent
    if takes_one and (options.max_prompt_len or 1) > 1:
        raise UncloneError("This program takes one token in a call. Leave --max_prompt_len out.")
    if (options.max_prompt_len or 0) > length:
        raise UncloneError(f"The cache has {length} slots. Give --max_prompt_len {length} or less.")
    dynamic = not takes_one and length > 4 and most > 1
    count, shapes = 1, None
    if dynamic:
        tokens = Dim("tokens", min=1, max=most)
        count, shapes = min(3, most), ({1: tokens}, {0: tokens})
    # What ExecuTorch's LLM runner asks a program.
    ends = model.generation_config.eos_token_id
    facts = {
        # With less than the context's length, the runner no longer stops at the cache's end.
        "get_max_seq_len": most if dynamic and most < length - 1 else length,
        "get_max_context_len": length,
        "get_vocab_size": config.vocab_size,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": dynamic,
    }
    inputs = (some_tokens(config, count), torch.arange(count))
    trial = Generation(config, length, most if dynamic else 1, options.logits == "last")
    return Wrapped({"forward": Exportable(decoder, inputs, shapes)}, trial, facts)
