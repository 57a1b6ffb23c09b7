"""What the wrappers of every kind of model share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions

_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")


@dataclass
class Exportable:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_shapes: Any = None


@dataclass
class Wrapped:
    methods: dict[str, Exportable]
    # What a runner may ask the program. None stands for what the model does not say.
    facts: dict[str, Any] = field(default_factory=dict)
    # Whether inputs are read where the caller has them.
    borrows_inputs: bool = False


def one_method(module: nn.Module, inputs: tuple[Tensor, ...], shapes: Any = None) -> Wrapped:
    return Wrapped({"forward": Exportable(module, inputs, shapes)})


def main_result(outputs: Any) -> Any:
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    if "pred_boxes" in outputs:
        return outputs.logits, outputs.pred_boxes
    return outputs.logits if "logits" in outputs else outputs[0]


def length_for(config: Any, options: HuggingFaceOptions, default: int) -> int:
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    most = next(filter(None, limits), float("inf"))
    if options.max_seq_len and options.max_seq_len > most:
        raise UncloneError(f"The model has {most} positions. Give --max_seq_len {most} or less.")
    return options.max_seq_len or int(min(default, most))


def some_tokens(config: Any, count: int) -> Tensor:
    return torch.randint(config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
