"""The flags that quantize, on models of the user's own and on each kind of hub model."""

import json
import os
import shutil
import wave
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from parameterized import parameterized
from quantizable import Branches, correlated, seeded

from unclone.scripts.huggingface.classes import class_numbers

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

ROWS = correlated(8)
LOWER = ("-o", "out.pte", "--backend", "xnnpack", "--report", "report.json")


def loss():
    return json.loads(Path("report.json").read_text())["loss"]


def save_program(path="float.pt2", change=lambda model: None):
    change(model := seeded(Branches))
    torch.export.save(torch.export.export(model, ROWS[0]), path)
    torch.save(ROWS, "samples.pt")


class TestOwnModels:
    def test_faithfulness_and_loss_are_told_apart(self):
        save_program()
        flags = "--qlinear 8da4w --samples samples.pt --html page.html".split()
        out = self.unclone.succeeds("lower", "float.pt2", *LOWER, *flags)
        assert "Matches the quantized program" in out and "Matches the original" not in out
        for text in (out, Path("page.html").read_text()):
            assert f"signal to noise {loss()['figures']['snr_db']:.1f} dB" in text
            assert text.index("loud") < text.index("quiet") and "quantizable.py:" in text
            assert "mean little" not in text

    def test_over_the_budget_nothing_is_written(self):
        save_program()
        flags = "--qlinear 8da4w --max-error 1e-4 --samples samples.pt".split()
        message = self.unclone.fails("lower", "float.pt2", *LOWER, *flags)
        assert "over the budget of 0.0001" in message and "loud, 8da4w/32" in message

    def test_nor_is_it_on_the_word_of_one_sample(self):
        save_program()
        torch.save([(x.numpy(),) for (x,) in ROWS[:4]], "arrays.pt")
        flags = "--qlinear 8da4w --max-error 0.9 --samples arrays.pt".split()
        assert "measured on one sample" in self.unclone.fails("lower", "float.pt2", *LOWER, *flags)

    def test_a_model_that_is_quantized_already(self):
        from harness import in_four_bits

        save_program()
        save_program("small.pt2", in_four_bits)
        assert "give --float-model" in self.unclone.succeeds("lower", "small.pt2", *LOWER)
        out = self.unclone.succeeds("lower", "small.pt2", *LOWER, "--float-model", "float.pt2")
        assert "mean little" in out and loss()["layers"][0]["module"] == "loud"
        assert "quantized already" in self.unclone.fails(
            "lower", "small.pt2", *LOWER, "--qlinear=8w"
        )

    @parameterized.expand(
        [
            ("--samples samples.pt", "nothing is quantized"),
            ("--max-error 0.1", "nothing is quantized"),
            ("--max-error -1", "0 or more"),
            ("--keep-float loud", "no effect without"),
            ("--qlinear 8w --samples nowhere.pt", "do not exist"),
            ("--qlinear 8w --samples models.py", "Cannot read models.py"),
            ("--qlinear 8w --samples .", "is a folder"),
            ("--qlinear 8w --samples empty.pt", "Cannot use empty.pt. There are no samples"),
            ("--qlinear 8w --samples samples.pt --html samples.pt", "the file of samples"),
            ("--quantize int8 --uint8-image --pixel-std 0", "above 0"),
            ("--target-size 1KB", "smallest target size"),
        ]
    )
    def test_refused_by_name(self, flags, cause):
        save_program()
        torch.save([], "empty.pt")
        assert cause in self.unclone.fails("lower", "float.pt2", *LOWER, *flags.split())


def save_text(model):
    import tokenizers
    import transformers

    words = {f"w{number}": number for number in range(min(40, model.config.vocab_size))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w3"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")
    rows = torch.randint(3, len(words), (8, 9)).tolist()
    Path("samples").write_text("\n".join(" ".join(f"w{n}" for n in row) for row in rows))


def save_images(model):
    import transformers
    from PIL import Image

    transformers.ViTImageProcessor().save_pretrained("model")
    Path("samples").mkdir()
    for number in range(4):
        pixels = torch.randint(256, (9, 12, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(f"samples/{number}.png")


def save_sounds(model):
    import transformers

    if model.config.model_type == "whisper":
        frames = 2 * model.config.max_source_positions
        sizes = {"feature_size": model.config.num_mel_bins, "chunk_length": 1}
        extractor = transformers.WhisperFeatureExtractor(**sizes, sampling_rate=160 * frames)
    else:
        extractor = transformers.Wav2Vec2FeatureExtractor()
    extractor.save_pretrained("model")
    Path("samples").mkdir()
    for number in range(4):
        with wave.open(f"samples/{number}.wav", "wb") as file:
            file.setparams((2, 2, 8000, 0, "NONE", ""))
            file.writeframes(
                torch.randint(-9000, 9000, (900, 2), dtype=torch.int16).numpy().tobytes()
            )


SPEECH = "automatic-speech-recognition"
KINDS = {
    "decoder": ("gpt2", "text-generation", save_text, "--max_seq_len=16", "kl"),
    "encoder": ("bert", "feature-extraction", save_text, "--max_seq_len=16", "cosine"),
    "translator": ("t5", "text2text-generation", save_text, "--max_seq_len=12", "kl"),
    "transcriber": ("whisper", SPEECH, save_sounds, "--max_seq_len=8", "kl"),
    "audio": ("wav2vec2", SPEECH, save_sounds, "--max_seq_len=2000", "top1"),
    "image": ("vit", "image-classification", save_images, "", "top1"),
}
FLAGS = [
    "--qlinear=8da4w --qembedding=8w",
    "--qlinear=8da8w --qembedding=4w",
    "--target-size=SIZE",
    "--quantize=int8",
    "--qlinear=8w",
    "--dtype=float16",
]


def save_hub_model(kind):
    pytest.importorskip("transformers")
    from hub_cases import HubCase, build

    model_type, task, save_samples, *_ = KINDS[kind]
    model = build(HubCase(model_type, task), fewest_layers=True)
    if model.config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 1
    model.save_pretrained("model")
    save_samples(model)
    return model


LABELS = {0: "tabby, tabby cat", 1: "crane", 2: "crane, bird", 3: "fire engine", 4: "bird, fowl"}


@parameterized.expand(
    [
        (["Tabby_Cat", "fire-engine", "crane", "4"], [0, 3, 1, 4]),
        (["tabby", "bird"], "'bird' names 2 of"),
        (["tabby", "holidays"], "'holidays' names none of"),
        (["5"], "'5' names none of"),
    ]
)
def test_folders_name_classes(folders, expected):
    found = class_numbers(folders, SimpleNamespace(id2label=LABELS))
    assert expected in found if isinstance(expected, str) else [*found.values()] == expected


def test_so_do_imagenets_own():
    config = SimpleNamespace(id2label=dict.fromkeys(range(1000), ""))
    assert class_numbers(["n01443537"], config) == {"n01443537": 1}


@pytest.mark.long
class TestHubModels:
    def test_a_folder_for_each_class_gives_the_accuracy(self, monkeypatch):
        import transformers
        from PIL import Image

        save_hub_model("image")
        classify = transformers.pipeline("image-classification", "model")
        for number, image in enumerate(sorted(Path("samples").iterdir()) * 3):
            label = classify(Image.open(image), top_k=1)[0]["label"]
            (folder := Path("sorted", label)).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, folder / f"{number}.png")
        monkeypatch.setattr("unclone.scripts.huggingface.samples._MOST", 8)
        flags = "--task image-classification --samples sorted --quantize int8".split()
        out = self.unclone.succeeds("lower", "hf:model", *LOWER, *flags)
        assert (loss()["samples"], loss()["figures"]["float_accuracy"]) == (6, 1)
        assert "%, from 100.0%" in out and "Too few samples" in out

    # Each kind and each flag once. The other pairs take a quarter of an hour.
    @parameterized.expand(
        [
            (kind, flags)
            for row, kind in enumerate(
                ("transcriber", "encoder", "decoder", "image", "translator", "audio")
            )
            for column, flags in enumerate(FLAGS)
            if row == column or os.environ.get("UNCLONE_TEST_ALL")
        ]
    )
    def test_each_kind_with_each_flag(self, kind, flags):
        model = save_hub_model(kind)
        _, task, _, length, measure = KINDS[kind]
        float_size = 4 * sum(parameter.numel() for parameter in model.parameters())
        flags = flags.replace("SIZE", str(float_size + 100_000)).split()
        if kind in ("audio", "image"):
            flags = [flag for flag in flags if "qembedding" not in flag]
        flags += ["--uint8-image"] * (kind == "image" and "--quantize=int8" in flags)
        result = self.unclone(
            "lower",
            "hf:model",
            *LOWER,
            "--task",
            task,
            "--samples",
            "samples",
            *flags,
            *length.split(),
        )
        assert result.status == 0, result.err
        assert (loss()["measure"], loss()["source"]) == (measure, "given")
        figures = loss()["figures"]
        assert figures.get("kl", 0) < 0.1 and figures.get("snr_db", 99) > 10
        assert "not calibrated on" in result.out

    def test_a_language_model_writes_its_own_samples(self):
        save_hub_model("decoder")
        flags = "--max_seq_len 16 --logits last --qlinear 8da4w --qembedding 8w --compare".split()
        out = self.unclone.succeeds("lower", "hf:model", *LOWER, *flags)
        assert loss()["source"] == "generated" and 0 < loss()["error"] < 0.1
        assert "with the same rounded weights" in out and "perplexity" in out and "n/a" not in out

    def test_padding_is_no_loss(self):
        import transformers

        model = save_hub_model("translator")
        tokenizer = transformers.AutoTokenizer.from_pretrained("model")
        tokenizer.pad_token = f"w{model.config.pad_token_id}"
        tokenizer.save_pretrained("model")
        flags = "--qlinear=8w --samples samples --max_seq_len 24 --disable_dynamic_shapes".split()
        self.unclone.succeeds("lower", "hf:model", *LOWER, *flags, "--no-verify")
        assert 0 < loss()["error"] < 1e-3

    def test_a_language_model_that_cannot_write_is_refused(self, monkeypatch):
        def fail(*_, **__):
            raise ValueError("no sampling here")

        monkeypatch.setattr(type(save_hub_model("decoder")), "generate", fail)
        message = self.unclone.fails("lower", "hf:model", *LOWER, "--qlinear=8da4w")
        assert "no sampling here" in message and "--samples" in message

    @parameterized.expand(
        [
            ("decoder", b" \n", "only white space"),
            ("decoder", b"w4 w5", "only 2 tokens"),
            ("encoder", b"\xff\xfe\x00", "not text in UTF-8"),
            ("image", b"text", "not a folder"),
            ("image", "0.png", "Cannot use the sample bad/0.png"),
            ("audio", "0.wav", "Cannot use the sample bad/0.wav"),
            ("audio", "0.txt", "has no samples"),
        ]
    )
    def test_bad_samples(self, kind, content, cause):
        save_hub_model(kind)
        if isinstance(content, bytes):
            Path("bad").write_bytes(content)
        else:
            Path("bad").mkdir()
            Path("bad", content).write_text("damaged")
        flags = "--qlinear", "8w", "--samples", "bad", "--task", KINDS[kind][1]
        assert cause in self.unclone.fails(
            "lower", "hf:model", *LOWER, *flags, *KINDS[kind][3].split()
        )
