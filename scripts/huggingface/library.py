"""What a model's own library puts before its forward, and raw input to give to that."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.wording import cause

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
ADAPTER = "adapter_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
# A tokenizer without a limit says 1e30.
_NO_LIMIT = 10**9

SHORT_TEXT = "A red Cat sits near the Café, and 12 green dogs run past."
_WORDS_FROM_THE_VOCABULARY = 24


def path_of(name: str, file: str) -> str | None:
    """None only for a file that the model does not have. A model made in memory has no name."""
    try:
        quietly: Any = {"_raise_exceptions_for_missing_entries": False}
        return transformers.utils.cached_file(name, file, **quietly) if name else None
    except OSError as error:
        raise UncloneError(f"Cannot tell whether {name} has {file}: {cause(error)}") from error


def settings(name: str, file: str) -> Any:
    """What one of the model's JSON files holds, or None if it has no such file."""
    try:
        return json.loads(Path(path).read_bytes()) if (path := path_of(name, file)) else None
    except ValueError as error:
        raise UncloneError(f"{file} of {name} is damaged: {cause(error)}") from error


def later_steps(config: Any) -> list[str]:
    """The modules that sentence-transformers runs after the model itself."""
    modules = settings(config.name_or_path, "modules.json") or []
    return [module["type"].rpartition(".")[2] for module in modules[1:]]


def base_of(name: str) -> str:
    """The model that this adapter was trained on, or `name` if it is no adapter."""
    if (adapter := settings(name, ADAPTER)) is None:
        return name
    if not (base := adapter.get("base_model_name_or_path")):
        raise UncloneError(f"{ADAPTER} of {name} names no base. Set base_model_name_or_path.")
    if any(path_of(name, file) for file in _WEIGHT_FILES):
        raise UncloneError(
            f"{name} holds both a whole model and an adapter. Put them into two folders."
        )
    return str(base)


def _holder(name: str, files: tuple[str, ...]) -> str | None:
    """The model, or else its base, if it has any of these files."""
    names = name, base_of(name)
    return next((one for one in names if any(path_of(one, file) for file in files)), None)


def _loaded(auto_class: str, name: str | None) -> Any:
    if name is None:
        return None
    try:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UncloneError(
            f"Cannot load the {auto_class.removeprefix('Auto')} of {name}, which says what the "
            f"model takes: {cause(error)}"
        ) from error


def tokenizer(name: str) -> Any:
    """None if the model has none. transformers would make one up, which knows no words."""
    return _loaded("AutoTokenizer", _holder(name, _TOKENIZER_FILES))


def image_processor(name: str) -> Any:
    """None if the model has none. timm describes it in the model's own configuration."""
    is_timms = "pretrained_cfg" in (settings(name, "config.json") or {})
    return _loaded("AutoImageProcessor", name if is_timms else _holder(name, _PROCESSOR_FILES))


def processor(name: str) -> Any:
    """Of images together with text. None if the model lacks either part."""
    holder = _holder(name, _PROCESSOR_FILES)
    return _loaded("AutoProcessor", holder and _holder(holder, _TOKENIZER_FILES))


def feature_extractor(name: str) -> Any:
    """None if the model has none."""
    return _loaded("AutoFeatureExtractor", _holder(name, _PROCESSOR_FILES))


def features(extractor: Any, sound: np.ndarray, **more: Any) -> dict[str, Any]:
    """For mono sound at the extractor's own rate."""
    rate = extractor.sampling_rate
    return dict(extractor(sound, sampling_rate=rate, return_tensors="pt", **more))


def most_tokens(tokenizer: Any) -> int | None:
    """Where the tokenizer cuts a text off."""
    is_limited = tokenizer is not None and tokenizer.model_max_length < _NO_LIMIT
    return int(tokenizer.model_max_length) if is_limited else None


def some_text(tokenizer: Any, tokens: int = 1) -> str:
    """More than so many tokens. It has words of the vocabulary, which may not be English."""
    picked = np.linspace(0, tokenizer.vocab_size - 1, _WORDS_FROM_THE_VOCABULARY).astype(int)
    words = tokenizer.decode(picked.tolist(), skip_special_tokens=True)
    passage = f"{SHORT_TEXT} {words} {words.upper()}"
    count = len(tokenizer(passage, add_special_tokens=False, verbose=False)["input_ids"])
    return " ".join([passage] * (tokens // max(count - 2, 1) + 1))


def some_image(height: int, width: int, channels: int = 3) -> Any:
    """Other waves in each channel, and some noise."""
    from PIL import Image

    rows, columns, colours = np.indices((height, width, 3))
    waves = np.sin(rows / (5 + 9 * colours)) * np.cos(columns / (23 - 7 * colours))
    pixels = 128 + 100 * waves + np.random.default_rng(0).uniform(-25, 25, waves.shape)
    return Image.fromarray(pixels.astype(np.uint8)).convert("L" if channels == 1 else "RGB")


def some_sound(samples: int) -> np.ndarray:
    """A tone that wavers and swells, and some noise."""
    times = np.arange(samples)
    tone = np.sin(times / 9 + 40 * np.sin(times / 700)) * np.sin(times / 1500)
    return (0.3 * tone + np.random.default_rng(0).normal(0, 0.02, samples)).astype(np.float32)
