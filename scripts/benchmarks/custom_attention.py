"""The decoder with ExecuTorch's own attention and cache operators, to compare with."""

from __future__ import annotations

import copy
from typing import Any

import torch
from models import CACHE_LENGTH, Workload
from torch import Tensor, nn
from transformers import AttentionInterface

from unclone.backends.runtime.runner import load_kernels


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, start: int, **rest: Any
) -> tuple[Tensor, None]:
    llama = torch.ops.llama
    llama.update_cache(key.transpose(1, 2), layer.keys, start)
    llama.update_cache(value.transpose(1, 2), layer.values, start)
    query = query.transpose(1, 2)
    return llama.custom_sdpa(query, layer.keys, layer.values, start, None, 0.0, True), None


class _Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.config._attn_implementation = "executorch_custom"
        for block in model.model.layers:
            shape = (1, CACHE_LENGTH, model.config.num_key_value_heads, block.self_attn.head_dim)
            for name in ("keys", "values"):
                block.self_attn.register_buffer(name, torch.zeros(shape), persistent=False)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        start = position.item()
        torch._check(start >= 0)
        torch._check(start < CACHE_LENGTH)
        return self.model(token, position_ids=position[None], use_cache=False, start=start).logits


def with_custom_operators(decoder: Workload) -> Workload | None:
    """None for a model that is not shaped like Llama."""
    model: Any = decoder.module.get_submodule("cached.model")
    if model.config.model_type != "llama" or decoder.quantized:
        return None
    load_kernels(["llama"])
    AttentionInterface.register("executorch_custom", _attend)
    return Workload(_Decoder(copy.deepcopy(model)), decoder.inputs, stateful=True)
