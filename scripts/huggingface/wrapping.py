"""What the wrappers of every kind of model share."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from unclone.backends.runtime.keywords import Implied, InputNames
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface.trials import HubTrial

EXPORT_IT_YOURSELF = "Export it in a function of your own, and give FILE.py:NAME."


@dataclass
class Exportable:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    # The names of its results. Its inputs have those of its `forward`.
    outputs: tuple[str, ...]
    dynamic_shapes: Any = None


@dataclass
class Wrapped:
    methods: dict[str, Exportable]
    # Short, since it is run several times for a file that rounds.
    trial: HubTrial
    # From raw input through the model's own library, and at the longest input.
    whole_trial: HubTrial | None
    # What a runner may ask the program. None stands for what the model does not say.
    facts: dict[str, Any] = field(default_factory=dict)
    # Keywords that a tokenizer or a processor may add or leave out.
    implied: dict[str, Implied] = field(default_factory=dict)
    # Whether inputs are read where the caller has them.
    borrows_inputs: bool = False
    # Methods that prepare the input. They are no part of the model, and are never quantized.
    preprocessing: dict[str, Exportable] = field(default_factory=dict)

    @property
    def all_methods(self) -> dict[str, Exportable]:
        return self.methods | self.preprocessing

    def input_names(self) -> InputNames:
        names = {
            name: list(inspect.signature(method.module.forward).parameters)
            for name, method in self.all_methods.items()
        }
        return InputNames(names, self.implied)

    def run(self, method: str, /, *args: Tensor, **kwargs: Tensor) -> Any:
        """Call a method in PyTorch. This changes its state, which export would then store."""
        return self.all_methods[method].module(*self.input_names().in_order(method, args, kwargs))


class Unsupported(UncloneError):
    """A model that hf: does not cover. `reason` ends a sentence that starts with its type."""

    def __init__(self, config: Any, reason: str, remedy: str = EXPORT_IT_YOURSELF) -> None:
        super().__init__(f"hf: cannot export this {config.model_type} model: it {reason}. {remedy}")
        self.remedy = remedy


def sharing_weights(model: nn.Module) -> Any:
    """A copy of `model` whose layers can be changed, and which takes no memory for parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
