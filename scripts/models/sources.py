"""Understands the MODEL argument, and finds what is wrong with it without importing torch."""

from __future__ import annotations

import importlib.util
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.files import read_start

_FORMS = "a .pt2 file, FILE.py:NAME, PACKAGE.MODULE:NAME or hf:ORG/MODEL"
_SAVE_IT = "Save the model with torch.export.save(torch.export.export(module, inputs), path)."


@dataclass(frozen=True)
class Source:
    kind: Literal["pt2", "file", "module", "hf"]
    # A path, a module's name or a hub name.
    location: str
    function: str = ""

    @property
    def path(self) -> Path | None:
        return Path(self.location) if self.kind in ("pt2", "file") else None


def parse_source(model: str) -> Source:
    if model.startswith("hf:"):
        return Source("hf", hub_name(model.removeprefix("hf:")))
    location, _, function = model.rpartition(":")
    if location.lower().endswith(".py") and function.isidentifier():
        read_start(Path(location), "the path of a Python file")
        return Source("file", location, function)
    if model.rstrip(":").lower().endswith(".py"):
        raise UncloneError(
            f"Name the function that builds the model: {model.rstrip(':')}:NAME. "
            "It returns (module, example_inputs) and optionally dynamic shapes."
        )
    path = Path(model)
    if re.fullmatch(r"\w+(\.\w+)*:\w+", model) and not path.exists():
        return Source("module", location, function)
    if _is_saved_model(path):
        raise UncloneError(f"{model} is a folder. For a Hugging Face model, write hf:{model}")
    _require_pt2(path)
    return Source("pt2", model)


def _is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in ("config.json", "adapter_config.json"))


def _refuse_gguf(path: Path) -> None:
    if path.is_file() and read_start(path, _FORMS).startswith(b"GGUF"):
        raise UncloneError(
            f"{path} is in llama.cpp's format, GGUF, which unclone does not read. Give the model "
            "that it was made from, as hf:ORG/MODEL, and --target-size for a file as small."
        )


def hub_name(name: str) -> str:
    """Of a model or an adapter: a folder, or what may be a name on the hub."""
    # The shell does not expand a tilde after the colon.
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if name and path.is_dir():
        if not _is_saved_model(path):
            for file in path.glob("*.gguf"):
                _refuse_gguf(file)
            raise UncloneError(f"{path} has no config.json. Give a folder made by save_pretrained.")
        name = str(path)
    elif path.is_file():
        _refuse_gguf(path)
        raise UncloneError(f"{path} is a file. Give the model's folder: hf:{path.parent}")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UncloneError(f"{name!r} is neither a folder nor a hub name such as hf:ORG/MODEL.")
    if importlib.util.find_spec("transformers") is None:
        raise UncloneError(
            "Hugging Face models need the `hf` extra. Run: pip install 'transformers>=5'"
        )
    return name


def _require_pt2(path: Path) -> None:
    for file in path.glob("*.gguf") if path.is_dir() else [path]:
        _refuse_gguf(file)
    start = read_start(path, _FORMS)
    if start[4:6] == b"ET":
        raise UncloneError(
            f"{path} is a .pte, which is already lowered. Give the .pt2 or the function that it "
            "came from, or look at it with `unclone inspect`."
        )
    if start[:1] == b"\x80" or start[8:10] == b'{"':
        raise UncloneError(f"{path} holds a state dict or checkpoint, not a program. {_SAVE_IT}")
    if not start.startswith(b"PK"):
        raise UncloneError(f"{path} is not a .pt2 file. {_SAVE_IT}")
    try:
        with zipfile.ZipFile(path) as archive:
            # With its end cut off, what is found may be an archive nested inside it.
            if min((entry.header_offset for entry in archive.infolist()), default=0):
                raise zipfile.BadZipFile
            names = archive.namelist()
            if not program_entries(names):
                raise UncloneError(f"{path} holds {_other_content(names)}. {_SAVE_IT}")
            # torch does not look at the checksums, and damaged weights would verify against
            # themselves. Archives saved without checksums hold zeros there.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile
    except UncloneError:
        raise
    except Exception:  # Damaged bytes make zipfile and its decompressors raise nearly anything.
        raise UncloneError(f"{path} is truncated or damaged. Save or copy it again.") from None


def program_entries(names: list[str]) -> list[str]:
    """The entries of a .pt2 archive that describe graphs."""
    pattern = r"(.*/)?(models/[^/]+|serialized_exported_program)\.json"
    return [name for name in names if re.fullmatch(pattern, name)]


def _other_content(names: list[str]) -> str:
    if any(name.endswith("constants.pkl") for name in names):
        return "a TorchScript module, not an exported program"
    if any(name.endswith("data.pkl") for name in names):
        return "a state dict or checkpoint, not a program"
    return "no exported program"
