"""Tiny hub models for the tasks that need more than one plain call."""

import json
from pathlib import Path

import pytest
import torch
from parameterized import parameterized
from tiny_architectures import tiny_model

from unclone.backends import Runner, UncloneError

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LOWER = ("lower", "hf:model", "-o", "out.pte")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a red green cat dog sits runs".split()


def saved(model):
    model.save_pretrained("model")
    return model.eval().requires_grad_(False)


def save_tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    (tokenizer := transformers.BertTokenizer(vocab=vocabulary)).save_pretrained("model")
    return tokenizer


@pytest.mark.long
def test_sentences_get_the_librarys_own_steps_in_batches_and_quantized(unclone):
    library = pytest.importorskip("sentence_transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, vocab_size=len(WORDS), max_position_embeddings=16)
    saved(transformers.BertModel(config))
    tokenizer, steps = save_tokenizer(), library.sentence_transformer.modules
    body = steps.Transformer("model", max_seq_length=12)
    model = library.SentenceTransformer(
        modules=[
            body,
            steps.Pooling(32, ["max", "lasttoken"]),
            steps.Dense(64, 32),
            steps.Normalize(),
        ],
        device="cpu",
    )
    model.save("model")
    texts = ["a red cat sits", "dog", "a green dog runs a red cat sits"]
    Path("texts.txt").write_text("\n".join(texts * 2))
    flags = ("--max_batch_size", 3, "--backend", "xnnpack")
    shown = unclone.succeeds(*LOWER, *flags, "--qlinear", "8da8w", "--samples", "texts.txt")
    assert "cosine" in shown.lower()
    runner = Runner("out.pte")
    for batch in (texts, texts[1:2]):
        given = tokenizer(batch, padding=True, return_tensors="pt")
        actual = runner(given["input_ids"], given["attention_mask"])
        torch.testing.assert_close(
            actual, model.encode(batch, convert_to_tensor=True), rtol=0, atol=0.01
        )
    assert runner.run("get_max_seq_len") == 12

    unclone.succeeds(*LOWER, "--task", "feature-extraction")
    assert Runner("out.pte")(given["input_ids"], given["attention_mask"]).dim() == 3


@pytest.mark.long
def test_clip_embeds_images_and_texts_apart_also_quantized(unclone):
    from PIL import Image

    torch.manual_seed(0)
    text = {**SIZES, "vocab_size": len(WORDS), "max_position_embeddings": 12, "eos_token_id": 3}
    vision = {**SIZES, "image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=32)
    model, tokenizer = saved(transformers.CLIPModel(config)), save_tokenizer()
    transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained("model")
    Path("samples").mkdir()
    for colour in ("red", "green", "blue", "white"):
        Image.new("RGB", (9, 9), colour).save(f"samples/{colour}.png")
    flags = (
        "--max_batch_size",
        2,
        "--backend",
        "xnnpack",
        "--qlinear",
        "8da8w",
        "--samples",
        "samples",
    )
    assert "no .txt file" in unclone.fails(*LOWER, *flags)
    Path("samples/texts.txt").write_text("a red cat\ngreen dog runs")
    assert "cosine" in unclone.succeeds(*LOWER, *flags).lower()

    runner, image = Runner("out.pte"), torch.randn(1, 3, 8, 8)
    given = tokenizer(["a cat", "a green dog sits"], padding=True, return_tensors="pt")
    texts = given["input_ids"], given["attention_mask"]
    scores = runner.run("image_encoder", image) @ runner.run("text_encoder", *texts).T
    expected = model(texts[0], image, texts[1]).logits_per_image
    torch.testing.assert_close(scores * runner.run("get_logit_scale"), expected, rtol=0, atol=0.2)


@pytest.mark.long
def test_whisper_takes_sound_in_a_short_window_and_reports_the_loss(unclone):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 50}
    layers = {
        f"{side}_{n}": c
        for side in ("encoder", "decoder")
        for n, c in (("layers", 1), ("attention_heads", 2))
    }
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    lengths = {"max_source_positions": 100, "max_target_positions": 16, "init_std": 0.3}
    saved(
        transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(**sizes, **layers, **tokens, **lengths)
        )
    )
    (extractor := transformers.WhisperFeatureExtractor(chunk_length=2)).save_pretrained("model")
    assert "--audio_seconds 2 or less" in unclone.fails(*LOWER, "--audio_seconds", 3)
    flags = ("--log_mel", "--audio_seconds", 1, "--qlinear", "8da8w", "--backend", "xnnpack")
    unclone.succeeds(*LOWER, *flags, "--report", "report.json")
    # Quantization alone would lose far less.
    assert json.loads(Path("report.json").read_text())["loss"]["error"] > 0.01

    runner = Runner("out.pte")
    for count in (1, 5001, 16_000):
        sound = torch.randn(count) * torch.linspace(0.5, 1e-4, count)
        expected = extractor(sound, sampling_rate=16_000, max_length=16_000, return_tensors="pt")
        features = runner.run("forward", sound)
        torch.testing.assert_close(features, expected.input_features, rtol=0, atol=1e-3)
    assert runner.run("encoder", features).shape == (1, 50, 32)


class TestSlidingWindows:
    @staticmethod
    def gemma():
        torch.manual_seed(0)
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        heads = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 16, "vocab_size": 50}
        config = transformers.Gemma3TextConfig(**SIZES | layers, **heads, initializer_range=0.3)
        return saved(transformers.Gemma3ForCausalLM(config))

    def slots(self, *flags):
        sizes = ("--max_seq_len", 256, "--max_prompt_len", 40, "--report", "report.json")
        self.unclone.succeeds(*LOWER, *sizes, *flags)
        caches = json.loads(Path("report.json").read_text())["caches"]
        return sorted(cache["shape"][0] * cache["shape"][2] for cache in caches)

    @pytest.mark.long
    def test_a_layer_keeps_its_window_and_going_back_too_far_fails(self):
        model, text = self.gemma(), torch.randint(3, 50, (1, 200))
        assert self.slots("--backend", "xnnpack") == [64, 64, 256, 256]
        runner, expected = Runner("out.pte"), model(text).logits

        def check(start, end):
            logits = runner(text[:, start:end].clone(), torch.arange(start, end))
            torch.testing.assert_close(logits, expected[:, start:end], rtol=0, atol=1e-3)

        for start in range(0, 200, 40):
            check(start, start + 40)
        with pytest.raises(UncloneError, match="runtime failed"):
            check(100, 101)
        for span in ((160, 161), (0, 3), (3, 4)):
            check(*span)

    @pytest.mark.long
    def test_it_can_be_turned_off(self):
        self.gemma()
        assert (
            self.slots(
                "--no-rolling_cache",
                "--no-verify",
                "--disable_dynamic_shapes",
                "--max_prompt_len",
                1,
            )
            == [256] * 4
        )

    @pytest.mark.long
    def test_with_every_other_way_to_shrink_it(self):
        self.gemma()
        flags = (
            "--cache_dtype",
            "int8",
            "--caller_cache",
            "--qlinear",
            "8da8w",
            "--backend",
            "xnnpack",
        )
        assert self.slots(*flags) == [64, 64, 256, 256]
        assert 0 < json.loads(Path("report.json").read_text())["loss"]["error"] < 0.1


class TestOtherKinds:
    @parameterized.expand(
        [
            ("llava", "AutoModelForImageTextToText", ("--task", "text-generation"), "--task out"),
            ("blip", "AutoModelForImageTextToText", (), "of which hf: covers idefics3"),
            ("qwen2_vl", "AutoModelForImageTextToText", (), "the runner only counts positions"),
        ]
    )
    def test_they_are_refused_by_name(self, model_type, auto_class, flags, cause):
        saved(tiny_model(model_type, getattr(transformers, auto_class), fewest_layers=True))
        message = self.unclone.fails(*LOWER, *flags)
        assert f"this {model_type} model" in message and cause in message
        assert not any(hint in message for hint in ("--disable", "FILE.py", "Error"))

    @parameterized.expand([("--log_mel",), ("--audio_seconds=5",), ("--max_batch_size=2",)])
    def test_a_flag_of_another_task(self, flag):
        saved(tiny_model("llama", transformers.AutoModelForCausalLM, fewest_layers=True))
        assert f"{flag.partition('=')[0]} applies only to" in self.unclone.fails(*LOWER, flag)
