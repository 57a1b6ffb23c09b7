"""What to run on both sides, to compare a file with its model's own library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unclone.backends.quantization.workload import Run
from unclone.fx_passes.core.compat import pytree

# By a description such as "a text of 9 tokens".
Results = dict[str, Tensor]
FORWARD = "transformers' own forward"
# More than a page of the cache and a block of attention. Logits are compared for no more tokens
# than these, since a long text's would take gigabytes.
TOKENS = 80
# Where each token takes a call.
STEPS = 10


@dataclass
class HubTrial:
    """Each side gives for a case a tensor, a list of tensors, or `Results`."""

    # By their descriptions.
    cases: Mapping[str, Any]
    # As `Kind.theirs` and `Kind.ours`.
    theirs: Callable[[Any, Any], Any]
    ours: Callable[[Run, Any], Any]
    # What the file is compared with.
    subject: str = FORWARD
    # What is left untried.
    notes: Sequence[str] = ()

    def their_results(self, model: Any) -> Results:
        return self._results(partial(self.theirs, model))

    def our_results(self, run: Run) -> Results:
        return self._results(partial(self.ours, on_clones(run)))

    def _results(self, side: Callable[[Any], Any]) -> Results:
        results: Results = {}
        for name, case in self.cases.items():
            found = side(case)
            if isinstance(found, list):
                found = {f"{name} (output {number})": one for number, one in enumerate(found)}
            results |= found if isinstance(found, dict) else {name: found}
        return results


def on_clones(run: Run) -> Run:
    """A file may overwrite an input that is donated."""

    def cloning(method: str, *args: Tensor, **kwargs: Tensor) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
        return run(method, *args, **kwargs)

    return cloning


def no_raw_input(lack: str) -> str:
    return f"The model has no {lack}, so no raw input was tried."


def some_tokens(config: Any, count: int) -> Tensor:
    """Without padding, which models such as RoBERTa leave out when they count positions."""
    config = config.get_text_config()
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(config.vocab_size, (1, count), generator=generator)
    padding = getattr(config, "pad_token_id", None)
    return tokens if padding is None else (tokens + (tokens == padding)) % config.vocab_size


def some_floats(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
