from pathlib import Path

import pytest
import torch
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


class TestQuantization:
    @parameterized.expand(
        [("--qlinear 8da4w --qembedding 8w --backend xnnpack",), ("--qlinear 8w --qembedding 4w",)]
    )
    def test_shrinks_the_file(self, flags):
        # Embeddings and the head alone: a layer would only make this slower.
        save("LlamaForCausalLM", **{**TEXT, "vocab_size": 4096, "num_hidden_layers": 0})
        arguments = (
            "hf:model",
            "-o",
            "out.pte",
            "--disable_dynamic_shapes",
            "--task",
            "text-generation",
            *flags.split(),
        )
        assert "Matches" in self.unclone.succeeds("lower", *arguments)
        assert Path("out.pte").stat().st_size < Path("model/model.safetensors").stat().st_size / 3


class TestRefusals:
    @parameterized.expand(
        [
            ("--task text-classification", "no weights for classifier"),
            ("--max_seq_len 17", "16 positions"),
            ("--qlinear 8da4w --qlinear_group_size 48", "do not divide"),
            ("--qlinear_group_size 32", "without --qlinear"),
            ("--image_size 8", "text model"),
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
