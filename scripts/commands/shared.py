"""The steps that `lower` and `explain` share.

torch and ExecuTorch are imported only after the arguments and files have been checked.
"""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unclone.backends import registry
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.commands import quantizing
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import require_writable
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.sources import hub_name, parse_source

if TYPE_CHECKING:
    from unclone.backends import Lowered
    from unclone.scripts.comparison import Comparison
    from unclone.scripts.models.loading import Model

_FLAGS_THAT_LOWER_TAKES = """backend fallback processor donate strict_donation exact
    store_zero_state share_state allow_training keep_portable fit cache_dtype
    caller_cache""".split()


def adapter_files(options: Namespace, output: str | None) -> list[str]:
    """Where each --adapter is written."""
    names = (Path(one).absolute().name for one in options.adapter or ())
    return [f"{output.removesuffix('.pte')}.{name}.ptd" for name in names] if output else []


def load(
    options: Namespace, terminal: Terminal, output: str | None, verified: bool = False
) -> Model:
    source = parse_source(options.model)
    options.adapter = options.adapter and list(map(hub_name, options.adapter))
    outputs = output, options.report, options.html, *adapter_files(options, output)
    require_writable(outputs, source.path)
    if options.samples:
        require_writable(outputs, Path(options.samples), "the file of samples")
    if options.float_model:
        require_writable(outputs, parse_source(options.float_model).path, "the float model")
    flags = {field.name: getattr(options, field.name) for field in fields(HuggingFaceOptions)}
    hub_options = HuggingFaceOptions(**flags)
    if source.kind != "hf" and (given := hub_options.given()):
        raise UncloneError(f"--{given[0]} applies only to hf: models. Leave it out.")
    quantizing.check_flags(options, source)
    settings = quantizing.settings_of(options)
    is_quantized = settings.is_asked or bool(options.cache_dtype)

    with terminal.working():
        terminal.step("importing torch and ExecuTorch")
        # Import this first: it gives a clear error if torch's version does not fit ExecuTorch's.
        from unclone.fx_passes.core import compat  # noqa: F401

        # isort: split
        from unclone.scripts.models.loading import load_model

        registry.chosen(options.backend, options.fallback)[0].require_suitable(vars(options))
        settings.require_backend(options.backend)
        model = load_model(
            source, hub_options, terminal.step, verified, is_quantized, settings.rounds_linears
        )
        if model.hub:
            from unclone.backends.quantization.entry import with_experts_for

            # Verification runs these programs, and would gather gigabytes of weights for a prompt.
            model.programs = with_experts_for(options.backend, model.programs)
    if model.is_training and not options.allow_training:
        raise UncloneError(
            "The module is in training mode, and computes something else after `eval()`. Return "
            "module.eval(). If that is meant, pass --allow-training."
        )
    return model


def lower(
    options: Namespace, terminal: Terminal, model: Model, verified: bool
) -> tuple[Lowered, Model]:
    """The file, and the model as it was lowered: quantized, if the flags ask for that."""
    plainly = partial(_lower_as_it_is, options, terminal, verified)
    if quantizing.measures_loss(options):
        return quantizing.lower_and_measure(options, terminal, model, plainly)
    return plainly(model), model


def _lower_as_it_is(
    options: Namespace, terminal: Terminal, verified: bool, model: Model
) -> Lowered:
    from unclone.backends import lower as lower_program
    from unclone.backends.verify import Mismatch
    from unclone.backends.verify.diagnosis import CannotVerify, lower_verified

    terminal.step("lowering")
    may_roll = "rolling_cache" not in registry.named(options.backend).refuses
    rolls = bool(model.hub) and may_roll if options.rolling_cache is None else options.rolling_cache
    settings: dict[str, Any] = {
        **{name: getattr(options, name) for name in _FLAGS_THAT_LOWER_TAKES},
        "in_place_kernels": not options.no_in_place_kernels,
        "rolling_cache": rolls,
        "weight_growth": quantizing.settings_of(options).weight_growth(options.weight_growth),
        "constant_methods": model.constant_methods,
        "backend_config": model.backend_config,
        "max_data_size": options.max_data_size or model.max_data_size,
        "progress": terminal.step,
    }
    try:
        if not verified:
            return lower_program(model.methods, **settings)
        return lower_verified(
            model.methods,
            module=model.module,
            at_largest=not _meets_its_library_at_largest(model),
            **settings,
        )
    except Mismatch as error:
        raise UncloneError(
            f"The lowered program does not match the original, so nothing was written. {error}"
        ) from error
    except CannotVerify as error:
        raise UncloneError(
            f"Cannot verify the lowered program, so nothing was written. {error} "
            "To write it unverified, pass --no-verify."
        ) from error
    except UncloneError as error:
        if model.hub is None:
            raise
        raise model.hub.refusal(error) from error


def _meets_its_library_at_largest(model: Model) -> bool:
    """With one dynamic size, the longest input is the largest call."""
    from unclone.backends.runtime.samples import size_ranges

    if not (model.hub and model.expectation and model.expectation.whole):
        return False
    sizes = [size for program in model.programs.values() for size in size_ranges(program)]
    return model.hub.kind.tries_largest_call and len(sizes) == len(model.programs) == 1


def lower_with_stock(options: Namespace, terminal: Terminal, model: Model) -> Comparison:
    from unclone.scripts import comparison

    terminal.step("lowering with stock ExecuTorch")
    return comparison.lower_with_stock(model, options.backend, options.fallback)


def reports(options: Namespace, lowered: Lowered, stock: Comparison | None) -> dict[str, bytes]:
    outputs = {}
    if options.report:
        outputs[options.report] = lowered.report.to_json().encode()
    if options.html and stock:
        outputs[options.html] = page(options, lowered, stock)
    return outputs


def page(options: Namespace, lowered: Lowered, stock: Comparison) -> bytes:
    from unclone.scripts.display.page import render_page

    title = options.model if options.model.startswith("hf:") else os.path.basename(options.model)
    return render_page(title, lowered.report, lowered.buffer, stock)
