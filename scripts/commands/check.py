"""`unclone check`: the faults that a .pte alone shows."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import naming_if_damaged, read_pte
from unclone.scripts.wording import plural


def run(options: Namespace, terminal: Terminal) -> int:
    path = Path(options.file)
    buffer = read_pte(path)
    with terminal.working(), naming_if_damaged(path):
        terminal.step(f"checking {path}")
        from unclone.backends import checker

        findings = checker.check(buffer)
    if not findings:
        terminal.show(f"{path}: no problems found.")
        return 0
    terminal.show(*map(str, findings))
    terminal.show(f"{path}: {plural(len(findings), 'problem')} found. Its results may be wrong.")
    return 1
