"""What the commands do for the flags that quantize a model or measure its loss."""

from __future__ import annotations

import mimetypes
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unclone.backends.budget import Budget
from unclone.backends.quantization.settings import NOISE, Quantization
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.display.terminal import Terminal
from unclone.scripts.files import read_tensors
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.sources import Source, parse_source

if TYPE_CHECKING:
    from unclone.backends import Lowered
    from unclone.backends.quantization.workload import Workload
    from unclone.scripts.models.loading import Model

# For each medium, the modules that read it, with their packages.
_READERS = {
    "image": {"PIL": "pillow", "pillow_heif": "pillow-heif"},
    "audio": {"soundfile": "soundfile", "scipy": "scipy"},
}
_FILES_LOOKED_AT = 100


def settings_of(options: Namespace) -> Quantization:
    # `flip_channels` has no flag: a hub model's processor says it.
    names = (one.name for one in fields(Quantization) if one.name != "flip_channels")
    return Quantization(**{name: getattr(options, name) for name in names})


def measures_loss(options: Namespace) -> bool:
    is_narrow = options.dtype == "float16" or options.cache_dtype or options.audio_seconds
    return bool(settings_of(options).is_asked or is_narrow or options.float_model)


def check_flags(options: Namespace, source: Source) -> None:
    """All that can be refused before the slow work."""
    settings = settings_of(options)
    for name in ("samples", "measure", "max_error"):
        if getattr(options, name, None) is not None and not measures_loss(options):
            raise UncloneError(
                f"--{name.replace('_', '-')} has no effect, since nothing is quantized. Add a flag "
                "such as --qlinear, or --float-model for a model that is quantized already."
            )
    if options.measure and source.kind == "hf":
        raise UncloneError("An hf: model has the measure of its task. Leave --measure out.")
    if options.samples is not None and not Path(options.samples).exists():
        raise UncloneError(f"The samples {options.samples} do not exist.")
    if options.samples is not None and source.kind == "hf":
        _require_readers(Path(options.samples))
    if options.float_model:
        if settings.is_asked or "hf" in (source.kind, parse_source(options.float_model).kind):
            raise UncloneError(
                "--float-model is for a model of your own that is quantized already. "
                "It goes with neither hf: nor a flag that quantizes."
            )


def _require_readers(samples: Path) -> None:
    """Going by the names of a folder's first files."""
    names = islice(samples.rglob("*"), _FILES_LOOKED_AT)
    media = {(mimetypes.guess_type(path.name)[0] or "").partition("/")[0] for path in names}
    for medium, packages in _READERS.items():
        missing = [package for module, package in packages.items() if not find_spec(module)]
        # A stray picture among sounds does not call for its readers.
        if missing and media & _READERS.keys() == {medium}:
            raise UncloneError(
                f"Samples of {medium} need the `hf` extra. Run: pip install {' '.join(missing)}"
            )


def lower_and_measure(
    options: Namespace, terminal: Terminal, model: Model, lower: Callable[[Model], Lowered]
) -> tuple[Lowered, Model]:
    """The file with its loss, and the model as it was lowered."""
    from unclone.backends.quantization.entry import quantize_and_lower
    from unclone.backends.quantization.loss import loss_of
    from unclone.scripts.models.loading import load_model

    settings, original = settings_of(options), model
    max_error = getattr(options, "max_error", None)
    if options.float_model:
        source = parse_source(options.float_model)
        original = load_model(source, HuggingFaceOptions(), terminal.step, verified=False)

    def workload() -> Workload:
        made = _workload(options, terminal, original, settings)
        Budget(error=max_error).require_evidence(made.source, len(made.held_out))
        return made

    if model.hub and model.expectation and options.cache_dtype:
        allowing = model.expectation.with_cache(model.hub.original, options.cache_dtype)
        model = replace(model, expectation=allowing)
    if not settings.is_asked:
        samples, lowered = workload(), lower(model)
        loss = loss_of(lowered, original.programs, model.programs, samples, terminal.step)
        return replace(lowered, report=replace(lowered.report, loss=loss)), model

    def holding(programs: dict[str, Any]) -> Model:
        return replace(model, programs=programs, module=None, expectation=None)

    if model.hub and settings.uint8_image:
        measured = model.hub.kind.pixel_statistics().items()
        # What the flags give comes first.
        unset = {name: value for name, value in measured if not getattr(settings, name)}
        settings = replace(settings, **unset)
    result = quantize_and_lower(
        model.programs,
        settings,
        workload,
        lambda ones: lower(holding(ones)),
        terminal.step,
        max_error,
        options.backend,
    )
    quantized = holding(result.programs)
    # Fixed ranges have no counterpart in transformers' forward.
    if model.hub and model.expectation and not result.is_static:
        terminal.step("running transformers' own forward with the rounded weights")
        quantized.expectation = model.expectation.with_rounded(
            model.hub.original, result.plan.weights
        )
    return result.lowered, quantized


def _workload(
    options: Namespace, terminal: Terminal, model: Model, settings: Quantization
) -> Workload:
    from unclone.backends.quantization.workload import of_programs

    terminal.step("preparing samples")
    path = None if options.samples is None else Path(options.samples)
    if model.hub and not (path and path.suffix == ".pt"):
        return model.hub.workload(model.programs, path, settings, terminal.step)
    if model.hub and options.dtype == "float16":
        raise UncloneError("With --dtype float16, give the samples as text, images or sounds.")
    samples = path and read_tensors(path, "a list of input tuples")
    measure = options.measure or NOISE
    try:
        return of_programs(model.programs, samples, measure, settings.is_asked, model.module)
    except UncloneError as error:
        if path is None:
            raise
        raise UncloneError(f"Cannot use {path}. {error}") from error
