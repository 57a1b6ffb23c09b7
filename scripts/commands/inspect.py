"""`unclone inspect`: the methods, kernels, instructions, copies and size of any .pte."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from unclone.backends import pte
from unclone.backends.pte.contents import Contents, contents_of
from unclone.backends.pte.signatures import Port, signature_of
from unclone.backends.pte.stats import MethodStats, inspect_pte, list_instructions
from unclone.scripts.display import tables
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import naming_if_damaged, read_pte
from unclone.scripts.wording import size

_LARGEST = 3


def run(options: Namespace, terminal: Terminal) -> int:
    path = Path(options.file)
    buffer = read_pte(path)
    with naming_if_damaged(path):
        stats = inspect_pte(buffer)
        program, contents = pte.read_program(buffer), contents_of(buffer)
        signatures = {name: signature_of(program, m) for name, m in program.methods.items()}
    if options.json:
        more = {
            "signatures": {n: asdict(s) for n, s in signatures.items()},
            "contents": asdict(contents),
        }
        terminal.show(json.dumps(asdict(stats) | more, indent=2))
        return 0
    terminal.show(tables.table(tables.figures(stats, path.name)), "", *tables.to_link(stats))
    constants = [["Constant method", "Value"]]
    for method in stats.methods:
        signature = signatures[method.name]
        if not method.instructions and not signature.inputs:
            constants.append([method.name, ", ".join(map(_port, signature.outputs))])
            continue
        arenas = " + ".join(size(arena) for arena in method.arenas.values()) or size(0)
        terminal.show("", f"{method.name}: arena {arenas}, at most {size(method.peak_live)} live")
        for label, ports in (("input", signature.inputs), ("output", signature.outputs)):
            terminal.show(*(f"  {label} {at}: {_port(port)}" for at, port in enumerate(ports)))
        if options.instructions:
            terminal.show("", tables.table(_instructions(buffer, method.name), (1, 2, 3, 5)))
        elif method.instructions:
            terminal.show("", tables.table(_operators(method), (0, 3)))
    if constants[1:]:
        terminal.show("", tables.table(constants, (0, 1)))
    terminal.show("", tables.table(_contents(contents), (0, 2)))
    return 0


def _port(port: Port) -> str:
    if port.value is not None:
        return repr(port.value)
    notes = {
        "at most": port.dynamic,
        "channels last": port.channels_last,
        "in the caller's memory": port.unplanned,
    }
    return ", ".join([port.type, *(note for note, applies in notes.items() if applies)])


def _contents(contents: Contents) -> list[list[str]]:
    rows = [["In the file", "Bytes", ""]]
    for part, total in sorted(contents.parts.items(), key=lambda entry: -entry[1]):
        entries = [entry for entry in contents.stored if entry.part == part]
        duplicates = [entry for entry in entries if entry.duplicate_of]
        wasted = sum(entry.bytes for entry in duplicates)
        rows.append([part, size(total), f"{size(wasted)} of it in duplicates" * bool(wasted)])
        for entry in dict.fromkeys([*entries[:_LARGEST], *duplicates[:_LARGEST]]):
            note = f"duplicate of {entry.duplicate_of}" if entry.duplicate_of else ""
            rows.append([f"  {entry.name}", size(entry.bytes), note])
    return rows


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
