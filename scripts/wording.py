"""Numbers, paths and errors as the tables, the messages and the page write them."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Callable

from unclone.fx_passes.core.errors import first_line

_LONGEST_CAUSE = 300
_PACKAGES = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.{1 if count >= 10 * scale else 2}f} {unit}"
    return f"{count:,.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds >= 0.01 else 3}f} ms"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def printable(text: str) -> str:
    """`text` without control characters, which a name could use to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def cause(error: BaseException) -> str:
    """An exception in one line."""
    first = first_line(error).strip() if str(error).strip() else ""
    if len(first) > _LONGEST_CAUSE:
        first = first[:_LONGEST_CAUSE] + " ..."
    return f"{type(error).__name__}: {first}".rstrip(": ").rstrip(".") + "."


def innermost_line(error: BaseException, counts: Callable[[str], bool]) -> str:
    """The last `path:line` that the error passed through, of the files that count. Or ""."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if counts(one.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def short_source(source: str) -> str:
    """A `path:line` from the package's root, or from the current folder."""
    return _PACKAGES.split(source)[-1].removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def package_of(source: str | None) -> str:
    """The installed package that holds `path:line`, or "" for the user's own code."""
    *folders, inside = _PACKAGES.split(source or "")
    return re.split(r"[/\\.]", inside)[0] if folders else ""


def source_text(source: str | None) -> str:
    """The code at `path:line`, if that Python file is on this computer."""
    path, _, line = (source or "").rpartition(":")
    if not path.endswith(".py") or not line.isdecimal() or not os.path.isfile(path):
        return ""
    return linecache.getline(path, int(line)).strip()
