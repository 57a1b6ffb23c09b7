"""Exports a Hugging Face model of any of the kinds that have a wrapper here."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram

from unclone.backends.runtime.keywords import NAMES_METHOD
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.programs import operator_namespaces
from unclone.scripts.huggingface import (
    audio,
    decoders,
    dual_encoders,
    images,
    kinds,
    sentences,
    speech,
    tasks,
    text_encoders,
    translators,
    whisper,
)
from unclone.scripts.huggingface.expectation import Expectation, expect
from unclone.scripts.huggingface.options import (
    IMAGES_AND_TEXTS,
    SENTENCES,
    SPEECH,
    HuggingFaceOptions,
)
from unclone.scripts.huggingface.trials import Generation, HubTrial
from unclone.scripts.huggingface.workloads import FloatModel
from unclone.scripts.huggingface.wrapping import (
    EXPORT_IT_YOURSELF,
    Exportable,
    Unsupported,
    Wrapped,
    sharing_weights,
)
from unclone.scripts.wording import cause

_GENERATION = ("logits", "max_prompt_len")
_FIXED_SIZES = "It exports with --disable_dynamic_shapes."


@dataclass
class HubModel:
    """What quantizing an exported hub model needs of it."""

    name: str
    options: HuggingFaceOptions
    task: str
    # As it was loaded: no wrapper has touched it.
    original: Any
    trial: HubTrial
    programs: list[ExportedProgram]
    # The same, before its window of sound was shortened.
    whole: Any

    def float_model(self) -> FloatModel:
        model = self.whole
        if model.dtype != torch.float32:
            model, _ = tasks.load(self.name, replace(self.options, dtype="float32"), {})
        return FloatModel(
            self.name, model, self.task, self.trial, self.programs[0], self.programs[-1]
        )

    def refusal(self) -> UncloneError | None:
        """What to say instead, if one of its operators cannot be lowered."""
        return kinds.refusal(self.original)

    def pixel_statistics(self) -> dict[str, Any]:
        has_images = (
            self.task == IMAGES_AND_TEXTS or self.original.main_input_name == "pixel_values"
        )
        return images.pixel_statistics(self.original.config) if has_images else {}


@dataclass
class Exported:
    programs: dict[str, ExportedProgram]
    constant_methods: dict[str, Any] | None
    backend_config: ExecutorchBackendConfig | None
    is_generator: bool
    model_type: str
    expectation: Expectation | None
    hub: HubModel
    preprocessing: dict[str, ExportedProgram]
    output_names: dict[str, tuple[str, ...]]


def export_model(
    name: str,
    options: HuggingFaceOptions | None = None,
    *,
    progress: Callable[[str], None] = lambda step: None,
    verified: bool = False,
    is_quantized: bool = False,
    **config_overrides: Any,
) -> Exported:
    """Export by hub name or folder. `config_overrides` are such as `num_hidden_layers=6`.

    With `verified`, it also notes what transformers' own forward gives, to compare the file with.
    """
    options = options or HuggingFaceOptions()
    model, task = tasks.load(name, options, config_overrides)
    whole = original = sharing_weights(model)
    if options.audio_seconds and model.config.model_type == "whisper":
        whisper.shorten_window(model, options.audio_seconds)
        original = sharing_weights(model)
    with _naming_its_kind(model):
        wrapped, expectation = wrap_model(model, task, options, progress, verified, is_quantized)
        progress("exporting")
        programs = _export_or_refuse(model, wrapped, task, options, progress)
    preprocessing = _export(wrapped.preprocessing)
    facts = {key: value for key, value in wrapped.facts.items() if value is not None}
    facts[NAMES_METHOD] = wrapped.input_names().to_json()
    borrowing = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    config = borrowing if wrapped.borrows_inputs else None
    is_generator = isinstance(wrapped.trial, Generation)
    hub = HubModel(name, options, task, original, wrapped.trial, [*programs.values()], whole)
    outputs = {name: method.outputs for name, method in wrapped.all_methods.items()}
    about = is_generator, model.config.model_type, expectation, hub
    return Exported(programs, facts, config, *about, preprocessing, outputs)


def _export_or_refuse(
    model: Any,
    wrapped: Wrapped,
    task: str,
    options: HuggingFaceOptions,
    progress: Callable[[str], None],
) -> dict[str, ExportedProgram]:
    try:
        programs = _export(wrapped.methods)
    except Exception as error:
        remedy = EXPORT_IT_YOURSELF
        if any(m.dynamic_shapes for m in wrapped.methods.values()):
            progress("exporting with fixed sizes, to see whether that would help")
            with contextlib.suppress(Exception):
                fixed = replace(options, disable_dynamic_shapes=True, max_prompt_len=None)
                if not _lack_kernels(_export(_wrapper(model, task, fixed)(model, fixed).methods)):
                    remedy = _FIXED_SIZES
        raise Unsupported(model.config, f"fails in torch.export{_where(error)}", remedy) from error
    # `lower` would refuse these too, but only after minutes of work.
    if _lack_kernels(programs):
        raise Unsupported(model.config, "uses an operator of transformers' own, without a kernel")
    return programs


def _lack_kernels(programs: dict[str, ExportedProgram]) -> bool:
    return any("transformers" in operator_namespaces(p.graph_module) for p in programs.values())


@contextlib.contextmanager
def _naming_its_kind(model: Any) -> Iterator[None]:
    """Most models of these kinds fail, each in a way of its own that would not help the user."""
    try:
        yield
    except Unsupported as error:
        if error.remedy == EXPORT_IT_YOURSELF and (refusal := kinds.refusal(model)):
            raise refusal from error
        raise


def wrap_model(
    model: Any,
    task: str,
    options: HuggingFaceOptions,
    progress: Callable[[str], None],
    verified: bool,
    is_quantized: bool = False,
) -> tuple[Wrapped, Expectation | None]:
    """All that comes before torch.export. It changes `model`."""
    wrap = _wrapper(model, task, options, is_quantized)
    original = sharing_weights(model) if verified else None
    with _refusing(model, f"cannot be set up for {task}"):
        wrapped = wrap(model, options)
    if original is None:
        return wrapped, None

    def expected(trial: HubTrial) -> Expectation:
        with _refusing(model, f"fails in transformers itself on the inputs of {task}"):
            found = expect(original, trial)
        is_half = options.dtype == "float16"
        return found.allowing_for_rounding(original, to_eight_bits=False) if is_half else found

    progress("running the model's own library")
    expectation = expected(wrapped.trial)
    whole = expected(wrapped.whole_trial) if wrapped.whole_trial else None
    if not is_quantized:
        return wrapped, replace(expectation, whole=whole)
    # Quantization moves results so far that it could hide a fault of the wrapper.
    run = wrap(sharing_weights(original), options).run
    with _refusing(model, "fails in unclone's wrapper"):
        expectation.check(run)
        lines = whole.check(run) if whole else []
    earlier = (line.replace("Matches", "Before quantization, it matched") for line in lines)
    return wrapped, replace(expectation, earlier=tuple(earlier))


@contextlib.contextmanager
def _refusing(model: Any, reason: str) -> Iterator[None]:
    try:
        yield
    except UncloneError:
        raise
    except Exception as error:
        raise Unsupported(model.config, f"{reason}{_where(error)}") from error


def _export(methods: dict[str, Exportable]) -> dict[str, ExportedProgram]:
    with torch.no_grad():
        return {
            key: torch.export.export(m.module.eval(), m.inputs, dynamic_shapes=m.dynamic_shapes)
            for key, m in methods.items()
        }


def _where(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "modeling_" in frame.filename]
    place = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    return f"{place} ({cause(error).rstrip('.')})"


def _wrapper(
    model: Any, task: str, options: HuggingFaceOptions, is_quantized: bool = False
) -> Callable[[Any, HuggingFaceOptions], Wrapped]:
    source = model.main_input_name
    if task != "text-generation":
        for flag in filter(lambda flag: getattr(options, flag), _GENERATION):
            raise UncloneError(f"--{flag} applies only to text-generation. Leave it out.")
    if model.config.model_type != "whisper" or task != SPEECH:
        for flag in filter(lambda flag: getattr(options, flag), ("log_mel", "audio_seconds")):
            raise UncloneError(
                f"--{flag} applies only to Whisper's speech recognition. Leave it out."
            )
    if options.prompt is not None and task != SENTENCES:
        raise UncloneError(f"--prompt applies only to {SENTENCES}. Leave it out.")
    if task == IMAGES_AND_TEXTS:
        return dual_encoders.wrap
    is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
    is_text_encoder = source == "input_ids" and task != "text-generation" and not is_encoder_decoder
    if options.max_batch_size and not is_text_encoder:
        raise UncloneError("--max_batch_size applies only to text encoders. Leave it out.")
    if options.image_size and source != "pixel_values":
        kind = "a text" if source == "input_ids" else "an audio"
        raise UncloneError(f"This is {kind} model. Leave --image_size out.")
    if is_encoder_decoder and task != "object-detection":
        if task not in ("text2text-generation", SPEECH) or source == "pixel_values":
            raise Unsupported(model.config, f"is an encoder-decoder model for {task}")
        wrap = translators.wrap if source == "input_ids" else speech.wrap
        return partial(wrap, is_quantized=is_quantized)
    if source == "input_ids":
        if task == "text-generation":
            return decoders.wrap
        return sentences.wrap if task == SENTENCES else partial(text_encoders.wrap, task=task)
    if source not in ("pixel_values", "input_values"):
        raise Unsupported(model.config, f"takes {source}")
    return partial(images.wrap if source == "pixel_values" else audio.wrap, task=task)
