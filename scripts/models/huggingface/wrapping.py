"""What the wrappers of every kind of model share."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import HubTrial

EXPORT_IT_YOURSELF = "Export it in a function of your own, and give FILE.py:NAME."

_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")


@dataclass
class Exportable:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_shapes: Any = None


@dataclass
class Wrapped:
    methods: dict[str, Exportable]
    trial: HubTrial
    # What a runner may ask the program. None stands for what the model does not say.
    facts: dict[str, Any] = field(default_factory=dict)
    # Whether inputs are read where the caller has them.
    borrows_inputs: bool = False
    # Methods that prepare the input. They are no part of the model, and are never quantized.
    preprocessing: dict[str, Exportable] = field(default_factory=dict)

    def run(self, method: str, *inputs: Tensor) -> Any:
        """Call a method in PyTorch. This changes its state, which export would then store."""
        return self.methods[method].module(*inputs)


class Unsupported(UncloneError):
    """A model that hf: does not cover. `reason` ends a sentence that starts with its type."""

    def __init__(self, config: Any, reason: str, remedy: str = EXPORT_IT_YOURSELF) -> None:
        super().__init__(f"hf: cannot export this {config.model_type} model: it {reason}. {remedy}")
        self.remedy = remedy


def sharing_weights(model: nn.Module) -> Any:
    """A copy of `model` whose layers can be changed, and which takes no memory for parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def length_for(config: Any, options: HuggingFaceOptions, default: int) -> int:
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    # XLNet says -1 for no limit.
    most = next((limit for limit in limits if limit and limit > 0), float("inf"))
    if options.max_seq_len and options.max_seq_len > most:
        raise UncloneError(f"The model has {most} positions. Give --max_seq_len {most} or less.")
    return options.max_seq_len or int(min(default, most))
