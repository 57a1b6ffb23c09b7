"""Adapters of peft: merged into the file, or switched by the app."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from arm_host import PROCESSORS, ArmRunner, why_unavailable
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, pte

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

import tiny_libraries as tiny  # noqa: E402
import tiny_vision_language  # noqa: E402

from unclone.scripts.huggingface import library  # noqa: E402

OUT = ("-o", "out.pte", "--backend", "xnnpack")
TEXT = torch.tensor([[5, 9, 7, 11, 6, 8]])
LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def base():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    text = {"vocab_size": len(tiny.WORDS), "max_position_embeddings": 128, "pad_token_id": 0}
    tiny.saved(
        "LlamaForCausalLM",
        **sizes,
        **text,
        num_hidden_layers=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    tiny.tokenizer()
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.FOLDER).requires_grad_(False)


def adapter(model, folder, kind=None, **settings):
    """Saves one that differs clearly from the base, and gives it as peft runs it."""
    adapted = peft.get_peft_model(copy.deepcopy(model), (kind or peft.LoraConfig)(**settings))
    for weight in (one for one in adapted.parameters() if one.requires_grad):
        weight.data.add_(torch.randn_like(weight) * 0.1)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def logits(runner):
    pieces = [runner(TEXT[:, a:b].clone(), torch.arange(a, b)) for a, b in ((0, 4), (4, 5), (5, 6))]
    return torch.cat(pieces, 1)


def assert_same(runner, model, atol=1e-4):
    torch.testing.assert_close(logits(runner).float(), model(TEXT).logits, rtol=0, atol=atol)


class TestMerged:
    @parameterized.expand(
        [
            ("tied", None, {"target_modules": ["q_proj", "lm_head"]}),
            ("table", None, {"target_modules": ["v_proj", "embed_tokens"]}),
            ("dora", None, {"use_dora": True, "modules_to_save": ["norm"]}),
            ("ia3", peft.IA3Config, {"task_type": "CAUSAL_LM"}),
        ]
    )
    def test_it_gives_what_peft_gives_unmerged(self, _, kind, settings):
        model = base()
        adapted = adapter(model, "tuned", kind, **settings)
        assert not torch.allclose(adapted(TEXT).logits, model(TEXT).logits, atol=0.01)
        assert "from raw text" in self.unclone.succeeds(
            "lower", "hf:tuned", "-o", "out.pte", "--max_seq_len=16"
        )
        assert_same(Runner("out.pte"), adapted)

    def test_a_head_that_was_trained_with_it(self):
        base()
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            "model", num_labels=5
        )
        adapted = adapter(model, "tuned", task_type="SEQ_CLS")
        self.unclone.succeeds(
            "lower", "hf:tuned", "-o", "out.pte", "--max_seq_len=6", "--disable_dynamic_shapes"
        )
        actual = Runner("out.pte")(TEXT, torch.ones_like(TEXT))
        torch.testing.assert_close(actual, adapted(TEXT).logits, rtol=0, atol=1e-4)

    def test_what_does_not_fit_is_refused(self):
        model = base()
        adapter(model, "tuned")
        settings = json.loads((path := Path("tuned/adapter_config.json")).read_text())
        for change, message in (
            ({"target_modules": ["q_proj"]}, "only one of them has"),
            ({"target_modules": LAYERS}, "only one of them has"),
            ({"r": 3}, "does not fit its base"),
            ({"base_model_name_or_path": None}, "names no base"),
        ):
            path.write_text(json.dumps(settings | change))
            assert message in self.unclone.fails("lower", "hf:tuned", *OUT)
        adapter(
            model, "prompt", peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2
        )
        assert "learned prompt" in self.unclone.fails("lower", "hf:prompt", *OUT)


def any_lora(rng):
    layers = rng.sample(LAYERS, rng.randint(1, len(LAYERS)))
    return {
        "target_modules": layers,
        "r": rng.randint(1, 8),
        "lora_alpha": rng.choice([1, 8, 12]),
        "use_rslora": rng.random() < 0.5,
        "rank_pattern": {rng.choice(layers): rng.randint(1, 8)},
        "alpha_pattern": {f"1.*{rng.choice(layers)}": 3},
        "layers_to_transform": rng.choice([None, [1]]),
    }


def test_the_app_switches_and_adds_adapters_without_lowering_again(unclone):
    model, rng = base(), random.Random(0)
    first = adapter(model, "one", target_modules=LAYERS, r=4)
    second = adapter(model, "two", target_modules=LAYERS[:3], r=8)
    adapter(model, "wide", target_modules=LAYERS, r=8)
    given = ("--adapter=one", "--adapter=two/", "--adapter=wide")
    assert unclone.succeeds("lower", "hf:model", *OUT, *given).count(": Matches transformers") == 3
    file = Path("out.pte").read_bytes()
    down = first.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight
    assert down[:, 0].contiguous().numpy().tobytes() not in file
    # In each layer, q, k and v share one of their two matrices, and so do gate and up.
    values = pte.read_program(file).methods["forward"].values
    assert len({one.name for one in values if getattr(one, "external", False)}) == 2 * (14 - 3)

    # Each has a cache of its own, also while the other is loaded.
    runners = [Runner("out.pte", data_path=f"out.{name}.ptd") for name in ("one", "two")]
    for position in range(TEXT.shape[1]):
        for runner, adapted in zip(runners, (first, second), strict=True):
            actual = runner(TEXT[:, position, None], torch.tensor([position]))
            torch.testing.assert_close(
                actual[0, 0], adapted(TEXT).logits[0, position], rtol=0, atol=1e-4
            )

    if not why_unavailable():
        # With XNNPACK's weight cache, and in an arena full of garbage.
        assert_same(ArmRunner(file, PROCESSORS[0], "garbage", data_path="out.two.ptd"), second)

    for _ in range(12):
        later = adapter(model, "later", **any_lora(rng))
        unclone.succeeds("adapter", "out.pte", "later", "-o", "later.ptd")
        assert_same(Runner("out.pte", data_path="later.ptd"), later)
    unclone.succeeds("adapter", "out.pte", "-o", "none.ptd")
    assert_same(Runner("out.pte", data_path="none.ptd"), model)
    assert Path("out.pte").read_bytes() == file
    with pytest.raises(UncloneError, match="pass data_path"):
        Runner("out.pte")

    Path("base.pte").write_bytes(file)
    for settings, message in (
        ({"r": 9}, "has room for 8"),
        ({"target_modules": ["lm_head"]}, "has the weight lm_head"),
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "olora"}, "changes its base"),
        ({"modules_to_save": ["norm"]}, "has the weight"),
        ({"kind": peft.IA3Config}, "is IA3"),
    ):
        adapter(model, "later", **settings)
        assert message in unclone.fails("adapter", "base.pte", "later", "-o", "later.ptd")


@pytest.mark.long
def test_the_llm_runner_takes_an_adapter(unclone):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    model = tiny_vision_language.llama()
    adapted, tokenizer = adapter(model, "one", target_modules=LAYERS), library.tokenizer("model")
    unclone.succeeds("lower", "hf:model", *OUT, "--adapter=one")
    settings = json.loads(Path("model/tokenizer.json").read_text()) | {"decoder": None}
    Path("pieces.json").write_text(json.dumps(settings))
    runner, pieces = TextLLMRunner("out.pte", "pieces.json", "out.one.ptd"), []
    config = GenerationConfig(echo=False, warming=True, temperature=0, max_new_tokens=9)
    runner.generate("Hello", config, pieces.append)
    given = tokenizer("Hello", return_tensors="pt")
    plain, tuned = (
        one.generate(**given, max_new_tokens=9)[0, 5:].tolist() for one in (model, adapted)
    )
    assert tokenizer.convert_tokens_to_ids(pieces) == tuned != plain


class TestSwitchedTogetherWith:
    @parameterized.expand(
        [
            (tiny.t5, "AutoModelForSeq2SeqLM", ["q", "k", "v", "o"]),
            (tiny.classifier, "AutoModelForSequenceClassification", ["query", "key", "value"]),
        ]
    )
    @pytest.mark.long
    def test_other_kinds_of_model(self, save, auto, layers):
        save()
        model = getattr(transformers, auto).from_pretrained(tiny.FOLDER)
        adapter(model, "one", target_modules=layers, r=3)
        adapter(model, "two", target_modules=layers[::2], r=5)
        shown = self.unclone.succeeds("lower", "hf:model", *OUT, "--adapter=one", "--adapter=two")
        assert shown.count(": Matches transformers") == 2

    @parameterized.expand(
        [
            (("--qlinear=8da8w", "--qembedding=8w", "--cache_dtype=int8", "--no-calibration"), 0.3),
            (("--dtype=float16",), 0.05),
            (("--backend=portable", "--disable_dynamic_shapes"), None),
        ]
    )
    @pytest.mark.long
    def test_other_flags(self, flags, atol):
        model = base()
        adapter(model, "one")
        second = adapter(model, "two", target_modules=LAYERS)
        shown = self.unclone.succeeds(
            "lower", "hf:model", *OUT, "--adapter=one", "--adapter=two", *flags
        )
        assert "two: Matches transformers" in shown
        if atol:
            assert_same(Runner("out.pte", data_path="out.two.ptd"), second, atol)

    @pytest.mark.long
    def test_a_saved_cache_does_not_load_with_another_adapter(self):
        model = base()
        adapter(model, "one"), adapter(model, "two")
        self.unclone.succeeds(
            "lower", "hf:model", *OUT, "--adapter=one", "--adapter=two", "--caller_cache"
        )
        one, two = (Runner("out.pte", data_path=f"out.{name}.ptd") for name in ("one", "two"))
        logits(one)
        one.cache.save("text.cache", 6)
        assert one.load_cache("text.cache")[1] == 6
        with pytest.raises(UncloneError, match=r"another \.ptd"):
            two.load_cache("text.cache")
        two.cache = one.cache
        with pytest.raises(UncloneError, match="another"):
            logits(two)


class TestGguf:
    @parameterized.expand(
        [("hf:saved/model.gguf",), ("saved/model.gguf",), ("hf:saved",), ("saved",)]
    )
    def test_each_spelling_gets_the_same_advice(self, name):
        Path("saved").mkdir()
        Path("saved/model.gguf").write_bytes(b"GGUF\3\0\0\0")
        assert "Give the model that it was made from" in self.unclone.fails("lower", name, *OUT)
