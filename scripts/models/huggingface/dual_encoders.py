"""CLIP and its like: a method for images and one for texts, whose embeddings can be compared."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from unclone.scripts.models.huggingface import images, text_encoders
from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import Pairing
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped, length_for

_TEXT_LENGTH = 128


def _of_unit_length(outputs: Any) -> Tensor:
    features = outputs if isinstance(outputs, Tensor) else outputs.pooler_output
    # The sum of squares could overflow float16.
    return nn.functional.normalize(features.float(), dim=-1).to(features.dtype)


class ImageEmbedder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return _of_unit_length(self.model.get_image_features(pixel_values=pixel_values))


class TextEmbedder(ImageEmbedder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        return _of_unit_length(self.model.get_text_features(**given))


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    config, image = model.config.get_text_config(), images.example(model, options)
    length = length_for(config, options, _TEXT_LENGTH)
    texts = text_encoders.TextInputs(config, replace(options, max_seq_len=length), False)
    scale, bias = (getattr(model, name, None) for name in ("logit_scale", "logit_bias"))
    facts = {
        "get_max_seq_len": length,
        "get_logit_scale": None if scale is None else scale.float().exp().item(),
        "get_logit_bias": None if bias is None else bias.item(),
    }
    methods = {
        "image_encoder": Exportable(ImageEmbedder(model), (image,)),
        "text_encoder": Exportable(TextEmbedder(model), texts.example, texts.dynamic_shapes),
    }
    pairs = zip(texts.calls.items(), (image, -image, image / 2), strict=False)
    calls = {name: {"pixel_values": pixels} | text for (name, text), pixels in pairs}
    return Wrapped(methods, Pairing(calls), facts)
