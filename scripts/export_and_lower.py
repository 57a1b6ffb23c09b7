"""`unclone lower` and `unclone explain`: export a model, lower it, verify it and write it.

torch and ExecuTorch are imported only after the arguments and files have been checked.
"""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from unclone.fx_passes.errors import UncloneError
from unclone.scripts import tables
from unclone.scripts.files import require_writable, write_all
from unclone.scripts.hf_options import HuggingFaceOptions
from unclone.scripts.sources import parse_source
from unclone.scripts.terminal import Terminal
from unclone.scripts.wording import plural

if TYPE_CHECKING:
    from unclone.backends import Lowered
    from unclone.scripts.comparison import Comparison
    from unclone.scripts.loading import Model


def lower(options: Namespace, terminal: Terminal) -> int:
    model = _load(options, terminal, options.output)
    with terminal.working():
        lowered = _lower(options, terminal, model, verified=not options.no_verify)
        _require_budget(options, lowered)
        stock = _lower_stock(options, terminal, model) if options.compare or options.html else None
        outputs = {options.output: lowered.buffer, **_reports(options, lowered, stock)}
    # Before stock's program runs, since it has not been checked and may crash the process.
    write_all(outputs)

    if stock and options.compare:
        from unclone.scripts.comparison import time_both

        with terminal.working():
            terminal.step("timing both programs")
            time_both(stock, lowered, model)
        if options.html:
            write_all({options.html: _page(options, lowered, stock)})

    stats = lowered.report.stats
    rows = tables.before_and_after(stats, stock) if stock else tables.figures(stats, "unclone")
    terminal.show(tables.table(rows), "", *(stock.problems if stock else ()))
    terminal.show(tables.tally(lowered.report), *tables.donations(lowered.report))
    # Shared state has had its warning.
    terminal.show(*(r.message for r in lowered.report.requirements if r.kind != "shared_arenas"))
    terminal.show(*_verdict(lowered))
    terminal.show(f"Wrote {', '.join(outputs)}")
    return 0


def explain(options: Namespace, terminal: Terminal) -> int:
    model = _load(options, terminal, None)
    with terminal.working():
        lowered = _lower(options, terminal, model, verified=False)
        stock = _lower_stock(options, terminal, model) if options.html else None
        outputs = _reports(options, lowered, stock)
    write_all(outputs)
    terminal.show(*tables.remaining_copies(lowered.report, options.top))
    return 0


def _load(options: Namespace, terminal: Terminal, output: str | None) -> Model:
    source = parse_source(options.model)
    require_writable((output, options.report, options.html), source.path)
    flags = {field.name: getattr(options, field.name) for field in fields(HuggingFaceOptions)}
    given = [name for name, value in flags.items() if value is not None and value is not False]
    if given and source.kind != "hf":
        raise UncloneError(f"--{given[0]} applies only to hf: models. Leave it out.")

    with terminal.working():
        terminal.step("importing torch and ExecuTorch")
        # First, because it refuses a torch that does not fit ExecuTorch.
        from unclone.fx_passes import compat  # noqa: F401

        # isort: split
        from unclone.scripts.loading import load_model

        model = load_model(source, HuggingFaceOptions(**flags), terminal.step)
    for warning in model.warnings:
        terminal.warn(warning)
    return model


def _lower(options: Namespace, terminal: Terminal, model: Model, verified: bool) -> Lowered:
    from unclone.backends import lower as lower_program
    from unclone.backends.diagnosis import CannotVerify, lower_verified
    from unclone.backends.verify import Mismatch

    terminal.step("lowering")
    settings: dict[str, Any] = {
        "backend": options.backend,
        "donate": options.donate,
        "strict_donation": options.strict_donation,
        "exact": options.exact,
        "store_zero_state": options.store_zero_state,
        "in_place_kernels": not options.no_in_place_kernels,
        "keep_portable": options.keep_portable,
        "constant_methods": model.constant_methods,
        "progress": terminal.step,
    }
    if not verified:
        return lower_program(model.programs, **settings)
    try:
        return lower_verified(model.programs, module=model.module, **settings)
    except Mismatch as error:
        raise UncloneError(
            f"The lowered program does not match the original, so nothing was written. {error}"
        ) from error
    except CannotVerify as error:
        raise UncloneError(
            f"Cannot verify the lowered program, so nothing was written. {error} "
            "To write it unverified, pass --no-verify."
        ) from error


def _require_budget(options: Namespace, lowered: Lowered) -> None:
    from unclone.backends.budget import Budget

    budget = Budget(options.max_copies, options.max_copied_bytes, options.max_arena)
    if overrun := budget.overrun(lowered.report):
        raise UncloneError(f"Over budget, so nothing was written.\n{overrun}")


def _verdict(lowered: Lowered) -> list[str]:
    if (result := lowered.verification) is None:
        return ["Not run against the original (--no-verify)."]
    if not result.compared:
        return [f"Ran {plural(result.calls, 'call')} on the runtime.", *result.notes]
    error_size = f"largest error {result.largest_error:.1e}" if result.largest_error else "exactly"
    return [
        f"Matches the original over {plural(result.calls, 'call')} ({error_size}).",
        *result.notes,
    ]


def _lower_stock(options: Namespace, terminal: Terminal, model: Model) -> Comparison:
    from unclone.scripts.comparison import lower_with_stock

    terminal.step("lowering with stock ExecuTorch")
    return lower_with_stock(model, options.backend)


def _reports(options: Namespace, lowered: Lowered, stock: Comparison | None) -> dict[str, bytes]:
    outputs = {}
    if options.report:
        outputs[options.report] = lowered.report.to_json().encode()
    if options.html and stock:
        outputs[options.html] = _page(options, lowered, stock)
    return outputs


def _page(options: Namespace, lowered: Lowered, stock: Comparison) -> bytes:
    from unclone.scripts.page import render_page

    title = options.model if options.model.startswith("hf:") else os.path.basename(options.model)
    page = render_page(title, lowered.report, lowered.buffer, stock)
    return page.encode(errors="backslashreplace")
