"""What transformers' `generate` forces and suppresses for Whisper, as part of the decoder."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from unclone.scripts.huggingface import encoder_decoders
from unclone.scripts.huggingface.refusals import Unsupported

# What the runner starts with, unless the app says otherwise. It never asks the file.
RUNNERS_START = 0
# Far below any logit, and finite, so that a difference with it is never NaN.
_NO_CHANCE = -1e30
# Of a logit below the best. Lower ones add nothing to a sum, and one of 1 already decides.
_GAPS = (-80.0, 1.0)


def first_timestamp(model: Any) -> int | None:
    """The token for 0 seconds, if the model writes timestamps. All later tokens are times too."""
    settings = model.generation_config
    if not getattr(settings, "return_timestamps", False):
        return None
    plain = getattr(settings, "no_timestamps_token_id", None)
    if plain is None or plain + 1 >= model.config.vocab_size:
        remedy = "Leave --timestamps out, or save it with return_timestamps off."
        raise Unsupported(model.config, "has no tokens for timestamps", remedy)
    return plain + 1


def _prompt(model: Any) -> list[list[int]]:
    """The choices for each token that `generate` puts after the start token."""
    settings = model.generation_config
    language, task = (getattr(settings, name, None) for name in ("language", "task"))
    languages, forced = getattr(settings, "lang_to_id", {}), None
    if not (language or task):
        owners = (getattr(one, "forced_decoder_ids", None) for one in (settings, model.config))
        forced = next(filter(None, owners), None)
    prompt = [[] if token is None else [token] for _, token in forced or ()]
    if language:
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        prompt, task = [[languages.get(code) or languages[f"<|{code}|>"]]], task or "transcribe"
    elif languages and not (prompt and prompt[0]):
        prompt[:1] = [list(languages.values())]
    if task:
        prompt.append([settings.task_to_id[task]])
    plain = getattr(settings, "no_timestamps_token_id", None)
    if prompt[-1:] == [[plain]]:
        prompt.pop()
    if plain is not None and not first_timestamp(model):
        prompt.append([plain])
    return list(filter(None, prompt))


def _allowed_tokens(model: Any) -> Tensor:
    """Which tokens `generate` may write: a row for each position, and the last for the rest."""
    settings, tokens = model.generation_config, torch.arange(model.config.vocab_size)

    def among(chosen: list[int] | None) -> Tensor:
        return torch.isin(tokens, torch.tensor(chosen or [], dtype=torch.int64))

    later = ~among(settings.suppress_tokens)
    first = later & ~among(settings.begin_suppress_tokens)
    if zero := first_timestamp(model):
        later &= tokens != zero - 1
        first &= tokens >= zero
        if (latest := getattr(settings, "max_initial_timestamp_index", None)) is not None:
            first &= tokens <= zero + latest
    return torch.stack([*map(among, _prompt(model)), first, later])


class _Timestamps(nn.Module):
    """The rules that depend on the text so far.

    A segment is a time, words and a time. Times never go back. If all times together are likelier
    than the best other token, a time comes next.
    """

    def __init__(self, zero: int, end_token: int, first_free: int) -> None:
        """`first_free` is the position of the first token after the prompt."""
        super().__init__()
        self._zero, self._end_token, self._first_free = zero, end_token, first_free

    def forward(self, logits: Tensor, text: Tensor, position: Tensor, applies: Tensor) -> Tensor:
        places, width = torch.arange(len(text)), logits.shape[-1]
        is_written = (places >= self._first_free) & (places <= position) & applies
        time_places = torch.where(is_written & (text >= self._zero), places, 0)
        latest = time_places.amax(0, keepdim=True)
        before = time_places.index_select(0, (position - 1).clamp(min=0))
        follows_a_time = (latest == position) & (latest > 0)
        has_opened = follows_a_time & ((before > 0) | (position == self._first_free))
        has_closed = follows_a_time & ~has_opened
        # A segment may start when the last one ended, but must end later than it started.
        earliest = text.index_select(0, latest) + torch.where(has_closed, 0, 1)
        earliest = torch.where(has_opened, width, torch.where(latest > 0, earliest, 0))

        words, special, times = logits.tensor_split([self._end_token, self._zero], -1)
        times = times.masked_fill(torch.arange(self._zero, width) < earliest, -torch.inf)
        best_word = words.float().amax().masked_fill(has_closed[0], _NO_CHANCE)
        best = best_word.maximum(special.float().amax()).clamp(min=_NO_CHANCE)
        needs_a_time = applies & ((times.float() - best).clamp(*_GAPS).exp().sum() > 1)

        def banned(part: Tensor, condition: Tensor) -> Tensor:
            return part + torch.where(condition, -torch.inf, 0.0).to(part.dtype)

        parts = banned(words, needs_a_time | has_closed), banned(special, needs_a_time), times
        return torch.cat(parts, -1)


class Transcriber(encoder_decoders.TextDecoder):
    """For a text that starts as the runner's does, the largest logit is what `generate` writes.

    The runner knows of no start token, and forces and suppresses nothing. So the file starts with
    the right token, and gives minus infinity for what may not follow. A caller who starts with
    any other token writes the prompt itself, and gets the model's plain logits.
    """

    text: Tensor
    bans: Tensor

    def __init__(self, model: Any, length: int, encoded: Tensor, is_quantized: bool) -> None:
        super().__init__(model, length, encoded, None, is_quantized)
        settings, allowed = model.generation_config, _allowed_tokens(model)
        self._start = settings.decoder_start_token_id
        # By position, so that the rules stay right for an app that goes back.
        self.register_buffer("text", torch.zeros(length, dtype=torch.int64), persistent=False)
        # The first row is for a text that is not guided.
        rows = torch.cat([torch.ones_like(allowed[:1]), allowed])
        bans = torch.where(rows, 0.0, -torch.inf).to(model.dtype)
        self.register_buffer("bans", bans, persistent=False)
        zero = first_timestamp(model)
        self.times = _Timestamps(zero, settings.eos_token_id, len(allowed) - 1) if zero else None

    def forward(self, input_ids: Tensor, encoder_output: Tensor, cache_position: Tensor) -> Tensor:
        self.text.index_copy_(0, cache_position, input_ids[0])
        is_guided = self.text[:1] == RUNNERS_START
        token = input_ids.masked_fill(is_guided & (cache_position == 0), self._start)
        logits = super().forward(token, encoder_output, cache_position)
        row = (cache_position + 1).clamp(max=len(self.bans) - 1) * is_guided
        logits = logits + self.bans.index_select(0, row)
        return self.times(logits, self.text, cache_position, is_guided) if self.times else logits
