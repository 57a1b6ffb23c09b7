"""This process's resident memory, as Linux reports it."""

from __future__ import annotations

import re
from pathlib import Path

_PROCESS = Path("/proc/self")


def is_available() -> bool:
    return (_PROCESS / "clear_refs").exists()


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", (_PROCESS / "status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def restart_peak() -> int:
    (_PROCESS / "clear_refs").write_text("5")
    return resident("VmRSS")


def mapped(path: Path) -> int:
    """How much of this file is in memory through a mapping."""
    name = re.escape(bytes(path.resolve()))
    sizes = re.findall(name + rb"\n(?:.*\n)*?Rss:\s+(\d+) kB", (_PROCESS / "smaps").read_bytes())
    return 1024 * sum(map(int, sizes))
