"""Finds what a model is for, and loads it with all that the task needs and nothing left over."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import transformers

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import images, kinds, sentences
from unclone.scripts.huggingface.options import (
    FEATURES,
    IMAGES_AND_TEXTS,
    SENTENCES,
    SPEECH,
    TASKS,
    HuggingFaceOptions,
)
from unclone.scripts.huggingface.wrapping import Unsupported
from unclone.scripts.wording import cause


def own_task(config: Any) -> str:
    """What the model's library does with it."""
    if sentences.is_sentence_model(config):
        return SENTENCES
    if images.is_timm_classifier(config):
        return "image-classification"
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return SPEECH
    architecture = (config.architectures or [""])[0]
    dual: Any = transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING.get(
        type(config), None
    )
    if dual and architecture in ("", dual.__name__):
        return IMAGES_AND_TEXTS
    own = (task for task, (_, endings) in TASKS.items() if architecture.endswith(endings))
    task = next(own, FEATURES)
    if task == "text2text-generation" and not getattr(config, "is_encoder_decoder", False):
        # Such an ending also marks models of text and images or sound.
        task = FEATURES
    if task == FEATURES and kinds.is_vision_language(config):
        raise kinds.vision_language(config)
    is_audio = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
    return "audio-classification" if task == "text-classification" and is_audio else task


def _auto_class(config: Any, task: str) -> Any:
    if task == SPEECH and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if task == "text-generation" and not is_causal and kinds.is_vision_language(config):
        raise kinds.vision_language(config)
    return getattr(transformers, TASKS[task][0])


def load(name: str, options: HuggingFaceOptions, overrides: dict[str, Any]) -> tuple[Any, str]:
    """The model, and its task."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **overrides)
        if config.model_type in ("vision-encoder-decoder", "speech-encoder-decoder"):
            raise Unsupported(config, "joins an encoder and a decoder of any kind")
        images.drop_repeated_setting(config)
        task = options.task or own_task(config)
        model, loading = _auto_class(config, task).from_pretrained(
            name,
            config=config,
            dtype=getattr(torch, options.dtype or "float32"),
            trust_remote_code=False,
            output_loading_info=True,
        )
        _require_weights(name, task, loading["missing_keys"])
        if task == SENTENCES:
            model = sentences.load(name, model, options.prompt, overrides)
        elif not options.task:
            _require_nothing_left_out(model, task, loading["unexpected_keys"])
    except UncloneError:
        raise
    except Exception as error:
        raise UncloneError(
            f"Cannot load {name}: {cause(error)} Check the name or the folder's files, and --task."
        ) from error
    return model.eval().requires_grad_(False), task


def _require_weights(name: str, task: str, absent: Collection[str]) -> None:
    """transformers fills missing weights with random ones, and says so only in its log."""
    # wav2vec2 masks frames only in training.
    unused = ("masked_spec_embed", *["pooler."] * (task in (FEATURES, SENTENCES)))
    if missing := sorted(key for key in absent if not any(part in key for part in unused)):
        raise UncloneError(
            f"{name} has no weights for {', '.join(missing[:3])}, which the task {task} needs. "
            "Choose the --task that it was trained for."
        )


def _require_nothing_left_out(model: Any, task: str, unused: Collection[str]) -> None:
    """A task that the user did not choose must not drop a head, or steps that follow the model."""
    config = model.config
    remedy = f"For the model without that, give --task {task}."
    if unused and type(model).__name__ not in (config.architectures or ()):
        reason = f"has a head that no task of hf: uses ({', '.join(sorted(unused)[:3])})"
        raise Unsupported(config, reason, remedy)
    if steps := sentences.later_steps(config):
        raise Unsupported(config, f"goes on with sentence-transformers' {steps[0]}", remedy)
