"""A decoder with ExecuTorch's own attention and cache operators, as in optimum-executorch."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from unclone.backends.runtime.runner import load_kernels
from unclone.scripts.huggingface import Decoder


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, start: int, **rest: Any
) -> tuple[Tensor, None]:
    llama = torch.ops.llama
    llama.update_cache(key.transpose(1, 2), layer.keys, start)
    llama.update_cache(value.transpose(1, 2), layer.values, start)
    query, scale = query.transpose(1, 2), rest["scaling"]
    return llama.custom_sdpa(query, layer.keys, layer.values, start, None, 0.0, True, scale), None


class CustomDecoder(nn.Module):
    """The same model and cache size as `decoder`, with the logits of the last token only."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        load_kernels(["llama"])
        AttentionInterface.register("executorch_custom", _attend)
        self.model = copy.deepcopy(decoder.model)
        self.model.config._attn_implementation = "executorch_custom"
        for index, block in enumerate(self.model.model.layers):
            for name in ("keys", "values"):
                cache = decoder.cache.get_buffer(f"{name}_{index}").transpose(1, 2)
                block.self_attn.register_buffer(name, torch.zeros(cache.shape), persistent=False)
        self.slots = cache.shape[1]

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        start = cache_position[0].item()
        torch._check(start >= 0)
        torch._check(start < self.slots)
        return self.model(
            input_ids,
            position_ids=cache_position[None],
            use_cache=False,
            logits_to_keep=1,
            start=start,
        ).logits
