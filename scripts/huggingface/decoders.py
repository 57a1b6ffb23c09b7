"""Causal language models, with a static cache as state."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library, limits, repairs
from unclone.scripts.huggingface.options import LOGITS, HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    Generation,
    Results,
    Run,
    main_result,
    no_raw_input,
    some_tokens,
)
from unclone.scripts.huggingface.wrapping import Exportable, Wrapped

_CACHE_LENGTH = 1024
_IMPLIED = {
    "cache_position": Implied("positions"),
    "attention_mask": Implied("constant", 1),
    "token_type_ids": Implied("constant", 0),
}
# However large the model, the longest text of a trial has this many tokens.
_FEWEST_TOKENS = 16


class Decoder(nn.Module):
    """Gives logits for tokens at consecutive positions, and keeps their keys and values.

    With `logits="last"`, it gives those of the last token only. A call at position 0 zeroes the
    last text's keys and values, so that no NaN among them reaches the new one. That takes a size
    that depends on data, which `lower` allows. For other backends, turn `clears_slots` off.
    """

    def __init__(
        self, model: Any, cache_length: int, logits: str = "all", *, clears_slots: bool = True
    ) -> None:
        from unclone.scripts.huggingface import caches

        super().__init__()
        if logits not in LOGITS:
            raise UncloneError(f"`logits` is {logits!r}. Give 'last' or 'all'.")
        self.model, self._logits = repairs.for_a_fixed_cache(model), logits
        self._argument = caches.cache_argument(model)
        repairs.require_one_rope(model.config, cache_length)
        token = some_tokens(model.config, 1)
        cache = caches.filled_cache(
            model.config, cache_length, lambda empty: self._call(token, torch.arange(1), empty)
        )
        self.cache = caches.CacheBuffers(cache)
        self.used = caches.UsedSlots() if clears_slots else None

    def _call(self, input_ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        given = {self._argument: cache, **repairs.missing_arguments(self.model, positions)}
        return main_result(self.model(input_ids, use_cache=True, **given))

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        first, last = cache_position[0], cache_position[-1]
        self.cache.advance(first, last)
        if self.used:
            self.used(self.cache.keys_and_values(), first == 0, first, last)
        logits = self._call(input_ids, cache_position, self.cache.at(first))
        return logits[:, -1:] if self._logits == "last" else logits


class _WithEveryToken(nn.Module):
    """ExecuTorch's runner reads, and writes, a logit for each token that the tokenizer has."""

    def __init__(self, decoder: Decoder, width: int) -> None:
        super().__init__()
        self.decoder, self._width = decoder, width

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        return _widened(self.decoder(input_ids, cache_position), self._width)


def _widened(logits: Tensor, width: int) -> Tensor:
    if (missing := width - logits.shape[-1]) <= 0:
        return logits
    return torch.cat([logits, logits.new_full((*logits.shape[:2], missing), -torch.inf)], -1)


class LongestText(Generation):
    """One text that fills the cache, and then a step back, which must be right or fail."""

    def __init__(self, model: Any, short: Generation, tokenizer: Any) -> None:
        config, slots, most = model.config.get_text_config(), short.slots, short.most_at_once
        super().__init__(config, slots, most, short.last_only)
        count = min(slots, max(_FEWEST_TOKENS, limits.affordable_tokens(model, most)))
        # A runner samples from as many logits as the tokenizer has tokens.
        self._width, self._known = None, len(tokenizer or ())
        self.subject = f"transformers{' from raw text,' * bool(tokenizer)} at {count:,} tokens"
        self.notes = [] if tokenizer else [no_raw_input("tokenizer")]
        if count < slots:
            self.notes = [*self.notes, f"To save time, no text filled all {slots:,} slots."]
        tokens = some_tokens(config, count)
        if tokenizer:
            text = library.some_text(tokenizer, count)
            read = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][:, :count]
            tokens = read.where(read < config.vocab_size, tokens)
        # A short prompt leaves keys from before any length at which the model changes its ways.
        turns = sorted({0, min(4, count), max(0, count - 2), count - 1, count})
        edges = [edge for a, b in pairwise(turns) for edge in range(a, b, most)]
        self._texts = {"the longest text": (tokens, [*edges, count])}

    def theirs(self, model: Any) -> Results:
        ((name, logits),) = super().theirs(model).items()
        logits = _widened(logits, self._known)
        return {name: logits, "a step back": logits[:, -2:][:, :1]}

    def ours(self, run: Run) -> Results:
        ((name, logits),) = super().ours(run).items()
        tokens, _ = self._texts[name]
        position = max(0, tokens.shape[1] - 2)
        try:
            again = run("forward", tokens[:, position : position + 1], torch.tensor([position]))
        except (UncloneError, RuntimeError):
            # The file may refuse, as may the wrapper in PyTorch. Only another answer is a fault.
            again = logits[:, -2:][:, :1]
        return {name: logits, "a step back": again}


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    config, tokenizer = model.config.get_text_config(), library.tokenizer(model.config.name_or_path)
    default = min(_CACHE_LENGTH, repairs.rope_switch(config) or _CACHE_LENGTH)
    length = limits.length_for(model, options, default)
    decoder = Decoder(model, length, options.logits or "all")
    width = max(config.vocab_size, len(tokenizer or ()))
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
        per_token = length + (0 if options.logits == "last" else width)
        what = f"The mask and the logits of {most:,} tokens"
        limits.require_room(what, 4 * most * per_token, "--max_prompt_len")
        tokens = Dim("tokens", min=1, max=most)
        count, shapes = min(3, most), ({1: tokens}, {0: tokens})
    # What ExecuTorch's LLM runner asks a program.
    ends = model.generation_config.eos_token_id
    facts = {
        # With less than the context's length, the runner no longer stops at the cache's end.
        "get_max_seq_len": most if dynamic and most < length - 1 else length,
        "get_max_context_len": length,
        "get_vocab_size": width,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": dynamic,
    }
    inputs = (some_tokens(config, count), torch.arange(count))
    trial = Generation(config, length, most if dynamic else 1, options.logits == "last")
    module = _WithEveryToken(decoder, width) if width > config.vocab_size else decoder
    method = Exportable(module, inputs, ("logits",), shapes)
    whole = LongestText(model, trial, tokenizer)
    return Wrapped({"forward": method}, trial, whole, facts, _IMPLIED)
