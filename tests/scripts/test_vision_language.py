"""Images in a text, in ExecuTorch's `MultimodalRunner`."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from unclone.backends import Runner, UncloneError

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

import tiny_vision_language as tiny  # noqa: E402

from unclone.scripts.huggingface import library  # noqa: E402
from unclone.scripts.huggingface.kinds import vision_language  # noqa: E402

DOCS = Path(__file__).resolve().parents[2] / "docs"
LOWER = ("lower", "hf:model", "-o", "out.pte", "--backend", "xnnpack")


def example():
    sys.path.insert(0, str(DOCS))
    return runpy.run_path(str(DOCS / "describe.py"))


def save_samples():
    Path("samples").mkdir()
    for number in range(4):
        library.some_image(20 + number, 40).save(f"samples/{number}.png")


class TestFamilies:
    def answers_as_generate_does(self, name, *flags):
        model, _ = getattr(tiny, name)()
        assert "from a raw image and text" in self.unclone.succeeds(*LOWER, *flags)
        script, answers = example(), set()
        processor = transformers.AutoProcessor.from_pretrained("model")
        runner = script["load_runner"]("out.pte", "model", script["MultimodalRunner"])
        for image in (library.some_image(30, 50), library.some_image(64, 20).rotate(180)):
            given = script["question"](processor, image, "What is it?")
            expected = model.generate(**given, do_sample=False, max_new_tokens=20)
            actual = script["answer"](runner, processor, given, 20)
            assert actual == expected[0, given["input_ids"].shape[1] :].tolist()
            answers.add(tuple(actual))
        return answers

    def test_the_runner_answers_as_generate_does(self):
        assert len(self.answers_as_generate_does("idefics3")) == 2

    @parameterized.expand([("llava", "--logits=all"), ("gemma3", "--max_prompt_len=32")])
    @pytest.mark.long
    def test_and_so_for_the_others(self, name, flag):
        self.answers_as_generate_does(name, flag)

    @parameterized.expand(
        [
            ("idefics3", "--qlinear=8da4w", "--qembedding=8w", "--cache_dtype=int8"),
            ("gemma3", "--qlinear=8da8w", "--caller_cache", "--max_prompt_len=32"),
            ("llava", "--dtype=float16"),
        ]
    )
    @pytest.mark.long
    def test_together_with(self, name, *flags):
        getattr(tiny, name)()
        save_samples()
        self.unclone.succeeds(*LOWER, *flags, "--samples", "samples", "--report", "report.json")
        assert 0 < json.loads(Path("report.json").read_text())["loss"]["error"] < 0.1


@pytest.mark.long
def test_a_tied_table_is_stored_once_and_an_image_cannot_be_split(unclone):
    model, _ = tiny.gemma3()
    unclone.succeeds(*LOWER, "--no-verify")
    table, file = model.get_input_embeddings().weight, Path("out.pte").read_bytes()
    assert model.lm_head.weight is table and file.count(table.numpy().tobytes()) == 1
    runner = Runner("out.pte")
    rows = runner.run("vision_encoder", torch.randn(1, 3, 16, 16))
    with pytest.raises(UncloneError, match="precondition"):
        runner.run("text_decoder", rows[:, :9], torch.arange(9))


def test_the_check_finds_an_image_whose_tokens_do_not_see_each_other(unclone):
    tiny.gemma3()
    column = vision_language._with_column
    with mock.patch.object(
        vision_language, "_with_column", lambda m, rows, is_image: column(m, rows, False)
    ):
        assert "For a text with images" in unclone.fails(*LOWER, "--qlinear", "8da8w")


class TestRefusals:
    @parameterized.expand(
        [
            ("--max_prompt_len=15", "An image has 16 tokens"),
            ("--disable_dynamic_shapes", "An image has 16 tokens"),
            ("--max_seq_len=24", "A question with an image takes"),
        ]
    )
    def test_a_file_too_small_for_an_image(self, flag, message):
        tiny.llava()
        assert message in self.unclone.fails(*LOWER, flag)
