"""Whisper, as the two methods that ExecuTorch's ASR runner calls, and its log-mel features."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from unclone.backends.quantization.workload import Run
from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import encoder_decoders, library, limits, pretrained, samples
from unclone.scripts.huggingface.encoder_decoders import decoded, last_logits
from unclone.scripts.huggingface.kind import Exportable, Wrapped, is_encoder_decoder
from unclone.scripts.huggingface.options import SPEECH, HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.samples import Sampling
from unclone.scripts.huggingface.trials import HubTrial, Results, no_raw_input, some_floats

_POSITIONS_PER_SECOND = 50
# A feature is a quarter of the power's decimal logarithm, plus 1. It has these two lower limits.
_QUIETEST, _RANGE = -1.5, 2.0
# What the runner starts with, unless the app says otherwise. It never asks the file.
_RUNNERS_START = 0
# Enough for the rules of a text's first token, and of any later one.
_WRITTEN_TOKENS = 2


class LogMel(nn.Module):
    """From mono samples to the encoder's input. Silence fills the rest of the window.

    The Fourier transform is a convolution, which XNNPACK runs and every build has a kernel for.
    """

    waves: Tensor
    filters: Tensor

    def __init__(self, extractor: Any, frames: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.length, self._dtype = frames * extractor.hop_length, dtype
        self._span, self._hop = span, hop = extractor.n_fft, extractor.hop_length
        times = torch.arange(span, dtype=torch.float64)
        angles = torch.outer(times[: span // 2 + 1], times) * (2 * math.pi / span)
        waves = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(span)
        # Runs of samples become channels, since a convolution of one channel is slow.
        waves = waves.unflatten(1, (-1, math.gcd(span, hop))).mT
        self.register_buffer("waves", waves.float().contiguous())
        filters = torch.from_numpy(extractor.mel_filters).T.repeat(1, 2)
        self.register_buffer("filters", filters[..., None].float().contiguous())

    def forward(self, waveform: Tensor) -> Tensor:
        sound, half = (
            torch.cat([waveform, torch.zeros(self.length)])[: self.length],
            self._span // 2,
        )
        sound = torch.cat([sound[1 : half + 1].flip(0), sound, sound[-half - 1 : -1].flip(0)])
        run = self.waves.shape[1]
        runs = sound[: -self._hop].view(1, -1, run).mT
        spectrum = nn.functional.conv1d(runs, self.waves, stride=self._hop // run)
        power = nn.functional.conv1d(spectrum * spectrum, self.filters)
        features = power.clamp(min=1e-10).log() * (0.25 / math.log(10)) + 1
        return features.maximum(features.amax() - _RANGE).to(self._dtype)


def _log_mel(model: Any) -> Exportable:
    if (extractor := library.feature_extractor(model.name_or_path)) is None:
        raise Unsupported(model.config, "has no feature extractor", "Leave --log_mel out.")
    module = LogMel(extractor, _frames(model), model.dtype)
    sound = some_floats([min(extractor.sampling_rate, module.length - 1)], torch.float32) / 10
    expected = library.features(extractor, sound.numpy(), max_length=module.length)[
        "input_features"
    ]
    features = module(sound).float()
    if features.shape != expected.shape or not torch.allclose(features, expected, atol=2e-3):
        reason = "has other features than Whisper's usual ones"
        raise Unsupported(model.config, reason, "Leave --log_mel out.")
    shapes = ({0: Dim("samples", min=1, max=module.length)},)
    return Exportable(module, (sound,), ("input_features",), shapes)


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
    if getattr(settings, "return_timestamps", False):
        reason = "writes timestamps, whose rules depend on the text so far"
        raise Unsupported(model.config, reason, "Save it with return_timestamps off.")
    plain = getattr(settings, "no_timestamps_token_id", None)
    if plain is not None and prompt[-1:] != [[plain]]:
        prompt.append([plain])
    return list(filter(None, prompt))


def allowed_tokens(model: Any) -> Tensor:
    """Which tokens `generate` may write: a row for each position, and the last for the rest."""
    settings, tokens = model.generation_config, torch.arange(model.config.vocab_size)

    def among(chosen: list[int] | None) -> Tensor:
        return torch.isin(tokens, torch.tensor(chosen or [], dtype=torch.int64))

    later = ~among(settings.suppress_tokens)
    first = later & ~among(settings.begin_suppress_tokens)
    return torch.stack([*map(among, _prompt(model)), first, later])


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
        allowed = allowed_tokens(model)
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


class _Transcription:
    """A sound through `generate`, and through the file as the runner calls it. Then a long text."""

    def __init__(self, features: Tensor, sound: Tensor | None, target: Tensor, slots: int) -> None:
        """The file gets `sound` in place of `features`, if it has a method for that."""
        self._features, self._sound, self._target, self._slots = features, sound, target, slots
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
    flags = ("max_seq_len", "log_mel", "audio_seconds")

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
        """For a shorter window, keep only the encoder's first positions."""
        model, config = self.model, self.model.config
        if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_target_positions")):
            reason = f"has an encoder that takes {model.main_input_name} of an unknown shape"
            raise Unsupported(config, reason)
        if seconds := self.options.audio_seconds:
            encoder, positions = model.get_encoder(), seconds * _POSITIONS_PER_SECOND
            if positions > (most := config.max_source_positions):
                raise UncloneError(f"Give --audio_seconds {most // _POSITIONS_PER_SECOND} or less.")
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
        if not self.options.log_mel:
            return wrapped
        # ExecuTorch's ASR module for Android calls `forward` of the file that it is given for this.
        return replace(wrapped, preprocessing={"forward": _log_mel(model)})

    def whole_trial(self) -> HubTrial:
        model, features, sound = self.model, self.example / 2, None
        target, notes = self._longest_target()
        if extractor := library.feature_extractor(model.config.name_or_path):
            wave = library.some_sound(_frames(model) * extractor.hop_length)
            given = library.features(extractor, wave, max_length=len(wave))
            features = given["input_features"].to(model.dtype)
            sound = torch.from_numpy(wave) if self.options.log_mel else None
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
        silence = max(float(source.max()) - _RANGE, _QUIETEST)
        missing = _frames(model) - source.shape[-1]
        return {"input_features": nn.functional.pad(source, (0, missing), value=silence)}


def _has_a_decoder_for_speech(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING


def _frames(model: Any) -> int:
    """The encoder's convolutions make one position of two frames."""
    return 2 * model.config.max_source_positions
