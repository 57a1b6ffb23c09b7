"""A file of samples as people save it gives what a clean one gives, or names its fault."""

import collections
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from parameterized import parameterized

from unclone.backends.quantization.settings import Quantization
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.files import read_tensors

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.version_independent

import soundfile  # noqa: E402
import tokenizers  # noqa: E402
from PIL import Image  # noqa: E402

from unclone.scripts.huggingface import samples  # noqa: E402
from unclone.scripts.huggingface.kinds.dual_encoders import DualEncoder  # noqa: E402
from unclone.scripts.huggingface.options import HuggingFaceOptions  # noqa: E402

# The manual's scripts read files too, and are copied into apps.
DOCS = Path(__file__).resolve().parents[2] / "docs"
read_image = runpy.run_path(str(DOCS / "label.py"))["read_image"]
read_sound = runpy.run_path(str(DOCS / "transcribe.py"))["read_sound"]

GREY = np.add.outer(np.arange(16) * 12, np.arange(24) * 3).astype(np.uint8)
DEEP = GREY.astype(np.uint16) * 257
WAVE = np.sin(np.arange(1600) / 9) / 2


@pytest.fixture(autouse=True)
def folder(unclone):
    Path("samples").mkdir()


def images(shape=(1, 3, 16, 24)):
    settings = {"do_resize": False, "do_normalize": False}
    transformers.ViTImageProcessor(**settings).save_pretrained("model")
    return samples.images(Path("samples"), "model", shape)


def sounds():
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("model")
    return samples.sounds(Path("samples"), "model", "input_values")


def save_grey(path):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(GREY).save(path)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(GREY)), {"exif": exif}


@parameterized.expand(
    [
        ("a.png", Image.fromarray(GREY), {}),
        ("deep.png", Image.fromarray(DEEP), {}),
        ("deep.TIF", Image.fromarray(DEEP.astype(">u2")), {}),
        ("a.tiff", Image.fromarray(GREY).convert("CMYK"), {}),
        ("a.gif", Image.fromarray(GREY), {}),
        ("a.heic", Image.fromarray(GREY).convert("RGB"), {"quality": -1}),
        ("no_ending", Image.fromarray(GREY).convert("RGBA"), {"format": "PNG"}),
        ("turned.png", *turned()),
        ("turned.tiff", *turned()),
    ]
)
def test_an_image_has_its_pixels(name, image, settings):
    if name.endswith("heic"):
        import pillow_heif

        pillow_heif.from_pillow(image).save(f"samples/{name}", **settings)
    else:
        image.save(f"samples/{name}", **settings)
    (found,) = images((1, 3, None, None))
    expected = torch.from_numpy(GREY).float().expand(1, 3, -1, -1)
    torch.testing.assert_close(found * 255, expected, rtol=0, atol=1.01)
    np.testing.assert_allclose(read_image(f"samples/{name}"), expected[0].permute(1, 2, 0), atol=1)


@parameterized.expand(
    [
        *((f"{kind}.wav", kind) for kind in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW")),
        ("a.flac", "PCM_24"),
        ("a.aiff", "PCM_16"),
    ]
)
def test_a_sound_has_its_wave(name, kind):
    soundfile.write(f"samples/{name}", np.stack([WAVE * 1.5, WAVE / 2], 1), 16_000, kind)
    (found,) = sounds()
    torch.testing.assert_close(found[0], torch.from_numpy(WAVE).float(), rtol=0, atol=0.02)
    torch.testing.assert_close(read_sound(f"samples/{name}"), found[0])


def test_links_are_followed_once_and_what_is_no_sample_is_left():
    for path in ("samples/a.png", "samples/deeper/b.png", "elsewhere/c.png", "samples/.git/d.png"):
        save_grey(path)
    for name in ("._a.png", ".DS_Store", "Thumbs.db", "labels.csv", "README"):
        Path("samples", name).write_bytes(b"\x00\x05\x16\x07")
    for name, target in (("linked", "../elsewhere"), ("again", "deeper"), ("round", ".")):
        Path("samples", name).symlink_to(target)
    assert len(images()) == 3


@parameterized.expand(
    [
        (images, "b.cr3", lambda path: path.write_text("raw"), "sample samples/b.cr3"),
        (images, "b.png", Path.touch, "b.png is empty"),
        (images, "b.png", lambda path: path.symlink_to("gone"), "b.png is a broken link"),
        (images, "b.tif", Image.fromarray(GREY.astype("f4")).save, "b.tif.*which is white"),
        (sounds, "b.m4a", lambda path: path.write_text("memo"), "sample samples/b.m4a"),
        (sounds, "b.wav", lambda path: soundfile.write(path, WAVE[:0], 8000), "no sound"),
        (sounds, "b.wav", lambda path: soundfile.write(path, [np.inf], 8000, "FLOAT"), "infinity"),
    ]
)
def test_a_file_that_cannot_be_used_is_named(read, name, save, cause):
    save(Path("samples", name))
    with pytest.raises(UncloneError, match=cause):
        read()


def lines(content):
    """Each character is a token, so none goes unseen."""
    vocabulary = {letter: number for number, letter in enumerate("?abcd")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?").save_pretrained(
        "model"
    )
    Path("lines.txt").write_bytes(content)
    found = samples.lines(Path("lines.txt"), "model", 1, 9)
    return sorted(one["input_ids"][0].tolist() for one in found)


@parameterized.expand(
    [
        "ab\ncd",
        "\ufeffab\r\ncd\r\n",
        "ab\rcd",
        "\ufeffab\n\ufeffcd",
        " ab\t\n\n\tcd \n",
        "ab\ncd\nab",
    ]
)
def test_lines_have_only_their_own_tokens(text):
    assert lines(text.encode()) == [[1, 2], [3, 4]]


@parameterized.expand(["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(encoding):
    with pytest.raises(UncloneError, match="not text in UTF-8"):
        lines(("ab" + "é" * (encoding == "cp1252")).encode(encoding))


@parameterized.expand([(8, 6, 2), (2, 6, 1), (1, 0, 1)])
def test_no_image_both_calibrates_and_measures_a_dual_encoder(count, fitted, measured):
    for number in range(count):
        Image.fromarray(GREY + number).save(f"samples/{number}.png")
    Path("samples/texts.TXT").write_text("\n".join(a + b for a in "abcd" for b in "ab"))
    images(), lines(b"ab")
    programs = {
        name: torch.export.export(torch.nn.Identity(), (torch.zeros(shape),))
        for name, shape in (("image_encoder", (1, 3, 16, 24)), ("text_encoder", (1, 2)))
    }
    model = torch.nn.Identity()
    model.config = transformers.PreTrainedConfig(name_or_path="model")
    sampling = samples.Sampling(model, str, programs, Quantization(qlinear="8w"), print)
    kind = DualEncoder(model, "", HuggingFaceOptions())
    calibration, held_out = kind.read_samples(Path("samples"), sampling)
    assert (len(calibration), len(held_out)) == (fitted, measured)
    for seen, unseen in itertools.product(calibration, held_out):
        assert not any(torch.equal(seen[key], unseen[key]) for key in ("pixel_values", "input_ids"))


def test_arrays_are_read_and_other_objects_named():
    torch.save([(np.arange(3.0), np.int64(7), np.ones(1, bool))], "arrays.pt")
    ((array, number, mask),) = read_tensors(Path("arrays.pt"), "samples")
    assert (array.tolist(), number, mask.tolist()) == ([0, 1, 2], 7, [True])
    torch.save([collections.UserDict()], "objects.pt")
    np.savez("arrays.npz", np.ones(3))
    for name, cause in (("objects.pt", "holds a collections.UserDict"), ("arrays.npz", "by NumPy")):
        with pytest.raises(UncloneError, match=cause):
            read_tensors(Path(name), "samples")
