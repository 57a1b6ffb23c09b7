"""Encoders of raw audio, such as wav2vec2, with or without a head."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import library, limits, pretrained, samples
from unclone.scripts.huggingface.kind import Exportable, Wrapped, Wrapper, is_encoder_decoder
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import Call, SingleCallModel, by_keyword, main_result
from unclone.scripts.huggingface.trials import HubTrial, some_floats

# Ten seconds at 16 kHz.
_SAMPLES = 160_000


class AudioEncoder(Wrapper):
    def forward(self, input_values: Tensor) -> Any:
        return main_result(self.model(input_values, return_dict=True))


def _fewest_samples(config: Any) -> int:
    """For two frames, since export takes a size of 1 for a special case."""
    # SEW pools its frames once more.
    count = 2 * getattr(config, "squeeze_factor", 1)
    for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
        count = (count - 1) * stride + kernel
    return count


class AudioModel(SingleCallModel):
    called = "audio encoders"
    flags = ("max_seq_len",)

    @staticmethod
    def own_task(config: Any) -> str | None:
        is_audio = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
        # Classifiers of text have this ending too.
        classifies = pretrained.architecture(config).endswith("ForSequenceClassification")
        return "audio-classification" if is_audio and classifies else None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return model.main_input_name == "input_values" and not is_encoder_decoder(model)

    def wrap(self) -> Wrapped:
        config = self.model.config
        self.length = most = count = fewest = self.options.max_seq_len or _SAMPLES
        strides, shapes = getattr(config, "conv_stride", None), None
        if strides:
            limits.require_room_to_attend(config, 1, most // math.prod(strides), "--max_seq_len")
        if strides and not self.options.disable_dynamic_shapes:
            fewest = min(most, _fewest_samples(config))
            if fewest < most:
                count, shapes = min(most, 16 * fewest), ({1: Dim.DYNAMIC(min=fewest, max=most)},)
        self.cases = self._calls(max(fewest, count - 1), fewest)
        example = (some_floats((1, count), self.model.dtype),)
        method = Exportable(AudioEncoder(self.model), example, self.outputs, shapes)
        return Wrapped({"forward": method}, implied={"attention_mask": Implied("constant", 1)})

    def _calls(self, *sizes: int) -> dict[str, Call]:
        dtype = self.model.dtype
        return {f"{n} samples": {"input_values": some_floats((1, n), dtype)} for n in sizes}

    def whole_trial(self) -> HubTrial:
        size = f"{self.length:,} samples"
        if (extractor := library.feature_extractor(self.model.config.name_or_path)) is None:
            calls = self._calls(self.length)
            return self._without_raw_input(calls, size, "feature extractor")
        given = library.features(extractor, library.some_sound(self.length))
        given["input_values"] = given["input_values"].to(self.model.dtype)
        subject = f"transformers from raw sound, at {size}"
        return HubTrial({"the longest sound": given}, self.theirs, by_keyword, subject)

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        shortest, longest = sampling.lengths("forward")

        def padded(wave: Tensor) -> Call:
            return {"input_values": nn.functional.pad(wave, (0, max(0, shortest - wave.shape[1])))}

        def read(most: int) -> list[list[Call]]:
            sounds = samples.sounds(path, sampling.name, "input_values", most)
            return [list(map(padded, sound.split(longest, 1))) for sound in sounds]

        return sampling.by_class(path, "sound", self.classifies, read)
