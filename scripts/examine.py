"""`unclone inspect` and `unclone check`: what can be told from any .pte file alone."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from unclone.backends import pte
from unclone.backends.stats import MethodStats, inspect_pte, list_instructions
from unclone.fx_passes.errors import UncloneError
from unclone.scripts import tables
from unclone.scripts.files import read_start
from unclone.scripts.terminal import Terminal
from unclone.scripts.wording import plural, size


def inspect(options: Namespace, terminal: Terminal) -> int:
    path = Path(options.file)
    buffer = _read_pte(path)
    stats = inspect_pte(buffer)
    if options.json:
        terminal.show(json.dumps(asdict(stats), indent=2))
        return 0
    terminal.show(tables.table(tables.figures(stats, path.name)))
    for method in stats.methods:
        if not method.instructions:
            continue
        arenas = " + ".join(size(arena) for arena in method.arenas.values()) or size(0)
        terminal.show("", f"{method.name}: arena {arenas}, at most {size(method.peak_live)} live")
        if options.instructions:
            terminal.show(tables.table(_instructions(buffer, method.name), (1, 2, 3, 5)))
        else:
            terminal.show(tables.table(_operators(method), (0, 3)))
    if idle := [method.name for method in stats.methods if not method.instructions]:
        terminal.show("", f"Methods with no instructions: {', '.join(idle)}")
    return 0


def check(options: Namespace, terminal: Terminal) -> int:
    path = Path(options.file)
    buffer = _read_pte(path)
    with terminal.working():
        terminal.step(f"checking {path}")
        from unclone.backends import checker

        findings = checker.check(buffer)
    if not findings:
        terminal.show(f"{path}: no problems found.")
        return 0
    terminal.show(*map(str, findings))
    terminal.show(f"{path}: {plural(len(findings), 'problem')} found. Its results may be wrong.")
    return 1


def _read_pte(path: Path) -> bytes:
    if read_start(path, "a .pte file").startswith(b"PK"):
        raise UncloneError(
            f"{path} is not a .pte but an archive, such as a .pt2. Lower it with `unclone lower`."
        )
    buffer = path.read_bytes()
    try:
        pte.read_program(buffer)
    except pte.InvalidProgram as error:
        raise UncloneError(f"Cannot read {path}: {error}. Give a complete .pte file.") from error
    return buffer


def _operators(method: MethodStats) -> list[list[str]]:
    by_bytes = sorted(method.operators.items(), key=lambda entry: -entry[1].bytes)
    return [["Operator", "Calls", "Bytes written", ""]] + [
        [name, f"{stats.count:,}", size(stats.bytes), "copy" if stats.is_copy else ""]
        for name, stats in by_bytes
    ]


def _instructions(buffer: bytes, method: str) -> list[list[str]]:
    return [["", "Operator", "Reads", "Writes", "Bytes written", ""]] + [
        [str(i.index), i.op, _types(i.inputs), _types(i.outputs), size(i.bytes), "copy" * i.is_copy]
        for i in list_instructions(buffer, method)
    ]


def _types(tensors: Iterable[pte.Tensor]) -> str:
    return " ".join(f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in tensors)
