"""CLIP and its like: a method for images and one for texts, whose embeddings can be compared."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from unclone.scripts.huggingface import images, library, limits, text_encoders
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import Pairing, Run, no_raw_input
from unclone.scripts.huggingface.wrapping import Exportable, Wrapped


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


class KeywordPairing(Pairing):
    """Both methods get all that the processor gave."""

    @staticmethod
    def our_embeddings(run: Run, given: dict[str, Tensor]) -> list[Tensor]:
        return [run(method, **given) for method in ("image_encoder", "text_encoder")]


def wrap(model: Any, options: HuggingFaceOptions) -> Wrapped:
    tokenizer = library.tokenizer(model.config.name_or_path)
    length = limits.library_length(model, options, library.most_tokens(tokenizer))
    sizes, pixels = replace(options, max_seq_len=length), images.ImageInputs(model, options)
    texts = text_encoders.TextInputs(model.config.get_text_config(), sizes, False)
    scale, bias = (getattr(model, name, None) for name in ("logit_scale", "logit_bias"))
    facts = {
        "get_max_seq_len": length,
        "get_logit_scale": None if scale is None else scale.float().exp().item(),
        "get_logit_bias": None if bias is None else bias.item(),
    }
    image = pixels.example
    methods = {
        "image_encoder": Exportable(
            ImageEmbedder(model), (image,), ("image_embeds",), pixels.dynamic_shapes
        ),
        "text_encoder": Exportable(
            TextEmbedder(model), texts.example, ("text_embeds",), texts.dynamic_shapes
        ),
    }
    pairs = zip(texts.calls.items(), (image, -image), strict=False)
    calls = {name: {"pixel_values": pixels} | text for (name, text), pixels in pairs}

    longest, prepared = texts.longest, pixels.from_raw(options)
    notes = [prepared] if isinstance(prepared, str) else []
    raw_image = {"pixel_values": image / 2} if isinstance(prepared, str) else prepared
    if tokenizer is None:
        notes.append(no_raw_input("tokenizer"))
    else:
        tried = text_encoders.library_sizes(model, options, tokenizer, length)
        name, (_, given) = next(iter(text_encoders.raw_texts(tokenizer, tried).items()))
        longest = {name: given}
    subject = f"transformers{' from a raw image and text,' * (not notes)} at {length:,} tokens"
    whole = KeywordPairing({name: raw_image | t for name, t in longest.items()}, notes, subject)
    implied = text_encoders.implied(model) | images.IMPLIED
    return Wrapped(methods, Pairing(calls), whole, facts, implied)
