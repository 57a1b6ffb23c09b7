"""What the wrappers of every kind of model share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions


@dataclass
class Wrapped:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_shapes: Any = None
    constant_methods: dict[str, Any] = field(default_factory=dict)


def main_result(outputs: Any) -> Any:
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    return outputs.logits if "logits" in outputs else outputs[0]


def length_for(config: Any, options: HuggingFaceOptions, default: int) -> int:
    most = getattr(config, "max_position_embeddings", None) or float("inf")
    if options.max_seq_len and options.max_seq_len > most:
        raise UncloneError(f"The model has {most} positions. Give --max_seq_len {most} or less.")
    return options.max_seq_len or int(min(default, most))


def some_tokens(config: Any, count: int) -> Tensor:
    return torch.randint(config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
