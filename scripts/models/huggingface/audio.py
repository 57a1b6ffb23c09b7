"""Encoders of raw audio, such as wav2vec2, with or without a head."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import SingleCalls, main_result, some_floats
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped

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


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    most = count = fewest = options.max_seq_len or _SAMPLES
    shapes = None
    if not options.disable_dynamic_shapes and hasattr(model.config, "conv_stride"):
        fewest = min(most, _fewest_samples(model.config))
        if fewest < most:
            count, shapes = min(most, 16 * fewest), ({1: Dim.DYNAMIC(min=fewest, max=most)},)
    calls = {
        f"{size} samples": {"input_values": some_floats((1, size), model.dtype)}
        for size in (most, max(fewest, count - 1), fewest)
    }
    method = Exportable(AudioEncoder(model), (some_floats((1, count), model.dtype),), shapes)
    return Wrapped({"forward": method}, SingleCalls(calls))
