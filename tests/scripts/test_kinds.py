"""Which kind a model is of, and which flags that takes."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
from parameterized import parameterized

from unclone.fx_passes.core.errors import UncloneError

pytest.importorskip("transformers")

from unclone.scripts.huggingface.kinds import kind_of
from unclone.scripts.huggingface.options import (
    FEATURES,
    GENERATION,
    IMAGES_AND_TEXTS,
    SENTENCES,
    SPEECH,
    TRANSLATION,
    HuggingFaceOptions,
)

pytestmark = pytest.mark.version_independent

TEXTS = "max_seq_len max_batch_size"
SOUNDS = "log_mel audio_seconds timestamps recording_seconds"


def model(source, has_decoder):
    config = SimpleNamespace(model_type="some", is_encoder_decoder=has_decoder)
    return SimpleNamespace(main_input_name=source, config=config)


@parameterized.expand(
    [
        ("SentenceModel", "input_ids", False, SENTENCES, f"{TEXTS} prompt"),
        ("DualEncoder", "input_ids", False, IMAGES_AND_TEXTS, f"{TEXTS} image_size"),
        ("Whisper", "input_features", True, SPEECH, f"max_seq_len {SOUNDS}"),
        ("Translator", "input_ids", True, TRANSLATION, "max_seq_len"),
        ("CausalModel", "input_ids", False, GENERATION, "max_seq_len max_prompt_len logits"),
        ("TextModel", "input_ids", False, "fill-mask", TEXTS),
        ("ImageModel", "pixel_values", False, FEATURES, "image_size"),
        ("Detector", "pixel_values", True, "object-detection", "image_size threshold"),
        ("AudioModel", "input_values", False, SPEECH, "max_seq_len"),
    ]
)
def test_a_kind_takes_its_own_flags_and_refuses_the_others(kind, source, has_decoder, task, flags):
    taken = f"task adapter dtype disable_dynamic_shapes {flags}".split()
    for flag in (field.name for field in fields(HuggingFaceOptions)):
        options = HuggingFaceOptions(**{flag: "" if flag == "prompt" else 1})
        if flag in taken:
            assert kind_of(model(source, has_decoder), task, options).__name__ == kind
        else:
            with pytest.raises(UncloneError, match=rf"--{flag} applies only to \w"):
                kind_of(model(source, has_decoder), task, options)


@parameterized.expand(
    [
        ("input_features", False, FEATURES, "takes input_features"),
        ("input_ids", True, FEATURES, "is an encoder-decoder model for feature-extraction"),
        ("pixel_values", True, TRANSLATION, "is an encoder-decoder model for text2text"),
    ]
)
def test_a_model_of_no_kind_is_refused(source, has_decoder, task, reason):
    with pytest.raises(UncloneError, match=f"this some model: it {reason}"):
        kind_of(model(source, has_decoder), task, HuggingFaceOptions())
