"""Whisper's log-mel features, as a method of the file."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.kind import Exportable
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.trials import some_floats

# A feature is a quarter of the power's decimal logarithm, plus 1. It has these two lower limits.
QUIETEST, RANGE = -1.5, 2.0


class LogMel(nn.Module):
    """From mono samples to the encoder's input. Silence fills the rest of the window.

    The Fourier transform is a convolution, which XNNPACK runs and every build has a kernel for.
    """

    waves: Tensor
    filters: Tensor

    def __init__(self, extractor: Any, frames: int, dtype: torch.dtype, is_long: bool) -> None:
        """With `is_long`, a sound may be longer than the window of so many frames."""
        super().__init__()
        self._frames, self._dtype, self._is_long = frames, dtype, is_long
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
        window, half = self._frames * self._hop, self._span // 2
        length = torch.sym_max(waveform.shape[0], window) if self._is_long else window
        filled = torch.cat([waveform, torch.zeros(window)])
        before, after = filled[1 : half + 1], filled.narrow(0, length - half - 1, half)
        sound = torch.cat([before.flip(0), filled[:length], after.flip(0)])
        run = self.waves.shape[1]
        stride, taps = self._hop // run, self._span // run
        count = (length // self._hop - 1) * stride + taps
        runs = sound[: count * run].view(1, count, run).mT
        spectrum = nn.functional.conv1d(runs, self.waves, stride=stride)
        power = nn.functional.conv1d(spectrum * spectrum, self.filters)
        features = power.clamp(min=1e-10).log() * (0.25 / math.log(10)) + 1
        return features.maximum(features.amax() - RANGE).to(self._dtype)


def method(model: Any, frames: int, seconds: int | None) -> Exportable:
    """It takes a window of so many frames, or a recording of up to `seconds`."""
    remedy = f"Leave --{'recording_seconds' if seconds else 'log_mel'} out."
    if (extractor := library.feature_extractor(model.name_or_path)) is None:
        raise Unsupported(model.config, "has no feature extractor", remedy)
    window = frames * extractor.hop_length
    most = max(window, (seconds or 0) * extractor.sampling_rate)
    module = LogMel(extractor, frames, model.dtype, is_long=most > window)
    count = min(window + extractor.n_fft // 3, most) if most > window else window // 2
    sound = some_floats([count], torch.float32) / 10
    expected = library.features(extractor, sound.numpy(), max_length=max(count, window))
    ours, theirs = module(sound).float(), expected["input_features"]
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=2e-3):
        raise Unsupported(model.config, "has other features than Whisper's usual ones", remedy)
    shapes = ({0: Dim("samples", min=1, max=most)},)
    return Exportable(module, (sound,), ("input_features",), shapes)
