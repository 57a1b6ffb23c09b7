"""Leaves a large model's matrices in its checkpoint, to be widened only while they are used."""

from __future__ import annotations

import copy
import os
from functools import partial
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.lazy_weights import ReadRows, lazily
from unclone.scripts.huggingface import library

# A smaller model is loaded whole. It then takes 2 GB at most, and writes its samples faster.
LEAST_BYTES = 10**9
_MOST_MAPPED_BYTES = 1 << 26
_FLOATS = ("BF16", "F16", "F32")


def load(config: Any) -> tuple[Any, Any] | None:
    """A language model in float32 with transformers' notes on loading it, or None.

    None leaves it to the usual way: a small model, a part of a larger one, or an unusual format.
    """
    name = config.name_or_path
    own: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_special = any(hasattr(config, k) for k in ("quantization_config", "transformers_weights"))
    is_whole = getattr(own, "config_class", None) is type(config)
    if is_special or not is_whole or library.path_of(name, library.ADAPTER):
        return None
    paths = _files(name)
    if not paths or sum(map(os.path.getsize, paths)) < LEAST_BYTES:
        return None
    model, loading = own.from_pretrained(
        None,
        config=copy.deepcopy(config),
        state_dict=_weights(paths),
        dtype=torch.float32,
        output_loading_info=True,
    )
    # transformers takes weights or a name, and does this only for a name.
    model.name_or_path = model.config.name_or_path = name
    if library.path_of(name, transformers.utils.GENERATION_CONFIG_NAME):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model, loading


def _weights(paths: list[str]) -> dict[str, Tensor]:
    weights = {}
    for path in paths:
        state = _state_of(path)
        with safetensors.safe_open(path, "pt") as file:
            for key in file.offset_keys():
                stored = file.get_slice(key)
                shape = tuple(stored.get_shape())
                if len(shape) == 2 and stored.get_dtype() in _FLOATS:
                    weights[key] = lazily(shape, torch.float32, partial(_open, path, state, key))
                else:
                    weights[key] = file.get_tensor(key).clone()
    return weights


def _files(name: str) -> list[str]:
    """Empty unless all are there, in safetensors."""
    if whole := library.path_of(name, "model.safetensors"):
        return [whole]
    index = library.settings(name, "model.safetensors.index.json") or {}
    parts = [
        library.path_of(name, file) for file in sorted({*index.get("weight_map", {}).values()})
    ]
    return [*filter(None, parts)] if all(parts) else []


def _state_of(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns


def _open(path: str, state: tuple[int, int], key: str) -> ReadRows:
    """What is read through a map counts as the process's memory, so no map lasts long."""

    def mapped() -> Tensor:
        if not os.path.exists(path) or _state_of(path) != state:
            raise UncloneError(f"{path} has changed since it was loaded. Start again.")
        with safetensors.safe_open(path, "pt") as file:
            stored: Tensor = file.get_tensor(key)
        return stored

    first = mapped()
    is_large = first.nbytes > _MOST_MAPPED_BYTES
    return lambda rows: (mapped() if is_large else first)[rows].to(torch.float32, copy=True)
