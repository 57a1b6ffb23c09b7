"""Encoders of raw audio, such as wav2vec2, with or without a head."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import library, limits
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    KeywordCalls,
    SingleCalls,
    main_result,
    result_names,
    some_floats,
    without_raw_input,
)
from unclone.scripts.huggingface.wrapping import Exportable, Wrapped

# Ten seconds at 16 kHz.
_SAMPLES = 160_000


class AudioEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: Tensor) -> Any:
        return main_result(self.model(input_values, return_dict=True))


def _fewest_samples(config: Any) -> int:
    """For two frames, since export takes a size of 1 for a special case."""
    count = 2
    for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
        count = (count - 1) * stride + kernel
    return count


def wrap(model: Any, options: HuggingFaceOptions, task: str) -> Wrapped:
    most = count = fewest = options.max_seq_len or _SAMPLES
    strides, shapes = getattr(model.config, "conv_stride", None), None
    if strides:
        limits.require_room_to_attend(model.config, 1, most // math.prod(strides), "--max_seq_len")
    if strides and not options.disable_dynamic_shapes:
        fewest = min(most, _fewest_samples(model.config))
        if fewest < most:
            count, shapes = min(most, 16 * fewest), ({1: Dim.DYNAMIC(min=fewest, max=most)},)

    def calls(*sizes: int) -> dict[str, dict[str, Tensor]]:
        return {f"{n} samples": {"input_values": some_floats((1, n), model.dtype)} for n in sizes}

    example = (some_floats((1, count), model.dtype),)
    method = Exportable(AudioEncoder(model), example, result_names(task), shapes)
    whole = without_raw_input(calls(most), f"{most:,} samples", "feature extractor")
    if extractor := library.feature_extractor(model.config.name_or_path):
        settings = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
        given = dict(extractor(library.some_sound(most), **settings))
        given["input_values"] = given["input_values"].to(model.dtype)
        subject = f"transformers from raw sound, at {most:,} samples"
        whole = KeywordCalls({"the longest sound": given}, subject=subject)
    trial = SingleCalls(calls(max(fewest, count - 1), fewest))
    unpadded = {"attention_mask": Implied("constant", 1)}
    return Wrapped({"forward": method}, trial, whole, implied=unpadded)
