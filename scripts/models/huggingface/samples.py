"""Reads --samples for a hub model, and prepares them as the model's own processor does."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.files import read_start
from unclone.scripts.wording import cause

# Of more files or lines, this many are picked. More would take longer and change little.
_MOST = 256
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def _picked(items: list[Any]) -> list[Any]:
    """In a fixed random order, since a folder may be sorted by class."""
    return random.Random(0).sample(items, min(len(items), _MOST))


def processor(auto_class: str, name: str) -> Any:
    try:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UncloneError(
            f"Samples need the model's {auto_class.removeprefix('Auto')}, and {name} has none that "
            f"loads: {cause(error)}"
        ) from error


def _text(path: Path) -> str:
    read_start(path, "a text file in UTF-8")
    try:
        text = path.read_text("utf-8")
    except UnicodeDecodeError:
        raise UncloneError(f"{path} is not text in UTF-8, which this model needs.") from None
    if not text.strip():
        raise UncloneError(f"{path} has only white space. Give a text file.")
    return text


def _tokenizer(name: str) -> Any:
    tokenizer = processor("AutoTokenizer", name)
    # For a folder without a tokenizer's files, transformers makes one that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UncloneError(f"Samples of text need the model's tokenizer, and {name} has none.")
    return tokenizer


def texts(path: Path, name: str, length: int) -> list[Tensor]:
    """One long text, cut into at least four pieces of at most `length` tokens."""
    tokenizer = _tokenizer(name)
    start = [t for t in tokenizer("")["input_ids"] if t == tokenizer.bos_token_id]
    tokens = tokenizer(_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < 8:
        raise UncloneError(f"{path} has only {len(tokens)} tokens. Give some pages of text.")
    step = min(length - len(start), len(tokens) // 4)
    pieces = (tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step))
    return _picked([torch.tensor([start + piece]) for piece in pieces])


def lines(path: Path, name: str, least: int, most: int) -> list[dict[str, Tensor]]:
    """Each line is a sample. A tab separates a pair of texts."""
    tokenizer = _tokenizer(name)
    padding = "max_length" if least == most else False
    found = [line.split("\t", 1) for line in _text(path).splitlines() if line.strip()]
    settings = {"truncation": True, "max_length": most, "padding": padding, "return_tensors": "pt"}
    return [tokenizer(*parts, return_token_type_ids=True, **settings) for parts in _picked(found)]


def captions(folder: Path, name: str, length: int) -> list[dict[str, Tensor]]:
    """The lines of the text files that lie among a folder's images, each padded to `length`."""
    if not (files := sorted(folder.rglob("*.txt"))):
        raise UncloneError(f"{folder} has no .txt file. Add one, with a text on each line.")
    found = _picked([one for file in files for one in lines(file, name, length, length)])
    # SigLIP's tokenizer gives no mask, since that model attends to its padding.
    everything = {"attention_mask": torch.ones(1, length, dtype=torch.int64)}
    names = ("input_ids", "attention_mask")
    return [{key: (everything | dict(one))[key] for key in names} for one in found]


def _files(path: Path, endings: tuple[str, ...], read: Callable[[Path], Tensor]) -> list[Tensor]:
    wanted = f"a folder of {', '.join(endings)} files"
    if not path.is_dir():
        raise UncloneError(f"{path} is not a folder. This model needs {wanted}.")
    if not (files := sorted(one for one in path.rglob("*") if one.suffix.lower() in endings)):
        raise UncloneError(f"{path} has no samples. This model needs {wanted}.")
    found = []
    for file in _picked(files):
        try:
            found.append(read(file))
        except Exception as error:
            raise UncloneError(f"Cannot use the sample {file}: {cause(error)}") from error
    return found


def images(path: Path, name: str, shape: torch.Size) -> list[Tensor]:
    from PIL import Image, ImageOps

    prepare = processor("AutoImageProcessor", name)

    def read(file: Path) -> Tensor:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened).convert("RGB" if shape[1] == 3 else "L")
        pixels = prepare(image, return_tensors="pt")["pixel_values"].float()
        # With --image_size, the file takes another size than the processor gives.
        return torch.nn.functional.interpolate(pixels, shape[2:], mode="bilinear", antialias=True)

    return _files(path, _IMAGES, read)


def sounds(path: Path, name: str, key: str) -> list[Tensor]:
    """What the feature extractor gives under `key`, for each wav file."""
    from scipy import signal
    from scipy.io import wavfile

    prepare = processor("AutoFeatureExtractor", name)

    def read(file: Path) -> Tensor:
        rate, stored = wavfile.read(file)
        if not stored.size:
            raise ValueError("it holds no sound")
        wave = stored.reshape(len(stored), -1).mean(1)
        if stored.dtype.kind != "f":
            limits = np.iinfo(stored.dtype)
            half = (limits.max - limits.min + 1) / 2
            wave = (wave - limits.min - half) / half
        wave = signal.resample_poly(wave, prepare.sampling_rate, rate).astype(np.float32)
        return prepare(wave, sampling_rate=prepare.sampling_rate, return_tensors="pt")[key]

    return _files(path, (".wav",), read)
