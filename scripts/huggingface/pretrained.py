"""Loads a model with all the weights that its task needs, and none left over."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import adapters, checkpoints, library
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported


def configuration(name: str) -> Any:
    base = library.base_of(name)
    source = name if library.path_of(name, "config.json") else base
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if base != name:
        config.name_or_path = name
        adapters.count_labels(config, name)
    if config.model_type in ("vision-encoder-decoder", "speech-encoder-decoder"):
        raise Unsupported(config, "joins an encoder and a decoder of any kind")
    # timm saves a fine-tuned model's number of classes twice, and transformers fails on that.
    if hasattr(config, "pretrained_cfg") and config.model_args:
        config.model_args.pop("num_classes", None)
    return config


def architecture(config: Any) -> str:
    """The name of the class that the model was saved from, if it says."""
    return (config.architectures or [""])[0]


def load(
    auto_class: str, config: Any, task: str, options: HuggingFaceOptions, lazily: bool = False
) -> Any:
    """`lazily` is for a language model whose linear layers the file will not hold in float."""
    dtype = getattr(torch, options.dtype or "float32")
    name, base = config.name_or_path, library.base_of(config.name_or_path)
    loaded = checkpoints.load(config) if lazily and dtype == torch.float32 else None
    model, loading = loaded or getattr(transformers, auto_class).from_pretrained(
        base,
        config=config,
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if base != name:
        model, replaced = adapters.merged(model, name)
        model.name_or_path = model.config.name_or_path = name
        loading["missing_keys"] = set(loading["missing_keys"]) - replaced
    # transformers fills missing weights with random ones, and says so only in its log.
    # wav2vec2 masks frames only in training, and only a head reads a pooler.
    unused = ("masked_spec_embed", *["pooler."] * (auto_class == "AutoModel"))
    missing = [key for key in loading["missing_keys"] if not any(part in key for part in unused)]
    if missing:
        raise UncloneError(
            f"{config.name_or_path} has no weights for {', '.join(sorted(missing)[:3])}, which the "
            f"task {task} needs. Choose the --task that it was trained for."
        )
    if not (options.task or adapters.task_of(name)):
        _require_nothing_left_out(model, task, loading["unexpected_keys"])
    return model


def _require_nothing_left_out(model: Any, task: str, unused: Collection[str]) -> None:
    """A task that the user did not choose must not drop a head, or steps that follow the model."""
    config = model.config
    remedy = f"For the model without that, give --task {task}."
    if unused and type(model).__name__ not in (config.architectures or ()):
        reason = f"has a head that no task of hf: uses ({', '.join(sorted(unused)[:3])})"
        raise Unsupported(config, reason, remedy)
    if steps := library.later_steps(config):
        raise Unsupported(config, f"goes on with sentence-transformers' {steps[0]}", remedy)


def sharing_weights(model: nn.Module) -> Any:
    """A copy of `model` whose layers can be changed, and which takes no memory for parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
