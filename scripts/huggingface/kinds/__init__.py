"""One file for each kind of model, and how a model's kind is found."""

from __future__ import annotations

from typing import Any

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import adapters, pretrained, refusals
from unclone.scripts.huggingface.kind import Kind, is_encoder_decoder
from unclone.scripts.huggingface.kinds import (
    audio,
    decoders,
    detectors,
    dual_encoders,
    images,
    sentences,
    speech,
    text_encoders,
    translators,
    vision_language,
    whisper,
)
from unclone.scripts.huggingface.options import (
    FEATURES,
    GENERATION,
    IMAGES_IN_TEXT,
    TASKS,
    TEXT_TO_SPEECH,
    HuggingFaceOptions,
)
from unclone.scripts.wording import cause

# They are asked in this order, and the first that answers has the model.
KINDS: tuple[type[Kind], ...] = (
    sentences.SentenceModel,
    dual_encoders.DualEncoder,
    whisper.Whisper,
    speech.SpeechModel,
    translators.Translator,
    vision_language.VisionLanguageModel,
    decoders.CausalModel,
    text_encoders.TextModel,
    detectors.Detector,
    images.ImageModel,
    audio.AudioModel,
)
_FLAGS_OF_EVERY_KIND = ("task", "adapter", "dtype", "disable_dynamic_shapes")


def own_task(config: Any) -> str:
    """What the model's library does with it."""
    for kind in KINDS:
        if task := kind.own_task(config):
            return task
    for task, (_, endings) in TASKS.items():
        if pretrained.architecture(config).endswith(endings):
            return task
    return IMAGES_IN_TEXT if refusals.is_vision_language(config) else FEATURES


def load(name: str, options: HuggingFaceOptions, rounds_linears: bool = False) -> tuple[Any, str]:
    """The model of this hub name or folder, and its task."""
    try:
        config = pretrained.configuration(name)
        task = options.task or adapters.task_of(name) or own_task(config)
        own = next(filter(None, (kind.load(config, task, options) for kind in KINDS)), None)
        lazily = rounds_linears and task == GENERATION
        model = own or pretrained.load(TASKS[task][0], config, task, options, lazily)
    except UncloneError:
        raise
    except Exception as error:
        remedy = "Check the name or the folder's files, and --task."
        if "gguf" in name.lower():
            remedy = "unclone does not read GGUF. Give the model that it was made from."
        raise UncloneError(f"Cannot load {name}: {cause(error)} {remedy}") from error
    return model.eval().requires_grad_(False), task


def kind_of(model: Any, task: str, options: HuggingFaceOptions) -> type[Kind]:
    """Refuses a model of no kind, and a flag that its kind does not take."""
    kind = next((kind for kind in KINDS if kind.matches(model, task)), None)
    if task == TEXT_TO_SPEECH and kind is not speech.SpeechModel:
        raise refusals.Unsupported(model.config, "synthesizes speech in another way than VITS")
    if kind is None:
        reason = f"takes {model.main_input_name}"
        if is_encoder_decoder(model):
            reason = f"is an encoder-decoder model for {task}"
        raise refusals.Unsupported(model.config, reason)
    for flag in options.given():
        if flag not in (*_FLAGS_OF_EVERY_KIND, *kind.flags):
            others = ", ".join(other.called for other in KINDS if flag in other.flags)
            raise UncloneError(
                f"--{flag} applies only to {others}, and not to {kind.called}. Leave it out."
            )
    return kind
