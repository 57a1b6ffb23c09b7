"""Exports a Hugging Face text encoder, image model or causal language model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from torch.export import ExportedProgram

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface import decoders, images, text_encoders
from unclone.scripts.models.huggingface.options import TASKS, HuggingFaceOptions
from unclone.scripts.models.huggingface.quantization import quantize
from unclone.scripts.wording import cause


@dataclass
class Exported:
    program: ExportedProgram
    # Takes the same arguments as the program; a decoder's cache is still empty.
    module: nn.Module
    constant_methods: dict[str, Any] | None = None


def export_model(
    name: str,
    options: HuggingFaceOptions | None = None,
    *,
    progress: Callable[[str], None] = lambda step: None,
    **config_overrides: Any,
) -> Exported:
    """Export by hub name or folder. `config_overrides` are such as `num_hidden_layers=6`."""
    options = options or HuggingFaceOptions()
    for flag in ("qlinear", "qembedding"):
        if getattr(options, f"{flag}_group_size") is not None and not getattr(options, flag):
            raise UncloneError(f"--{flag}_group_size has no effect without --{flag}. Add that.")
    model, task = _load(name, options, config_overrides)
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise _unsupported(name, f"takes {model.main_input_name}")
    if options.qlinear or options.qembedding:
        progress("quantizing")
        quantize(model, options)
    progress("exporting")
    try:
        if model.main_input_name == "pixel_values":
            wrapped = images.wrap(model, options)
        elif options.image_size:
            raise UncloneError(f"{name} is a text model. Leave --image_size out.")
        elif task == "text-generation":
            wrapped = decoders.wrap(model, options)
        else:
            wrapped = text_encoders.wrap(model, task, options)
        module = wrapped.module.eval()
        with torch.no_grad():
            program = torch.export.export(
                module, wrapped.inputs, dynamic_shapes=wrapped.dynamic_shapes
            )
    except UncloneError:
        raise
    except Exception as error:
        remedy = "Export it in a function of your own, and give FILE.py:NAME."
        if model.main_input_name == "input_ids" and not options.disable_dynamic_shapes:
            remedy = "Try --disable_dynamic_shapes."
        raise UncloneError(f"torch.export failed on {name}: {cause(error)} {remedy}") from error
    return Exported(program, module, wrapped.constant_methods or None)


def _unsupported(name: str, reason: str) -> UncloneError:
    return UncloneError(
        f"{name} {reason}, and hf: covers text encoders, image models and causal language models. "
        "Export it in a function of your own, and give FILE.py:NAME."
    )


def _load(name: str, options: HuggingFaceOptions, overrides: dict[str, Any]) -> tuple[Any, str]:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **overrides)
        if getattr(config, "is_encoder_decoder", False):
            raise _unsupported(name, "is an encoder-decoder model")
        architecture = (config.architectures or [""])[0]
        own = (task for task, (_, endings) in TASKS.items() if architecture.endswith(endings))
        task = options.task or next(own, "feature-extraction")
        model, loading = getattr(transformers, TASKS[task][0]).from_pretrained(
            name,
            config=config,
            dtype=getattr(torch, options.dtype or "float32"),
            trust_remote_code=False,
            output_loading_info=True,
        )
    except UncloneError:
        raise
    except Exception as error:
        raise UncloneError(
            f"Cannot load {name}: {cause(error)} Check the name or the folder's files, and --task."
        ) from error
    # transformers fills missing weights with random ones, and says so only in its log.
    unused = "pooler." if task == "feature-extraction" else None
    if missing := sorted(
        k for k in loading["missing_keys"] if not (unused and k.startswith(unused))
    ):
        raise UncloneError(
            f"{name} has no weights for {', '.join(missing[:3])}, which the task {task} needs. "
            "Choose the --task that it was trained for."
        )
    return model.eval().requires_grad_(False), task
