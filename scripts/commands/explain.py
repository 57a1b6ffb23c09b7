"""`unclone explain`: the copies that remain, and why."""

from __future__ import annotations

from argparse import Namespace

from unclone.scripts.commands import shared
from unclone.scripts.display import decisions
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import write_all


def run(options: Namespace, terminal: Terminal) -> int:
    model = shared.load(options, terminal, None)
    with terminal.working():
        lowered, model = shared.lower(options, terminal, model, verified=False)
        stock = shared.lower_with_stock(options, terminal, model) if options.html else None
        outputs = shared.reports(options, lowered, stock)
    write_all(outputs)
    terminal.show(*decisions.explained(lowered.report, options.top, options.all))
    return 0
