import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from arm_host import ArmRunner, why_unavailable
from harness import instructions
from parameterized import parameterized

from unclone.backends.runtime.runner import Runner

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 50, "max_position_embeddings": 16}


def save(architecture, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    model.save_pretrained("model")
    return model


def test_text_encoder_at_another_length(unclone):
    model = save("BertForSequenceClassification", **TEXT)
    unclone.succeeds("lower", "hf:model", "-o", "out.pte", "--max_seq_len", 12)
    inputs = (
        torch.tensor([[3, 9, 4, 0]]),
        torch.tensor([[1, 1, 1, 0]]),
        torch.tensor([[0, 0, 1, 1]]),
    )
    torch.testing.assert_close(Runner("out.pte")(*inputs), model(*inputs).logits)


def test_image_model(unclone):
    model = save("ViTModel", **SIZES, image_size=8, patch_size=4)
    unclone.succeeds("lower", "hf:model", "-o", "out.pte")
    image = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(Runner("out.pte")(image), model(image).last_hidden_state)


def test_decoder_prefills_and_then_decodes(unclone):
    model = save("LlamaForCausalLM", **TEXT, num_key_value_heads=1)
    unclone.succeeds("lower", "hf:model", "-o", "out.pte")
    runner, tokens = Runner("out.pte"), torch.tensor([[5, 7, 9, 11, 13, 15]])
    logits = [runner(tokens[:, a:b], torch.arange(a, b)) for a, b in ((0, 4), (4, 5), (5, 6))]
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits)
    assert runner.run("get_max_context_len") == 16


class TestRefusals:
    @parameterized.expand(
        [
            ("--task text-classification", "no weights for classifier"),
            ("--max_seq_len 17", "16 positions"),
            ("--qlinear 8da4w --qlinear_group_size 48 --backend xnnpack", "do not divide"),
            ("--qlinear_group_size 32", "without --qlinear"),
            (
                "--image_size 8",
                "--image_size applies only to CLIP and its like, detectors, image models, and not",
            ),
        ]
    )
    def test_flags(self, flags, cause):
        save("BertModel", **TEXT)
        assert cause in self.unclone.fails("lower", "hf:model", "-o", "out.pte", *flags.split())

    @parameterized.expand([("config.json",), ("model.safetensors",)])
    def test_truncated(self, name):
        save("BertModel", **TEXT)
        Path("model", name).write_bytes(Path("model", name).read_bytes()[:50])
        assert "Cannot load model" in self.unclone.fails("lower", "hf:model", "-o", "out.pte")


WHISPER = {
    **{"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": 50},
    **{"encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 4, "init_std": 0.5},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
    **{"max_source_positions": 10, "max_target_positions": 128},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50}


class TestEncoderDecoders:
    @parameterized.expand(
        [
            ("WhisperForConditionalGeneration", WHISPER, [torch.randn(1, 4, 20) for _ in "ab"]),
            ("T5ForConditionalGeneration", T5, [torch.arange(1, 10)[None], torch.tensor([[7, 3]])]),
        ]
    )
    @pytest.mark.long
    def test_two_sources_in_a_row_also_in_a_default_module(self, architecture, config, sources):
        model = save(architecture, **config)
        flags = ("--max_seq_len", 128, "--backend", "xnnpack", "--report", "report.json")
        self.unclone.succeeds("lower", "hf:model", "-o", "out.pte", *flags)
        buffer, tokens = Path("out.pte").read_bytes(), torch.tensor([[1, 5, 7, 9]])
        for runner in (Runner(buffer), *([] if why_unavailable() else [ArmRunner(buffer)])):
            for source in sources:
                # A longer text before it has left nothing but NaN.
                spoiled = runner.run("encoder", sources[0]) * torch.nan
                for at in range(6):
                    logits = runner.run("text_decoder", tokens[:, :1], spoiled, torch.tensor([at]))
                assert logits.isnan().all()
                encoded = runner.run("encoder", source)
                logits = [
                    runner.run("text_decoder", tokens[:, [at]], encoded, torch.tensor([at]))
                    for at in range(4)
                ]
                expected = model(source, decoder_input_ids=tokens).logits
                torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=1e-3, atol=1e-3)
        assert "shared_arenas" not in Path("report.json").read_text()
        assert not {"addmm", "mm"} & set(instructions(buffer, "text_decoder"))


class TestANewText:
    @parameterized.expand(
        [
            ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, (0, 3, 4, 6)),
            ("MambaForCausalLM", {"state_size": 4, "num_hidden_layers": 1}, range(7)),
            # Long enough to be stored in pages.
            (
                "LlamaForCausalLM",
                {"num_hidden_layers": 1, "max_position_embeddings": 128},
                range(7),
            ),
        ]
    )
    @pytest.mark.long
    def test_keeps_nothing_of_the_last_not_even_a_nan(self, architecture, config, edges):
        sizes = {**TEXT, "num_hidden_layers": 2, "num_key_value_heads": 2, **config}
        model = save(architecture, **sizes, tie_word_embeddings=False)
        model.get_input_embeddings().weight[49] = torch.inf
        model.save_pretrained("model")
        flags = ["--no-verify", "--report", "report.json"]
        flags += ["--disable_dynamic_shapes"] * (len(edges) == 7)
        self.unclone.succeeds("lower", "hf:model", "-o", "out.pte", *flags)
        runner = Runner("out.pte")
        for tokens in torch.randint(49, (2, 1, 6)):
            logits = [runner(tokens[:, a:b], torch.arange(a, b)) for a, b in pairwise(edges)]
            torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits)
            # Going back does not make the file forget how far the text had come.
            for position in (*range(6, 12), 2 if architecture == "LlamaForCausalLM" else 12):
                assert runner(torch.tensor([[49]]), torch.tensor([position])).isnan().all()
        decisions = json.loads(Path("report.json").read_text())["decisions"]
        paged = {d["node"] for d in decisions if "stored in pages" in d["reason"]}
        is_long = model.config.max_position_embeddings == 128
        assert ({"b_cache_keys_0", "b_cache_values_0"} <= paged) == is_long


def test_audio_encoder_at_another_length(unclone):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (3, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = save("Wav2Vec2ForCTC", **SIZES, **convolutions, **positions)
    unclone.succeeds("lower", "hf:model", "-o", "out.pte", "--max_seq_len", 400)
    sound = torch.randn(1, 333)
    torch.testing.assert_close(Runner("out.pte")(sound), model(sound).logits)


def test_object_detector(unclone):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    layers = {key: WHISPER[key] for key in WHISPER if key.startswith(("enc", "d_"))}
    layers |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model = save("DetrForObjectDetection", backbone_config=backbone, num_queries=3, **layers)
    unclone.succeeds("lower", "hf:model", "-o", "out.pte", "--image_size", 16)
    image = torch.randn(1, 3, 16, 16)
    expected = model(image)
    torch.testing.assert_close(Runner("out.pte")(image), (expected.logits, expected.pred_boxes))


def test_large_logits_bring_advice_until_a_choice_is_made(unclone):
    save("LlamaForCausalLM", **{**TEXT, "vocab_size": 4096, "num_hidden_layers": 0})
    arguments = ("lower", "hf:model", "-o", "out.pte", "--no-verify")
    assert "--logits last" in unclone.succeeds(*arguments)
    assert "--logits last" not in unclone.succeeds(*arguments, "--logits", "all")
