"""Speech models with a decoder, as the two methods that ExecuTorch's ASR runner calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import encoder_decoders, library, limits, whisper
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    Results,
    Run,
    Translation,
    last_logits,
    no_raw_input,
    some_floats,
)
from unclone.scripts.huggingface.wrapping import Exportable, Unsupported, Wrapped

# What the runner starts with, unless the app says otherwise. It never asks the file.
_RUNNERS_START = 0
# Enough for the rules of a text's first token, and of any later one.
_WRITTEN_TOKENS = 2


class SoundEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, input_features: Tensor) -> Tensor:
        return self.encoder(input_features, return_dict=True).last_hidden_state


class Transcriber(encoder_decoders.TextDecoder):
    """For a text that starts as the runner's does, the largest logit is what `generate` writes.

    The runner knows of no start token, and forces and suppresses nothing. So the file starts with
    the right token, and gives minus infinity for what may not follow. A caller who starts with
    any other token writes the prompt itself, and gets the model's plain logits.
    """

    is_guided: Tensor
    bans: Tensor

    def __init__(self, model: Any, length: int, encoded: Tensor, is_quantized: bool) -> None:
        super().__init__(model, length, encoded, None, is_quantized)
        self._start = model.generation_config.decoder_start_token_id
        self.register_buffer("is_guided", torch.zeros(1, dtype=torch.int64), persistent=False)
        allowed = whisper.allowed_tokens(model)
        # The first row is for a text that is not guided.
        rows = torch.cat([torch.ones_like(allowed[:1]), allowed])
        bans = torch.where(rows, 0.0, -torch.inf).to(model.dtype)
        self.register_buffer("bans", bans, persistent=False)

    def forward(self, input_ids: Tensor, encoder_output: Tensor, cache_position: Tensor) -> Tensor:
        is_new = cache_position == 0
        starts = is_new & (input_ids[0] == _RUNNERS_START)
        self.is_guided.copy_(torch.where(is_new, starts.long(), self.is_guided))
        token = input_ids.masked_fill(starts, self._start)
        logits = super().forward(token, encoder_output, cache_position)
        row = (cache_position + 1).clamp(max=len(self.bans) - 1) * self.is_guided
        return logits + self.bans.index_select(0, row)


class Transcription:
    """A sound through `generate`, and through the file as the runner calls it. Then a long text."""

    def __init__(self, model: Any, slots: int, has_log_mel: bool) -> None:
        config, frames = model.config, 2 * model.config.max_source_positions
        self._target, notes = encoder_decoders.longest_target(model, slots)
        self._sound, self._slots = None, slots
        self._features = some_floats((1, config.num_mel_bins, frames), model.dtype) / 2
        if extractor := library.feature_extractor(config.name_or_path):
            sound = library.some_sound(frames * extractor.hop_length)
            self._features = whisper.features_of(extractor, sound, len(sound)).to(model.dtype)
            self._sound = torch.from_numpy(sound) if has_log_mel else None
        self.subject = f"transformers' generate{' from raw sound' * bool(extractor)}"
        self.notes: Sequence[str] = notes + [no_raw_input("feature extractor")] * (not extractor)
        # What `generate` wrote first, with its prompt, and how many of those tokens it chose.
        self._answer: tuple[Tensor, int] | None = None

    def theirs(self, model: Any) -> Results:
        encoded = model.get_encoder()(self._features, return_dict=True)
        answer = model.generate(
            encoder_outputs=encoded,
            max_new_tokens=_WRITTEN_TOKENS,
            do_sample=False,
            num_beams=1,
            output_scores=True,
            return_dict_in_generate=True,
            force_unique_generate_call=True,
        )
        self._answer = self._answer or (answer.sequences, len(answer.scores))
        tokens, scores = self._within_the_cache(torch.stack(answer.scores, 1))
        given = {"encoder_outputs": encoded, "decoder_input_ids": self._target}
        return {
            "how far each of its tokens is from being chosen": torch.zeros(tokens.shape[1] - 1),
            "the scores of its first tokens": scores,
            "the longest text": last_logits(model(**given, return_dict=True).logits),
        }

    def _within_the_cache(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        assert self._answer
        tokens, chosen = self._answer
        beyond = max(0, tokens.shape[1] - 1 - self._slots)
        return tokens[:, : self._slots + 1], scores[:, : max(0, chosen - beyond)].float()

    def ours(self, run: Run) -> Results:
        assert self._answer
        features = self._features if self._sound is None else run("forward", self._sound)
        encoded = run("encoder", input_features=features)
        whole, chosen = self._answer
        fed = whole[:, :-1][:, : self._slots].clone()
        fed[0, 0] = _RUNNERS_START
        logits = Translation.decoded(run, encoded, fed).float()
        tokens, scores = self._within_the_cache(logits[:, whole.shape[1] - 1 - chosen :])
        # Not the tokens that it would choose, since rounding may break a tie the other way.
        gaps = logits[0].amax(1) - logits[0].gather(1, tokens[0, 1:, None])[:, 0]
        return {
            "how far each of its tokens is from being chosen": gaps,
            "the scores of its first tokens": scores,
            "the longest text": last_logits(Translation.decoded(run, encoded, self._target)),
        }


def wrap(model: Any, options: HuggingFaceOptions, is_quantized: bool = False) -> Wrapped:
    config = model.config
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_target_positions")):
        reason = f"has an encoder that takes {model.main_input_name} of an unknown shape"
        raise Unsupported(config, reason)
    length = limits.length_for(model, options, config.max_target_positions)
    source = some_floats((1, config.num_mel_bins, 2 * config.max_source_positions), model.dtype)
    encoder = SoundEncoder(model)
    with torch.no_grad():
        encoded = encoder(source)
    decoder = Transcriber(model, length, encoded, is_quantized)
    methods = {
        "encoder": Exportable(encoder, (source,), ("encoder_output",)),
        "text_decoder": encoder_decoders.as_method(decoder, config, encoded),
    }
    return Wrapped(
        methods,
        Translation(config, [source, -source], length),
        Transcription(model, length, options.log_mel),
        encoder_decoders.facts_of(model, length),
        # Whisper attends to the silence that fills its window.
        {"attention_mask": Implied("unused")},
        # A planned input would be copied at every token.
        borrows_inputs=True,
        # ExecuTorch's ASR module for Android calls `forward` of the file that it is given for this.
        preprocessing={"forward": whisper.log_mel(model)} if options.log_mel else {},
    )
