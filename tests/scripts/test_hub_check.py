"""With each fix of a default taken out, the comparison with the model's library stops the file."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from unclone.fx_passes.core.errors import UncloneError

pytest.importorskip("transformers")

import tiny_libraries as tiny

from unclone.scripts.huggingface import (
    caches,
    encoder_decoders,
    kinds,
    limits,
    repairs,
    whisper_rules,
)
from unclone.scripts.huggingface.export import HubModel
from unclone.scripts.huggingface.kinds import (
    decoders,
    images,
    sentences,
    text_encoders,
    translators,
)
from unclone.scripts.huggingface.options import FEATURES, HuggingFaceOptions

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

PROMPTED = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


def check(is_quantized=False, **flags):
    """Only the wrapper is run, which spares a lowering."""
    options = HuggingFaceOptions(**flags)
    hub = HubModel(*kinds.load(tiny.FOLDER, options), options, is_quantized)
    return "\n".join(hub.expectation().check(hub.wrapped.run))


def lower_casing():
    tiny.sentence_model()
    tiny.edit_settings("sentence_bert_config.json", do_lower_case=True)


def replacing(owner, name, stand_in):
    return lambda: mock.patch.object(owner, name, stand_in)


def _all_dimensions(self, input_ids, attention_mask, **_):
    given = {"input_ids": input_ids, "attention_mask": attention_mask}
    return sentences.BaseModelOutput(self.library(given)["sentence_embedding"])


def _unmasked(self, input_ids):
    return self.encoder(input_ids, return_dict=True).last_hidden_state


def _no_rules(model):
    return torch.ones(1, model.config.vocab_size, dtype=torch.bool)


def _only_the_models_logits(self, input_ids, cache_position):
    return self.decoder(input_ids, cache_position)


ONLY_FEATURES = replacing(kinds, "own_task", lambda config: FEATURES)
NO_PROMPT = replacing(sentences, "_set_prompt", lambda model, given: None)
# The model, the fix taken out, what the check then says, and flags.
FAULTS = {
    "no_classifier": (tiny.timm_model, ONLY_FEATURES, "has a head that no task"),
    "no_pooling": (tiny.sentence_model, ONLY_FEATURES, "sentence-transformers' Pooling"),
    "truncate_dim": (
        lambda: tiny.sentence_model(truncate_dim=5),
        replacing(sentences.LibraryModel, "forward", _all_dimensions),
        r"encode from raw text.*has shape \[1, 16\], expected \[1, 5\]",
    ),
    "default_prompt": (lambda: tiny.sentence_model(**PROMPTED), NO_PROMPT, "encode.*is off by"),
    "long_rope": (
        tiny.phi3,
        replacing(repairs, "rope_switch", lambda config: None),
        "at 128 tokens.*For the longest text",
    ),
    "rewinding": (
        tiny.lfm2,
        replacing(caches.CacheBuffers, "advance", lambda *_: None),
        "For a step back",
    ),
    "vocabulary": (
        tiny.llama_with_fewer_logits_than_tokens,
        replacing(decoders._WithEveryToken, "forward", _only_the_models_logits),
        r"has shape \[1, 16, 15\], expected \[1, 16, 18\]",
    ),
    "padding": (
        tiny.t5,
        replacing(translators.SourceEncoder, "forward", _unmasked),
        "from raw text.*For a short text",
        {"disable_dynamic_shapes": True},
    ),
    "start_token": (
        tiny.whisper,
        replacing(whisper_rules.Transcriber, "forward", encoder_decoders.TextDecoder.forward),
        "generate from raw sound",
    ),
    "forced_tokens": (
        tiny.whisper,
        replacing(whisper_rules, "_allowed_tokens", _no_rules),
        "generate from raw sound",
    ),
}


class TestTheCheckFinds:
    @parameterized.expand([(name,) for name in FAULTS])
    def test_a_fault_of_the_wrapper(self, name):
        save, without_the_fix, message, *flags = FAULTS[name]
        save()
        assert check(**dict(*flags)).count("Matches") == 2
        with without_the_fix(), pytest.raises(UncloneError, match=message):
            check(**dict(*flags))

    def test_texts_that_the_library_lower_cases(self):
        lower_casing()
        with pytest.raises(UncloneError, match="as do_lower_case does"):
            check()
        with NO_PROMPT(), pytest.raises(UncloneError, match=r"encode.*is off by"):
            check()

    def test_a_fault_that_quantization_would_hide(self):
        tiny.sentence_model(**PROMPTED)
        assert "Before quantization, it matched sentence-transformers'" in check(is_quantized=True)
        with NO_PROMPT(), pytest.raises(UncloneError, match="encode from raw text"):
            check(is_quantized=True)

    def test_segments_that_the_file_does_not_take(self):
        tiny.classifier()
        with (
            mock.patch.object(text_encoders.TextModel, "_reads_segments", lambda _: False),
            pytest.raises(UncloneError, match="token_type_ids would change the result"),
        ):
            check()

    def test_fewer_tokens_than_the_library_takes(self):
        tiny.classifier()
        with mock.patch.object(limits, "library_length", lambda *_: 128):
            message = self.unclone.fails("lower", "hf:model", "-o", "out.pte")
        assert "has shape [1, 160], but the method takes at most [1, 128]" in message

    @parameterized.expand([("dinov2", 32, "[1, 3, 16, 16]"), ("detr", 24, "[1, 3, 45, 80]")])
    @pytest.mark.long
    def test_another_size_than_the_processor_gives(self, name, side, shape):
        getattr(tiny, name)()
        measuring = images.ImageInputs.__init__

        def as_configured(inputs, model, options):
            measuring(inputs, model, replace(options, image_size=side))
            inputs._raw_sides = images._PHOTOGRAPH

        with mock.patch.object(images.ImageInputs, "__init__", as_configured):
            message = self.unclone.fails("lower", "hf:model", "-o", "out.pte")
        assert "from a raw image" in message and f"has shape {shape}" in message


class TestWhispersPrompts:
    @parameterized.expand(
        [
            ({"language": "french", "task": "translate"},),
            ({"language": "<|de|>"},),
            ({"task": "transcribe"},),
            ({"forced_decoder_ids": [[1, 43], [2, 45], [3, 47]]},),
            ({"lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, 47]]},),
        ]
    )
    def test_each_is_that_of_generate(self, settings):
        tiny.whisper(**settings)
        assert "Matches transformers' generate from raw sound" in check()

    def test_timestamps_are_refused_for_a_model_without_their_tokens(self):
        tiny.whisper(return_timestamps=True)
        with pytest.raises(UncloneError, match="has no tokens for timestamps"):
            check()


def test_a_large_model_gets_a_shorter_text_and_the_command_says_so(monkeypatch):
    weights = sum(p.numel() for p in tiny.phi3().parameters())
    assert "at 100 tokens" in (lines := check()) and "To save time" not in lines
    monkeypatch.setattr(limits, "_TRIAL_WORK", 50 * weights)
    assert "at 50 tokens" in (lines := check()) and "no text filled all 100 slots" in lines
