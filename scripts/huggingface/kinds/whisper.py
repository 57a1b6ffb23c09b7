"""Whisper, as the two methods that ExecuTorch's ASR runner calls."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from unclone.backends.quantization.workload import Run
from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import (
    encoder_decoders,
    library,
    limits,
    log_mel,
    pretrained,
    samples,
)
from unclone.scripts.huggingface.encoder_decoders import decoded, last_logits
from unclone.scripts.huggingface.kind import Exportable, Wrapped, is_encoder_decoder
from unclone.scripts.huggingface.options import SPEECH, HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.samples import Sampling
from unclone.scripts.huggingface.trials import HubTrial, Results, no_raw_input, some_floats
from unclone.scripts.huggingface.whisper_rules import RUNNERS_START, Transcriber, first_timestamp

_POSITIONS_PER_SECOND = 50
# Enough for the rules of a text's first token and of any later one, and for a segment or two.
_WRITTEN_TOKENS, _WRITTEN_WITH_TIMES = 2, 8


class SoundEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, input_features: Tensor) -> Tensor:
        return self.encoder(input_features, return_dict=True).last_hidden_state


class _Transcription:
    """A sound through `generate`, and through the file as the runner calls it. Then a long text."""

    def __init__(self, features: Tensor, sound: Tensor | None, target: Tensor, slots: int) -> None:
        """The file gets `sound` in place of `features`, if it has a method for that."""
        self._features, self._sound, self._target, self._slots = features, sound, target, slots
        # What `generate` wrote first, with its prompt, and how many of those tokens it chose.
        self._answer: tuple[Tensor, int] | None = None

    def theirs(self, model: Any) -> Results:
        encoded = model.get_encoder()(self._features, return_dict=True)
        count = _WRITTEN_WITH_TIMES if first_timestamp(model) else _WRITTEN_TOKENS
        answer = model.generate(
            encoder_outputs=encoded,
            max_new_tokens=count,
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
        fed[0, 0] = RUNNERS_START
        logits = decoded(run, encoded, fed).float()
        tokens, scores = self._within_the_cache(logits[:, whole.shape[1] - 1 - chosen :])
        # Not the tokens that it would choose, since rounding may break a tie the other way.
        gaps = logits[0].amax(1) - logits[0].gather(1, tokens[0, 1:, None])[:, 0]
        return {
            "how far each of its tokens is from being chosen": gaps,
            "the scores of its first tokens": scores,
            "the longest text": last_logits(decoded(run, encoded, self._target)),
        }


class Whisper(encoder_decoders.EncoderDecoder):
    called = "Whisper's speech recognition"
    flags = ("max_seq_len", "log_mel", "audio_seconds", "timestamps", "recording_seconds")
    generating = (("force_unique_generate_call", True),)

    @staticmethod
    def own_task(config: Any) -> str | None:
        return SPEECH if _has_a_decoder_for_speech(config) else None

    @staticmethod
    def load(config: Any, task: str, options: HuggingFaceOptions) -> Any:
        if task == SPEECH and _has_a_decoder_for_speech(config):
            return pretrained.load("AutoModelForSpeechSeq2Seq", config, task, options)
        return None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return task == SPEECH and is_encoder_decoder(model) and model.main_input_name != "input_ids"

    def adapt(self) -> None:
        model, config = self.model, self.model.config
        if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_target_positions")):
            reason = f"has an encoder that takes {model.main_input_name} of an unknown shape"
            raise Unsupported(config, reason)
        if self.options.timestamps or self.options.recording_seconds:
            model.generation_config.return_timestamps = True
        if seconds := self.options.audio_seconds:
            # A shorter window keeps only the encoder's first positions.
            encoder, positions = model.get_encoder(), seconds * _POSITIONS_PER_SECOND
            if positions > (most := config.max_source_positions):
                raise UncloneError(
                    f"Give --audio_seconds {most // _POSITIONS_PER_SECOND} or less. For a longer "
                    f"recording, give --recording_seconds {seconds}."
                )
            table = encoder.embed_positions.weight[:positions].clone()
            encoder.embed_positions = nn.Embedding.from_pretrained(table)
            config.max_source_positions = encoder.max_source_positions = positions

    def wrap(self) -> Wrapped:
        model, config = self.model, self.model.config
        self.slots = limits.length_for(model, self.options, config.max_target_positions)
        self.example = source = some_floats((1, config.num_mel_bins, _frames(model)), model.dtype)
        self.cases = self._cases(source, -source)
        encoder = Exportable(SoundEncoder(model), (source,), ("encoder_output",))
        with torch.no_grad():
            encoded = encoder.module(source)
        decoder = Transcriber(model, self.slots, encoded, self.is_quantized)
        # Whisper attends to the silence that fills its window.
        wrapped = self._wrapped(encoder, decoder, encoded, {"attention_mask": Implied("unused")})
        wrapped.facts |= {"get_first_timestamp": first_timestamp(model)}
        if first_timestamp(model):
            wrapped.facts["get_window_frames"] = _frames(model)
        if not self._takes_sound:
            return wrapped
        features = log_mel.method(model, _frames(model), self.options.recording_seconds)
        # ExecuTorch's ASR module for Android calls `forward` of the file that it is given for this.
        return replace(wrapped, preprocessing={"forward": features})

    @property
    def _takes_sound(self) -> bool:
        return bool(self.options.log_mel or self.options.recording_seconds)

    def whole_trial(self) -> HubTrial:
        model, features, sound = self.model, self.example / 2, None
        target, notes = self._longest_target()
        if extractor := library.feature_extractor(model.config.name_or_path):
            wave = library.some_sound(_frames(model) * extractor.hop_length)
            given = library.features(extractor, wave, max_length=len(wave))
            features = given["input_features"].to(model.dtype)
            sound = torch.from_numpy(wave) if self._takes_sound else None
        else:
            notes.append(no_raw_input("feature extractor"))
        return HubTrial(
            {"a sound": _Transcription(features, sound, target, self.slots)},
            lambda model, case: case.theirs(model),
            lambda run, case: case.ours(run),
            f"transformers' generate{' from raw sound' * bool(extractor)}",
            notes,
        )

    def read_sources(self, path: Path, sampling: Sampling) -> list[Tensor]:
        found = samples.sounds(path, sampling.name, "input_features")
        return [features[..., : _frames(self.model)] for features in found]

    def their_inputs(self, model: Any, source: Tensor) -> dict[str, Tensor]:
        """It hears its own window, with silence after the file's shorter one."""
        silence = max(float(source.max()) - log_mel.RANGE, log_mel.QUIETEST)
        missing = _frames(model) - source.shape[-1]
        return {"input_features": nn.functional.pad(source, (0, missing), value=silence)}


def _has_a_decoder_for_speech(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING


def _frames(model: Any) -> int:
    """The encoder's convolutions make one position of two frames."""
    return 2 * model.config.max_source_positions
