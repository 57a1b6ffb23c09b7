"""What is particular to Whisper: its log-mel features, and a shorter window of sound."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface import samples
from unclone.scripts.models.huggingface.trials import some_floats
from unclone.scripts.models.huggingface.wrapping import Exportable, Unsupported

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


def log_mel(model: Any) -> Exportable:
    extractor = samples.processor("AutoFeatureExtractor", model.name_or_path)
    module = LogMel(extractor, 2 * model.config.max_source_positions, model.dtype)
    sound = some_floats([min(extractor.sampling_rate, module.length - 1)], torch.float32) / 10
    settings = {"sampling_rate": extractor.sampling_rate, "max_length": module.length}
    expected = extractor(sound.numpy(), return_tensors="pt", **settings)["input_features"]
    features = module(sound).float()
    if features.shape != expected.shape or not torch.allclose(features, expected, atol=2e-3):
        reason = "has other features than Whisper's usual ones"
        raise Unsupported(model.config, reason, "Leave --log_mel out.")
    return Exportable(module, (sound,), ({0: Dim("samples", min=1, max=module.length)},))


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
