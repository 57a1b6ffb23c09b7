"""What each file in `kinds/` says about its kind of model. Other code only asks a `Kind`."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from executorch.exir import ExecutorchBackendConfig
from torch import Tensor, nn

from unclone.backends.quantization.settings import KL
from unclone.backends.quantization.workload import RANDOM, Run
from unclone.backends.runtime.keywords import NAMES_METHOD, Implied, InputNames
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.trials import HubTrial


class Wrapper(nn.Module):
    """Gives a model a `forward` that takes and returns only tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


@dataclass
class Exportable:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    # The names of its results. Its inputs have those of its `forward`.
    outputs: tuple[str, ...]
    dynamic_shapes: Any = None


@dataclass
class Wrapped:
    """What goes into the file."""

    methods: dict[str, Exportable]
    # What a runner may ask the program. None stands for what the model does not say.
    facts: dict[str, Any] = field(default_factory=dict)
    # Keywords that a tokenizer or a processor may add or leave out.
    implied: dict[str, Implied] = field(default_factory=dict)
    backend_config: ExecutorchBackendConfig | None = None
    # Methods that prepare the input. They are no part of the model, and are never quantized.
    preprocessing: dict[str, Exportable] = field(default_factory=dict)
    # The bound of a size that depends on data, if the model does not imply one.
    max_data_size: int | None = None

    @property
    def all_methods(self) -> dict[str, Exportable]:
        return self.methods | self.preprocessing

    def input_names(self) -> InputNames:
        names = {
            name: list(inspect.signature(method.module.forward).parameters)
            for name, method in self.all_methods.items()
        }
        return InputNames(names, self.implied)

    def constant_methods(self) -> dict[str, Any]:
        facts = {name: value for name, value in self.facts.items() if value is not None}
        return facts | {NAMES_METHOD: self.input_names().to_json()}

    def run(self, method: str, /, *args: Tensor, **kwargs: Tensor) -> Any:
        """Call a method in PyTorch. This changes its state, which export would then store."""
        return self.all_methods[method].module(*self.input_names().in_order(method, args, kwargs))


@dataclass
class Kind(ABC):
    """A subclass is a kind, and an instance a model of it. The methods are in order of use."""

    # Such as "text encoders", for messages.
    called: ClassVar[str]
    # Its flags, besides those that every kind takes.
    flags: ClassVar[tuple[str, ...]]
    # Those of them that change nothing of what the float model gives for a sample.
    flags_of_the_file_alone: ClassVar[tuple[str, ...]] = ()
    # Whether `whole_trial` always makes the largest call that the file takes.
    tries_largest_call: ClassVar[bool] = True
    # Whether each sample is a text's tokens, and its result their logits.
    has_texts: ClassVar[bool] = False

    model: Any
    task: str
    options: HuggingFaceOptions
    is_quantized: bool = False
    # A few short, random inputs by their descriptions, which `wrap` sets. A sample has their form.
    cases: dict[str, Any] = field(init=False, repr=False)

    @staticmethod
    def own_task(config: Any) -> str | None:
        """What such a model was saved for, if the end of its architecture's name does not say."""
        return None

    @staticmethod
    def load(config: Any, task: str, options: HuggingFaceOptions) -> Any:
        """The model, if it is of this kind and the task's class in transformers does not do."""
        return None

    @staticmethod
    @abstractmethod
    def matches(model: Any, task: str) -> bool: ...

    def adapt(self) -> None:  # noqa: B027
        """Change the model as the flags ask. The file is compared with the changed model."""

    @abstractmethod
    def wrap(self) -> Wrapped:
        """It may change the model, and keeps the sizes that the methods below need."""

    @abstractmethod
    def theirs(self, model: Any, case: Any) -> list[Tensor]:
        """Calls a model as its own documentation does, and never through a wrapper of ours."""

    @abstractmethod
    def ours(self, run: Run, case: Any) -> list[Tensor]:
        """Calls the file's methods."""

    def trial(self) -> HubTrial:
        """Short, since it is run several times for a file that rounds."""
        return HubTrial(self.cases, self.theirs, self.ours)

    @abstractmethod
    def whole_trial(self) -> HubTrial | None:
        """From raw input through the model's own library, and at the longest input."""

    @abstractmethod
    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        """What --samples names."""

    def own_samples(self, sampling: Sampling) -> tuple[str, Parts]:
        """Without --samples: where they come from, and the samples."""
        cases = [*self.cases.values()]
        return RANDOM, (cases, cases)

    def measure(self) -> str:
        """That of quantization's loss."""
        return KL

    def measured(self, results: list[Tensor], case: Any) -> list[Tensor]:
        """What the measure compares of either side's results."""
        return results

    def pixel_statistics(self) -> dict[str, Any]:
        """For --uint8-image: the settings of `Quantization` that say what is done to a pixel."""
        return {}

    @cached_property
    def tokenizer(self) -> Any:
        return library.tokenizer(self.model.config.name_or_path)


def is_encoder_decoder(model: Any) -> bool:
    return getattr(model.config, "is_encoder_decoder", False)
