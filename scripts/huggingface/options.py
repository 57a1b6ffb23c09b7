"""How to export a Hugging Face model. Apart from the exporter, so that --help imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from unclone.fx_passes.core.errors import UncloneError

FEATURES, SPEECH = "feature-extraction", "automatic-speech-recognition"
SENTENCES, IMAGES_AND_TEXTS = "sentence-similarity", "zero-shot-image-classification"
GENERATION, TRANSLATION = "text-generation", "text2text-generation"
TEXT_TO_SPEECH, IMAGES_IN_TEXT = "text-to-speech", "image-text-to-text"
# Each task's class in transformers, and the endings that mark an architecture's name as for it.
TASKS = {
    FEATURES: ("AutoModel", ()),
    "fill-mask": ("AutoModelForMaskedLM", ("ForMaskedLM",)),
    "text-classification": ("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    "token-classification": ("AutoModelForTokenClassification", ("ForTokenClassification",)),
    "question-answering": ("AutoModelForQuestionAnswering", ("ForQuestionAnswering",)),
    "image-classification": ("AutoModelForImageClassification", ("ForImageClassification",)),
    GENERATION: ("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel")),
    IMAGES_IN_TEXT: ("AutoModelForImageTextToText", ()),
    TRANSLATION: ("AutoModelForSeq2SeqLM", ()),
    SPEECH: ("AutoModelForCTC", ("ForCTC",)),
    "audio-classification": ("AutoModelForAudioClassification", ("ForAudioClassification",)),
    "object-detection": ("AutoModelForObjectDetection", ("ForObjectDetection",)),
    TEXT_TO_SPEECH: ("AutoModelForTextToWaveform", ()),
    SENTENCES: ("AutoModel", ()),
    IMAGES_AND_TEXTS: ("AutoModelForZeroShotImageClassification", ()),
}
DTYPES = ("float32", "float16")
LOGITS = ("last", "all")
# Far more than a device can run. What a model needs at a size below these is limited too.
LIMITS = {
    "image_size": 4096,
    "max_seq_len": 2**22,
    "max_batch_size": 4096,
    "audio_seconds": 3600,
    "recording_seconds": 3600,
}


@dataclass(frozen=True)
class HuggingFaceOptions:
    """The command's flags of the same names. None picks the default for the model."""

    task: str | None = None
    max_seq_len: int | None = None
    disable_dynamic_shapes: bool = False
    image_size: int | None = None
    dtype: str | None = None
    logits: str | None = None
    max_prompt_len: int | None = None
    max_batch_size: int | None = None
    log_mel: bool = False
    audio_seconds: int | None = None
    timestamps: bool = False
    recording_seconds: int | None = None
    prompt: str | None = None
    threshold: float | None = None
    adapter: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for flag, most in LIMITS.items():
            if (value := getattr(self, flag) or 0) > most:
                raise UncloneError(f"--{flag} is {value:,}, and the limit is {most:,}.")

    def given(self) -> list[str]:
        flags = vars(self).items()
        return [name for name, value in flags if value is not None and value is not False]
