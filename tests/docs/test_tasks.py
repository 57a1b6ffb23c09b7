"""The manual's examples from raw input to the answer, on the real models."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from unclone.backends import Runner
from unclone.scripts.cli import main

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.version_independent]

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(script, model, *flags):
    try:
        transformers.AutoConfig.from_pretrained(model)
    except OSError:
        pytest.skip(f"{model} cannot be downloaded here")
    assert main(["lower", f"hf:{model}", "-o", "out.pte", *flags]) == 0
    return runpy.run_path(str(DOCS / script))


def test_embeddings_are_those_of_the_library():
    library, name = (
        pytest.importorskip("sentence_transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    embed = example("embed.py", name)["embed"]
    # More than a batch, with an empty text and one that is cut off.
    texts = ["", "a long text " * 200, *(f"{'very ' * n}good" for n in range(7))]
    expected = library.SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(embed("out.pte", name, texts), expected, rtol=0, atol=1e-5)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_sound_file_gives_the_text_of_transformers():
    name = "openai/whisper-tiny"
    script, runner = example("transcribe.py", name, "--log_mel"), Runner("out.pte")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    for voice, spoken, heard in (
        ("en", "Hello, how are you today?", "how are you"),
        ("de", "Guten Morgen, das Wetter ist heute sehr gut.", "guten morgen"),
    ):
        command = ["espeak-ng", "-v", voice, "-s", "130", "-w", "speech.wav", spoken]
        subprocess.run(command, check=True)
        sound = script["read_sound"]("speech.wav")
        text = script["transcribe"](runner, name, sound)
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = model.generate(features)
        assert text == processor.decode(tokens[0], skip_special_tokens=True).strip()
        assert heard in text.lower()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_long_recording_gives_the_segments_of_transformers():
    name = "openai/whisper-tiny"
    script = example("transcribe.py", name, "--recording_seconds", "90")
    days = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
    spoken = " ".join(
        f"On {day} the train leaves at {hour} in the morning. It stops in the city, and then it "
        "goes on to the sea."
        for hour, day in enumerate(days * 2, start=2)
    )
    subprocess.run(["espeak-ng", "-s", "140", "-w", "speech.wav", spoken], check=True)
    sound = script["read_sound"]("speech.wav")[: 70 * 16_000]
    assert len(sound) == 70 * 16_000
    processor = transformers.AutoProcessor.from_pretrained(name)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    given = processor(sound, sampling_rate=16_000, return_tensors="pt", **whole)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    (expected,) = model.generate(**given, return_timestamps=True, return_segments=True)["segments"]
    actual = [*script["segments"](Runner("out.pte"), sound, processor.tokenizer.eos_token_id)]
    assert [(round(a, 2), round(b, 2), processor.decode(words)) for a, b, words in actual] == [
        (
            round(float(one["start"]), 2),
            round(float(one["end"]), 2),
            processor.decode(one["tokens"]),
        )
        for one in expected
    ]
    assert (
        len(actual) > 8
        and actual[-1][1] > 65
        and "Friday" in processor.decode(sum((one[2] for one in actual), []))
    )


def test_an_image_gets_the_scores_of_transformers():
    name, texts = "google/siglip-base-patch16-224", ["a photo of a dahlia", "a temple", "a cat"]
    image = pytest.importorskip("sklearn.datasets").load_sample_image("flower.jpg")
    scores = example("label.py", name)["scores"]("out.pte", name, image, texts)
    processor = transformers.AutoProcessor.from_pretrained(name)
    given = processor(images=image, text=texts, padding="max_length", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**given).logits_per_image[0].sigmoid()
    torch.testing.assert_close(scores, expected, rtol=1e-3, atol=0)
    assert scores[0] > 100 * scores[1:].max()


def test_a_chats_tokens_are_those_of_its_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = ("--logits", "last", "--max_seq_len", "256", "--no-verify")
    chat = example("chat.py", name, *flags)["Chat"]("out.pte", name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    runner, fed, resets = chat.runner, [], []

    class Recording:
        def reset(self):
            runner.reset()
            resets.append(len(chat.messages))
            fed.clear()

        def generate(self, prompt, config, take):
            pieces, counts = [], []
            runner.generate(
                prompt, config, pieces.append, lambda s: counts.append(s.num_prompt_tokens)
            )
            assert counts == [len(tokens := chat.tokenizer.encode(prompt))]
            fed.append(tokens)
            fed.append(chat.tokenizer.convert_tokens_to_ids(pieces[:-1]))
            list(map(take, pieces))

    chat.runner = Recording()
    # The first answer ends by itself, and the second is cut off.
    for question, most in (
        ("What is the capital of France?", 60),
        ("And of Italy?", 3),
        ("Repeat this text: 😀🎉 日本語", 20),
        ("Again, please: 😀🎉 日本語", 1),
        ("Why?", 9),
    ):
        answer = chat.ask(question, most)
        prompt = chat.tokenizer.apply_chat_template(chat.messages[:-1], add_generation_prompt=True)
        assert sum(fed[:-1], []) == prompt["input_ids"]
        tokens = model.generate(
            torch.tensor([prompt["input_ids"]]), do_sample=False, max_new_tokens=most
        )
        expected = chat.tokenizer.decode(
            tokens[0, len(prompt["input_ids"]) :], skip_special_tokens=True
        )
        assert answer == expected
    assert "Paris" in chat.messages[1]["content"] and "🎉" in chat.messages[5]["content"]
    # The cache is kept, until the third answer ends inside a character.
    assert resets == [0, 6]
