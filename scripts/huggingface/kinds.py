"""Kinds of model that hf: mostly cannot export, with what a user can do about each."""

from __future__ import annotations

from typing import Any

import transformers

from unclone.scripts.huggingface.wrapping import Unsupported


def is_vision_language(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def refusal(model: Any) -> Unsupported | None:
    """For a model that has failed."""
    config = model.config
    if any(name.rpartition(".")[2] == "experts" for name, _ in model.named_modules()):
        reason = (
            "is a mixture of experts, and ExecuTorch has no kernel that picks an expert's weights "
            "for each token"
        )
        return Unsupported(config, reason, "Choose a dense model.")
    return vision_language(config) if is_vision_language(config) else None


def vision_language(config: Any) -> Unsupported:
    reason = "is a vision-language model, and hf: cannot put an image into a text"
    remedy = "Choose a model of text alone, or one such as CLIP that embeds images and texts apart."
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        remedy = "For its language model alone, give --task text-generation."
    return Unsupported(config, reason, remedy)
