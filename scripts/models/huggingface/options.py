"""How to export a Hugging Face model. Apart from the exporter, so that --help imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

SENTENCES, IMAGES_AND_TEXTS = "sentence-similarity", "zero-shot-image-classification"
# Each task's class in transformers, and how the names of architectures for it end.
TASKS = {
    "feature-extraction": ("AutoModel", ()),
    "fill-mask": ("AutoModelForMaskedLM", ("ForMaskedLM",)),
    "text-classification": ("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    "token-classification": ("AutoModelForTokenClassification", ("ForTokenClassification",)),
    "question-answering": ("AutoModelForQuestionAnswering", ("ForQuestionAnswering",)),
    "image-classification": ("AutoModelForImageClassification", ("ForImageClassification",)),
    "text-generation": ("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel")),
    "text2text-generation": ("AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel")),
    "automatic-speech-recognition": ("AutoModelForCTC", ("ForCTC",)),
    "audio-classification": ("AutoModelForAudioClassification", ("ForAudioClassification",)),
    "object-detection": ("AutoModelForObjectDetection", ("ForObjectDetection",)),
    SENTENCES: ("AutoModel", ()),
    IMAGES_AND_TEXTS: ("AutoModelForZeroShotImageClassification", ()),
}
DTYPES = ("float32", "float16")
LOGITS = ("last", "all")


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
