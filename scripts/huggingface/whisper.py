"""What is particular to Whisper: its log-mel features, its prompt, and a shorter window."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.trials import some_floats
from unclone.scripts.huggingface.wrapping import Exportable, Unsupported

_POSITIONS_PER_SECOND = 50
# A feature is a quarter of the power's decimal logarithm, plus 1. It has these two lower limits.
_QUIETEST, _RANGE = -1.5, 2.0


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


def features_of(extractor: Any, sound: Any, window: int) -> Tensor:
    settings = {"sampling_rate": extractor.sampling_rate, "max_length": window}
    return extractor(sound, return_tensors="pt", **settings)["input_features"]


def log_mel(model: Any) -> Exportable:
    if (extractor := library.feature_extractor(model.name_or_path)) is None:
        raise Unsupported(model.config, "has no feature extractor", "Leave --log_mel out.")
    module = LogMel(extractor, 2 * model.config.max_source_positions, model.dtype)
    sound = some_floats([min(extractor.sampling_rate, module.length - 1)], torch.float32) / 10
    expected = features_of(extractor, sound.numpy(), module.length)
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


def shorten_window(model: Any, seconds: int) -> None:
    """Keep only the encoder's first positions."""
    encoder, positions = model.get_encoder(), seconds * _POSITIONS_PER_SECOND
    if positions > (most := model.config.max_source_positions):
        raise UncloneError(f"Give --audio_seconds {most // _POSITIONS_PER_SECOND} or less.")
    table = encoder.embed_positions.weight[:positions].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(table)
    model.config.max_source_positions = encoder.max_source_positions = positions


def with_silence(features: Tensor, frames: int) -> Tensor:
    """The features of a short window, as those of a longer one."""
    silence = max(float(features.max()) - _RANGE, _QUIETEST)
    return nn.functional.pad(features, (0, frames - features.shape[-1]), value=silence)
