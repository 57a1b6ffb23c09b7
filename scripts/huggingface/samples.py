"""Reads --samples for a hub model, and prepares them as the model's own processor does."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.workload import split
from unclone.backends.runtime.samples import evaluate_size, size_ranges, user_inputs
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.files import read_start
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.classes import class_numbers
from unclone.scripts.wording import cause

# Of more files or lines, this many are picked. More would take longer and change little.
_MOST = 256
# With a folder for each class, more are picked, which only measure the accuracy.
_MOST_LABELLED = 1024
# What lies among samples to describe them. Any other file is read, or stops the run.
_NOTES = frozenset(".csv .db .ini .json .jsonl .md .tsv .txt .xml .yaml .yml".split())
_NOTE_NAMES = ("LICENSE", "README")

# The samples that calibrate, and those that measure.
Parts = tuple[Sequence[Any], Sequence[Any]]


@dataclass
class Sampling:
    """What a kind is told when it is asked for samples."""

    # In float32.
    model: Any
    # Gives a hash of that model.
    fingerprint: Callable[[], str]
    programs: dict[str, ExportedProgram]
    settings: Quantization
    progress: Callable[[str], None]
    # What `by_class` has found: the class of each held-out sample, or why there is none.
    labels: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.model.config.name_or_path

    def shape(self, method: str) -> list[int | None]:
        """That of the method's first input, with None for a dynamic size."""
        sizes = user_inputs(self.programs[method])[0].shape
        return [size if isinstance(size, int) else None for size in sizes]

    def lengths(self, method: str) -> tuple[int, int]:
        """The least and the largest last size of the method's first input."""
        program = self.programs[method]
        size, ranges = user_inputs(program)[0].shape[-1], size_ranges(program)
        least, most = ({symbol: own[end] for symbol, own in ranges.items()} for end in (0, 2))
        return evaluate_size(size, least), evaluate_size(size, most)

    def in_a_batch(self, method: str, text: dict[str, Tensor]) -> dict[str, Tensor]:
        """One text, repeated if the method takes a fixed number of them."""
        return {name: one.repeat(self.shape(method)[0] or 1, 1) for name, one in text.items()}

    def split(self, found: Sequence[Any]) -> Parts:
        return split(found) if self.settings.is_asked else ((), found)

    def by_class(
        self, path: Path, kind: str, classifies: bool, read: Callable[[int], list[list[Any]]]
    ) -> Parts:
        """`read` takes the most files to pick from the folder, and gives the samples of each."""
        places = [file.relative_to(path).parts for file in _listed(path, kind)]
        is_sorted = classifies and min(map(len, places)) > 1
        numbers = class_numbers({one[0] for one in places}, self.model.config) if is_sorted else {}
        if isinstance(numbers, str) or not numbers:
            self.notes += [numbers] if isinstance(numbers, str) else []
            return self.split([sample for own in read(_MOST) for sample in own])
        files = list(zip(_picked(places, _MOST_LABELLED), read(_MOST_LABELLED), strict=True))
        fitted = len(self.split(files[:_MOST])[0])
        self.labels += [numbers[place[0]] for place, own in files[fitted:] for _ in own]
        calibration, held_out = (
            [sample for _, own in part for sample in own]
            for part in (files[:fitted], files[fitted:])
        )
        return calibration, held_out


def _picked(items: list[Any], most: int = _MOST) -> list[Any]:
    """In a fixed random order, since a folder may be sorted by class."""
    return random.Random(0).sample(items, min(len(items), most))


def _needed(found: Any, what: str, name: str) -> Any:
    if found is None:
        raise UncloneError(f"Samples need the model's {what}, and {name} has none.")
    return found


def _text(path: Path) -> str:
    read_start(path, "a text file in UTF-8")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise _not_utf8(path) from None
    # UTF-16 without a byte order mark decodes too, with a zero beside each letter.
    if "\0" in text:
        raise _not_utf8(path)
    if not text.strip():
        raise UncloneError(f"{path} has only white space. Give a text file.")
    # Files that were joined keep their byte order marks.
    return text.replace("\ufeff", "").strip()


def _not_utf8(path: Path) -> UncloneError:
    return UncloneError(f"{path} is not text in UTF-8, which this model needs. Save it as that.")


def texts(path: Path, name: str, length: int) -> list[Tensor]:
    """One long text, cut into at least four pieces of at most `length` tokens."""
    tokenizer = _needed(library.tokenizer(name), "tokenizer", name)
    start = [t for t in tokenizer("")["input_ids"] if t == tokenizer.bos_token_id]
    tokens = tokenizer(_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < 8:
        raise UncloneError(f"{path} has only {len(tokens)} tokens. Give some pages of text.")
    step = min(length - len(start), len(tokens) // 4)
    pieces = (tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step))
    return _picked([torch.tensor([start + piece]) for piece in pieces])


def lines(path: Path, name: str, least: int, most: int) -> list[dict[str, Tensor]]:
    """Each line is a sample. A tab separates a pair of texts."""
    tokenizer = _needed(library.tokenizer(name), "tokenizer", name)
    padding = "max_length" if least == most else False
    # A line that came twice could both calibrate and measure.
    different = dict.fromkeys(line.strip() for line in _text(path).split("\n"))
    found = [line.split("\t", 1) for line in different if line]
    settings = {"truncation": True, "max_length": most, "padding": padding, "return_tensors": "pt"}
    return [tokenizer(*parts, return_token_type_ids=True, **settings) for parts in _picked(found)]


def captions(folder: Path, name: str, length: int) -> list[dict[str, Tensor]]:
    """The lines of the text files that lie among a folder's images, each padded to `length`."""
    if not (files := _text_files(folder)):
        raise UncloneError(f"{folder} has no .txt file. Add one, with a text on each line.")
    found = _picked([one for file in files for one in lines(file, name, length, length)])
    # SigLIP's tokenizer gives no mask, since that model attends to its padding.
    everything = {"attention_mask": torch.ones(1, length, dtype=torch.int64)}
    names = ("input_ids", "attention_mask")
    return [{key: (everything | dict(one))[key] for key in names} for one in found]


def _text_files(folder: Path) -> list[Path]:
    return [one for one in _walk(folder, set()) if one.suffix.lower() == ".txt"]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All files but the hidden ones, such as macOS's `._a.png`. Links are followed, once."""
    seen.add(folder.resolve())
    try:
        entries = sorted(one for one in folder.iterdir() if not one.name.startswith("."))
    except OSError as error:
        raise UncloneError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if not entry.is_dir() and not entry.is_file():
            raise UncloneError(f"{entry} is a broken link, or not a plain file. Remove it.")
        if entry.resolve() in seen:
            continue
        seen.add(entry.resolve())
        yield from _walk(entry, seen) if entry.is_dir() else [entry]


def _listed(path: Path, kind: str) -> list[Path]:
    if not path.is_dir():
        raise UncloneError(f"{path} is not a folder. This model needs a folder of {kind} files.")
    files = [
        one
        for one in _walk(path, set())
        if one.suffix.lower() not in _NOTES and one.name not in _NOTE_NAMES
    ]
    if not files:
        raise UncloneError(f"{path} has no samples. This model needs a folder of {kind} files.")
    return files


def _files(path: Path, kind: str, read: Callable[[Path], Any], most: int) -> list[Any]:
    found = []
    for file in _picked(_listed(path, kind), most):
        read_start(file, f"{kind} files")
        try:
            found.append(read(file))
        except Exception as error:
            raise UncloneError(
                f"Cannot use the sample {file}: {cause(error)} Convert it to a usual {kind} "
                "format, or move it out of the folder."
            ) from error
    return found


def _image(file: Path, mode: str) -> Any:
    import pillow_heif
    from PIL import Image, ImageOps

    pillow_heif.register_heif_opener()
    # Given a path, Pillow scrambles a grey TIFF that is stored on its side.
    with file.open("rb") as stream, Image.open(stream) as opened:
        image = ImageOps.exif_transpose(opened)
    # Pillow converts a grey image of over 8 bits by clipping it at 255.
    if image.mode in ("I", "F"):
        raise ValueError("it has 32-bit or signed pixels, and does not say which is white")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert(mode)


def photographs(path: Path, most: int) -> list[Any]:
    """As Pillow's images, for a processor that takes them together with a text."""
    return _files(path, "image", lambda file: _image(file, "RGB"), most)


def questions(folder: Path) -> list[str]:
    """The lines of the text files that lie among a folder's images."""
    lines = (line for file in _text_files(folder) for line in _text(file).split("\n"))
    return _picked([*filter(None, map(str.strip, lines))])


def images(path: Path, name: str, shape: Sequence[int | None], most: int = _MOST) -> list[Tensor]:
    """`shape` is that of the file's input, with None for a dynamic size."""
    prepare = _needed(library.image_processor(name), "image processor", name)

    def read(file: Path) -> Tensor:
        image = _image(file, "RGB" if shape[1] == 3 else "L")
        pixels = prepare(image, return_tensors="pt")["pixel_values"].float()
        # With --image_size, the file takes another size than the processor gives.
        size = [fixed or own for fixed, own in zip(shape[2:], pixels.shape[2:], strict=True)]
        return torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)

    return _files(path, "image", read, most)


def sounds(path: Path, name: str, key: str, most: int = _MOST) -> list[Tensor]:
    """What the feature extractor gives under `key`, for each sound file."""
    import soundfile
    from scipy import signal

    prepare = _needed(library.feature_extractor(name), "feature extractor", name)

    def read(file: Path) -> Tensor:
        channels, rate = soundfile.read(file, always_2d=True)
        if not channels.size:
            raise ValueError("it holds no sound")
        if not np.isfinite(channels).all():
            raise ValueError("it has NaN or infinity")
        wave = signal.resample_poly(channels.mean(1), prepare.sampling_rate, rate)
        return library.features(prepare, wave.astype(np.float32))[key]

    return _files(path, "sound", read, most)
