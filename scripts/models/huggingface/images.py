"""Image classifiers and encoders."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import SingleCalls, main_result, some_floats
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped

_IMAGE_SIZE = 224


class ImageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return main_result(self.model(pixel_values=pixel_values, return_dict=True))


def example(model: Any, options: HuggingFaceOptions) -> Tensor:
    config = getattr(model.config, "vision_config", None) or model.config
    size = options.image_size or getattr(config, "image_size", None) or _IMAGE_SIZE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return some_floats((1, getattr(config, "num_channels", 3), *sides), model.dtype)


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    if options.max_seq_len:
        raise UncloneError("This is an image model. Leave --max_seq_len out.")
    image = example(model, options)
    calls = {"an image": {"pixel_values": image}, "its negative": {"pixel_values": -image}}
    return Wrapped({"forward": Exportable(ImageModel(model), (image,))}, SingleCalls(calls))
