"""`unclone adapter`: one more adapter for a .pte that was lowered with --adapter."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from unclone.backends.pte import read_program
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import read_pte, require_writable, write_all
from unclone.scripts.models.sources import hub_name


def run(options: Namespace, terminal: Terminal) -> int:
    path, name = Path(options.file), options.adapter and hub_name(options.adapter)
    require_writable([options.output], path)
    program = read_program(read_pte(path))
    with terminal.working():
        terminal.step("reading the adapter")
        from unclone.scripts.huggingface import adapter_slots

        content = adapter_slots.data_file(program, name)
    write_all({options.output: content})
    terminal.show(f"Wrote {options.output}")
    return 0
