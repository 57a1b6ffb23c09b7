"""`unclone inspect`: the instructions, bytes copied and arena of any .pte."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from unclone.backends import pte
from unclone.backends.pte.stats import MethodStats, inspect_pte, list_instructions
from unclone.scripts.display import tables
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import read_pte
from unclone.scripts.wording import size


def run(options: Namespace, terminal: Terminal) -> int:
    path = Path(options.file)
    buffer = read_pte(path)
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
