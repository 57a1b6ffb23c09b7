"""`unclone lower`: export a model, lower it, verify it and write it."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from unclone.backends.budget import Budget
from unclone.backends.pte import read_program
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.commands import shared
from unclone.scripts.display import decisions, losses, methods, tables
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import write_all
from unclone.scripts.huggingface.options import GENERATION
from unclone.scripts.wording import plural

if TYPE_CHECKING:
    from unclone.backends import Lowered
    from unclone.scripts.models.loading import Model

_MOST_LAYERS = 5


def run(options: Namespace, terminal: Terminal) -> int:
    model = shared.load(options, terminal, options.output, verified=not options.no_verify)
    with terminal.working():
        lowered, model = shared.lower(options, terminal, model, verified=not options.no_verify)
        _require_budget(options, lowered)
        data, paths = _adapters(options, lowered), shared.adapter_files(options, options.output)
        findings = _compare_with_transformers(terminal, model, lowered, data)
        needs_stock = options.compare or options.html
        stock = shared.lower_with_stock(options, terminal, model) if needs_stock else None
        outputs = {options.output: lowered.buffer, **shared.reports(options, lowered, stock)}
        outputs |= zip(paths, data.values(), strict=True)
    # Write ours first: stock's program has not been checked, and running it may crash the process.
    write_all(outputs)

    if stock and options.compare:
        from unclone.scripts.comparison import measure_both, time_both

        with terminal.working():
            terminal.step("timing both programs")
            time_both(stock, lowered, model)
            terminal.step("measuring their memory")
            measure_both(stock, lowered, model, with_profile=bool(options.html))
        if options.html:
            write_all({options.html: shared.page(options, lowered, stock)})

    terminal.show(*methods.described(lowered, model), "")
    stats = lowered.report.stats
    rows = tables.before_and_after(stats, stock) if stock else tables.figures(stats, "unclone")
    terminal.show(tables.table(rows), "", *(stock.problems if stock else ()))
    for part in tables.tiling(lowered.report):
        terminal.show(part if isinstance(part, str) else tables.table(part, (0, 1, 4, 5)), "")
    terminal.show(*tables.faster_convolutions(lowered.report))
    terminal.show(decisions.summary(lowered.report), *tables.donations(lowered.report))
    # Lowering has already warned of state that methods share.
    terminal.show(*(r.message for r in lowered.report.requirements if r.kind != "shared_arenas"))
    if model.hub and model.hub.kind.task == GENERATION and not options.logits:
        terminal.show(*_advice_on_logits(lowered))
    terminal.show(*_verdict(lowered, model), *findings)
    if loss := lowered.report.loss:
        terminal.show(*losses.summary(loss))
        if rows := losses.layer_rows(loss, _MOST_LAYERS):
            terminal.show("", tables.table(rows, (0, 1, 3)), "")
    terminal.show(f"Wrote {', '.join(outputs)}")
    return 0


def _adapters(options: Namespace, lowered: Lowered) -> dict[str, bytes]:
    """Each one's `.ptd` file."""
    if not options.adapter:
        return {}
    from unclone.scripts.huggingface.adapter_slots import data_file

    return {name: data_file(read_program(lowered.buffer), name) for name in options.adapter}


def _compare_with_transformers(
    terminal: Terminal, model: Model, lowered: Lowered, adapters: dict[str, bytes]
) -> list[str]:
    from unclone.backends import Runner

    if model.hub is None or model.expectation is None:
        return []
    terminal.step("comparing with the model's own library")
    lines = [] if adapters else model.expectation.check(Runner(lowered.runnable).run)
    for name, data in adapters.items():
        expected = (
            model.expectation.of_another(model.hub.with_adapter(name))
            if lines
            else model.expectation
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "adapter.ptd")).write_bytes(data)
            first, *others = expected.check(Runner(lowered.runnable, data_path=path).run)
        lines += [f"{name}: {first}", *(() if lines else others)]
    return lines


def _require_budget(options: Namespace, lowered: Lowered) -> None:
    budget = Budget(
        options.max_copies,
        options.max_copied_bytes,
        options.max_arena,
        options.max_delegate_copied_bytes,
        options.max_error,
    )
    if overrun := budget.overrun(lowered.report):
        raise UncloneError(f"Over budget, so nothing was written.\n{overrun}")


def _advice_on_logits(lowered: Lowered) -> list[str]:
    method = read_program(lowered.buffer).methods["forward"]
    logits = method.tensor(method.outputs[0])
    share = logits.nbytes / max(lowered.report.stats.arena, 1)
    text = f"The logits of all tokens are {share:.0%} of the arena. To generate, use --logits last."
    return [text] if logits.shape[1] > 1 and share >= 0.5 else []


def _verdict(lowered: Lowered, model: Model) -> list[str]:
    from unclone.fx_passes.core import quantization

    is_quantized = any(quantization.is_used_by(p.graph_module) for p in model.programs.values())
    unmeasured = ["To see what quantization lost, give --float-model and --samples."]
    advice = unmeasured if is_quantized and not lowered.report.loss else []
    if (result := lowered.verification) is None:
        return ["Not run against the original (--no-verify).", *advice]
    calls = plural(result.calls, "call")
    if not result.compared:
        without = f", without {' and '.join(result.not_run)}" if result.not_run else ""
        return [f"Ran {calls} on the runtime{without}.", *result.notes, *advice]
    error = f"largest error {result.largest_error:.1e}" if result.largest_error else "exactly"
    original = (
        "quantized program"
        if is_quantized
        else "original with rounded keys and values"
        if any(cache.rounded_for for cache in lowered.caches)
        else "float16 program"
        if lowered.report.loss and not (model.hub and model.hub.kind.options.dtype != "float16")
        else "original"
    )
    verdict = f"Matches the {original} over {calls} ({error})."
    if result.not_run:
        verdict = (
            f"{' and '.join(result.not_run)} cannot run on this machine, so the file was not run. "
            f"Its memory plan is proved, and without that backend the rewritten program matches "
            f"the {original} over {calls} ({error})."
        )
    return [verdict, *result.notes, *advice]
