"""`unclone profile`: where a .pte, or a model once it is lowered, spends its time and memory."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unclone.backends import pte
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts import files
from unclone.scripts.commands import shared
from unclone.scripts.display import profiles
from unclone.scripts.display.terminal import Terminal

if TYPE_CHECKING:
    from unclone.backends.profiling.results import Profile


def run(options: Namespace, terminal: Terminal) -> int:
    measure = _of_file if options.model.endswith(".pte") else _of_model
    result, outputs = measure(options, terminal)
    files.write_all(outputs)
    if options.json:
        terminal.show(result.to_json().rstrip())
    else:
        terminal.show(*profiles.for_terminal(result, options.top))
    return 0


def _of_file(options: Namespace, terminal: Terminal) -> tuple[Profile, dict[str, bytes]]:
    if given := options.changed_model_options(options):
        raise UncloneError(f"{given[0]} applies to a MODEL, not to a finished .pte. Leave it out.")
    path = Path(options.model)
    buffer = files.read_pte(path)
    files.require_writable([options.html], path)
    if options.data:
        files.read_start(Path(options.data), "a .ptd file")
    methods = _chosen(pte.read_program(buffer), options)
    with terminal.working(), files.naming_if_damaged(path):
        terminal.step("importing torch and ExecuTorch")
        from unclone.backends.profiling.measure import invented_inputs, profile
        from unclone.scripts.display.page import render_profile

        inputs = _given_inputs(options, methods) or {m.name: invented_inputs(m) for m in methods}
        terminal.step(f"profiling {path}")
        try:
            result = profile(buffer, inputs, options.data and str(Path(options.data).resolve()))
        except UncloneError as error:
            raise UncloneError(
                f"{error} Give real inputs with --inputs, or its .ptd file with --data."
            ) from error
    return result, {options.html: render_profile(path.name, result)} if options.html else {}


def _of_model(options: Namespace, terminal: Terminal) -> tuple[Profile, dict[str, bytes]]:
    if options.data:
        raise UncloneError("--data applies to a finished .pte, not to a MODEL. Leave it out.")
    model = shared.load(options, terminal, None)
    with terminal.working():
        from unclone.backends.profiling.measure import profile
        from unclone.scripts.comparison import example_inputs

        lowered, model = shared.lower(options, terminal, model, verified=False)
        methods = _chosen(pte.read_program(lowered.buffer), options)
        examples = example_inputs(model)
        terminal.step("profiling")
        inputs = _given_inputs(options, methods) or {m.name: examples[m.name] for m in methods}
        result = profile(lowered, inputs)
        stock = shared.lower_with_stock(options, terminal, model) if options.html else None
        if stock:
            stock.our_profile = result
        return result, shared.reports(options, lowered, stock)


def _chosen(program: pte.Program, options: Namespace) -> list[pte.Method]:
    working = {name: method for name, method in program.methods.items() if method.instructions}
    if not working:
        raise UncloneError("The program has no instructions, so there is nothing to profile.")
    if options.method is None:
        return list(working.values())
    if options.method not in working:
        raise UncloneError(f"No method {options.method!r} to profile. It has {', '.join(working)}.")
    return [working[options.method]]


def _given_inputs(options: Namespace, methods: list[pte.Method]) -> dict[str, Any]:
    if options.inputs is None:
        return {}
    import torch

    if len(methods) > 1:
        raise UncloneError("The program has several methods. Say with --method whose --inputs are.")
    given = files.read_tensors(Path(options.inputs), "a tuple of inputs")
    (method,), flat = methods, [given] if isinstance(given, torch.Tensor) else given
    if not isinstance(flat, (tuple, list)) or len(flat) != len(method.inputs):
        raise UncloneError(
            f"{options.inputs} must hold a tuple of {len(method.inputs)}, one for each input of "
            f"{method.name}. `unclone inspect` lists them."
        )
    return {method.name: flat}
