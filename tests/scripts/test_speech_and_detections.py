"""Models whose results have a size that depends on data, through the command and the examples."""

import json
import runpy
import wave
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import instructions
from parameterized import parameterized
from tiny_tasks import detector, vits
from torchvision.models import detection

from unclone.backends import Runner, UncloneError
from unclone.scripts.cli import main
from unclone.scripts.exporting import export
from unclone.scripts.huggingface.kinds.speech import Voices

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.version_independent]

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_a_text_becomes_the_speech_of_transformers():
    model = vits(sampling_rate=1200, num_speakers=1)
    model.save_pretrained("voice")
    letters = {letter: at for at, letter in enumerate("_ abcdefghijklmnopqrstuvwxyz")}
    Path("vocab.json").write_text(json.dumps(letters))
    tokenizer = transformers.VitsTokenizer("vocab.json", "_", "_", phonemize=False)
    tokenizer.save_pretrained("voice")
    # It is compared with transformers below. Verifying would lower it again, with fixed draws.
    assert (
        main(["lower", "hf:voice", "-o", "out.pte", "--max-data-size", "400", "--no-verify"]) == 0
    )
    assert "convolution" not in instructions(Path("out.pte").read_bytes())

    script, runner = runpy.run_path(str(DOCS / "speak.py")), Runner("out.pte")
    model.noise_scale = model.noise_scale_duration = 0
    for text in ("a", "Hello there", "the quick brown fox jumps over the dog"):
        expected = model(**tokenizer(text, return_tensors="pt")).waveform[0]
        torch.testing.assert_close(script["speak"](runner, "voice", text, 0.0), expected)
    assert not torch.equal(*(script["speak"](runner, "voice", "ab")[:8] for _ in range(2)))
    with pytest.raises(UncloneError, match="a precondition of the file"):
        script["speak"](runner, "voice", "long " * 50)
    script["main"]("out.pte", "voice", "hello", "out.wav")
    with wave.open("out.wav") as sound:
        assert sound.getframerate() == 1200 and sound.getnframes() > 40


def test_the_speaker_stays_an_input():
    model, tokens = vits(num_speakers=3, speaker_embedding_size=4), torch.arange(5)[None]
    speak = export(Voices(model), (tokens, torch.tensor(1.0), torch.tensor([0]))).module()
    model.noise_scale = model.noise_scale_duration = 0
    for speaker in (0, 2):
        actual = speak(tokens, torch.tensor(0.0), torch.tensor([speaker]))
        torch.testing.assert_close(actual, model(tokens, speaker_id=speaker).waveform)


@parameterized.expand(
    [
        ("ssdlite", "ssdlite320_mobilenet_v3_large"),
        ("retinanet", "retinanet_resnet50_fpn"),
        ("faster_rcnn", "fasterrcnn_resnet50_fpn"),
    ]
)
def test_torchvisions_detector_finds_the_same_boxes(name, constructor):
    """With a tiny backbone."""
    datasets = pytest.importorskip("sklearn.datasets")
    model, script = detector(name), runpy.run_path(str(DOCS / "detect.py"))
    with mock.patch.object(detection, constructor, lambda weights: model):
        assert main(["lower", f"{DOCS / 'detect.py'}:{name}", "-o", "out.pte"]) == 0
    paths = [Path(datasets.__file__).parent / f"images/{one}.jpg" for one in ("china", "flower")]
    images, runner = list(map(script["read_image"], paths)), Runner("out.pte")
    # No score passes its threshold in the last.
    images.append(torch.tensor(model.transform.image_mean)[:, None, None].repeat(1, 480, 640))
    expected = [model([image])[0] for image in images]
    assert [len(found["boxes"]) > 3 for found in expected[:2]] == [True, True]
    assert not len(expected[2]["boxes"])
    actual = [script["detect"](runner, image) for image in images]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-2)
    script["main"]("out.pte", paths[0])


def test_a_detector_gives_the_boxes_of_its_processor(capfd):
    import tiny_libraries

    model, processor = tiny_libraries.detr()
    image = torch.randn(1, 3, 48, 48)
    best = model(image).logits.softmax(-1)[0, :, :-1].amax(1).sort().values
    threshold = float(best[:2].mean())
    flags = ["--threshold", str(threshold), "--image_size", "48"]
    assert main(["lower", f"hf:{tiny_libraries.FOLDER}", "-o", "out.pte", *flags]) == 0
    assert "Matches transformers" in capfd.readouterr().out
    sides = torch.tensor([[300, 500]])
    (expected,) = processor.post_process_object_detection(model(image), threshold, sides)
    assert len(expected["boxes"]) == 2
    names = "boxes", "scores", "labels"
    actual = dict(zip(names, Runner("out.pte")(image, sides), strict=True))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
