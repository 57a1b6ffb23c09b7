"""Checks the command's files before the slow work, and writes its outputs all or none."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unclone.backends import pte
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.wording import cause


def read_start(path: Path, wanted: str) -> bytes:
    """The first bytes of an input file, which `wanted` describes in messages."""
    if path.is_dir():
        raise UncloneError(f"{path} is a folder. Give {wanted}.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        raise UncloneError(f"{path} does not exist. Give {wanted}.") from None
    except OSError as error:
        raise UncloneError(f"Cannot read {path}: {error.strerror}. Give {wanted}.") from None
    if not start:
        raise UncloneError(f"{path} is empty. Save or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise UncloneError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
    return start


def read_tensors(path: Path, content: str) -> Any:
    """Tensors and NumPy's arrays of numbers, in lists, tuples and dicts. It runs no code."""
    import numpy as np
    import torch

    wanted = f"{content}, saved with torch.save"
    read_start(path, wanted)
    if path.suffix.lower() in (".npy", ".npz"):
        raise UncloneError(f"{path} was saved by NumPy. Give {wanted}.")
    dtypes = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efdFD"]
    makers = [one.__reduce__()[0] for one in (np.zeros(0), np.float32(0))]
    of_numpy: list[Any] = [np.ndarray, np.dtype, *dtypes, *makers]
    try:
        with torch.serialization.safe_globals(of_numpy):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        foreign = re.search(r"GLOBAL ([\w.]+)", str(error))
        reason = f"it holds a {foreign[1]}, not only plain tensors." if foreign else cause(error)
        raise UncloneError(f"Cannot read {path}: {reason} Give {wanted}.") from error


def read_pte(path: Path) -> bytes:
    if read_start(path, "a .pte file").startswith(b"PK"):
        raise UncloneError(
            f"{path} is not a .pte but an archive, such as a .pt2. Lower it with `unclone lower`."
        )
    buffer = path.read_bytes()
    with naming_if_damaged(path):
        pte.read_program(buffer)
    return buffer


@contextmanager
def naming_if_damaged(path: Path) -> Iterator[None]:
    """Damage inside a delegate or a constant shows only when that part is read."""
    try:
        yield
    except pte.InvalidProgram as error:
        raise UncloneError(f"Cannot read {path}: {error}. Give a complete .pte file.") from error


def require_writable(
    outputs: Iterable[str | None], source: Path | None, called: str = "the model itself"
) -> None:
    """Refuse outputs that cannot be written, or that would overwrite `source` or each other."""
    taken = {source.resolve(): called} if source else {}
    for output in outputs:
        if output is None:
            continue
        path = Path(output)
        try:
            if not output or path.is_dir() or output.endswith(("/", os.sep)):
                raise _unwritable(output, "it is a folder", "Add a file name")
            if _is_stream(path):
                continue
            target = path.resolve()
            if target in taken:
                raise _unwritable(output, f"it is {taken[target]}")
            taken[target] = "named for two outputs"
            if not target.parent.is_dir():
                raise _unwritable(output, f"there is no folder {path.parent}", "Create it")
            if target.exists() and not os.access(target, os.W_OK):
                raise _unwritable(output, "it is read-only")
            probe = _beside(target)
            probe.touch(exist_ok=False)
            probe.unlink()
        except OSError as error:
            raise _unwritable(output, str(error.strerror)) from None


def write_all(contents: dict[str, bytes]) -> None:
    """Replace the files only once every one has been written in full beside its place."""
    staged: dict[str, Path] = {}
    output = ""
    try:
        for output, content in contents.items():
            if _is_stream(Path(output)):
                continue
            target = Path(output).resolve()
            staged[output] = _beside(target)
            with staged[output].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, staged[output])
        for output in contents.keys() - staged.keys():
            Path(output).write_bytes(contents[output])
        for output, temporary in staged.items():
            temporary.replace(Path(output).resolve())
    except OSError as error:
        raise _unwritable(output, str(error.strerror)) from None
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/null: it is written to, never replaced."""
    return path.exists() and not path.is_file()


def _beside(target: Path) -> Path:
    return target.with_name(f".unclone-{secrets.token_hex(6)}.tmp")


def _unwritable(output: str, reason: str, remedy: str = "Choose another path") -> UncloneError:
    return UncloneError(f"Cannot write {output or '.'}: {reason}. {remedy}.")
