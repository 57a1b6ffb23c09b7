"""Image classifiers and encoders."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.wrapping import (
    Wrapped,
    main_result,
    one_method,
)

_IMAGE_SIZE = 224


class ImageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return main_result(self.model(pixel_values=pixel_values, return_dict=True))


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    if options.max_seq_len:
        raise UncloneError("This is an image model. Leave --max_seq_len out.")
    size = options.image_size or getattr(model.config, "image_size", None) or _IMAGE_SIZE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    shape = (1, getattr(model.config, "num_channels", 3), *sides)
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return one_method(ImageModel(model), (image.to(model.dtype),))
