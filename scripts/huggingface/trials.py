"""What to run on both sides, to compare a file with transformers: one trial for each kind of model.

`theirs` calls a model as its own documentation does, and never through a wrapper of ours.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from unclone.fx_passes.core.compat import pytree
from unclone.scripts.huggingface.options import FEATURES, SENTENCES

# Calls a method by its name.
Run = Callable[..., Any]
# By a description such as "a text of 9 tokens".
Results = dict[str, Tensor]

# More than a page of the cache and a block of attention.
_TOKENS = 80
# Where each token takes a call.
_STEPS = 10
# A text outgrows a window of attention up to this length. Beyond, that would take minutes.
_LONGEST_WINDOW = 1024
_FORWARD = "transformers' own forward"
_RESULTS = {
    FEATURES: ("features",),
    SENTENCES: ("sentence_embedding",),
    "question-answering": ("start_logits", "end_logits"),
    "object-detection": ("logits", "pred_boxes"),
}
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


class HubTrial(Protocol):
    @property
    def subject(self) -> str:
        """What the file is compared with."""

    @property
    def notes(self) -> Sequence[str]:
        """What it leaves untried."""

    def theirs(self, model: Any) -> Results: ...

    def ours(self, run: Run) -> Results: ...


def main_result(outputs: Any) -> Any:
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    if "pred_boxes" in outputs:
        return outputs.logits, outputs.pred_boxes
    return outputs.logits if "logits" in outputs else outputs[0]


def result_names(task: str) -> tuple[str, ...]:
    """What `main_result` gives for this task."""
    return _RESULTS.get(task, ("logits",))


def some_tokens(config: Any, count: int) -> Tensor:
    """Without padding, which models such as RoBERTa leave out when they count positions."""
    config = config.get_text_config()
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(config.vocab_size, (1, count), generator=generator)
    padding = getattr(config, "pad_token_id", None)
    return tokens if padding is None else (tokens + (tokens == padding)) % config.vocab_size


def some_floats(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@dataclass
class SingleCalls:
    """A model without state. Each call's arguments are in the order that the file takes them."""

    calls: dict[str, dict[str, Tensor]]
    notes: Sequence[str] = ()
    subject: str = _FORWARD

    def theirs(self, model: Any) -> Results:
        return self._results(lambda given: main_result(model(**given, return_dict=True)))

    def ours(self, run: Run) -> Results:
        return self._results(lambda given: run("forward", *given.values()))

    def _results(self, call: Callable[[dict[str, Tensor]], Any]) -> Results:
        return {
            f"{name} (output {number})": result
            for name, given in self.calls.items()
            for number, result in enumerate(pytree.tree_leaves(call(given)))
        }


class KeywordCalls(SingleCalls):
    """Each call is all that a tokenizer or a processor gave, and the file gets it by keyword."""

    def ours(self, run: Run) -> Results:
        return self._results(lambda given: run("forward", **given))


def without_raw_input(calls: dict[str, dict[str, Tensor]], size: str, lack: str) -> SingleCalls:
    """The longest input of a model that comes without its tokenizer or its like."""
    return SingleCalls(calls, [no_raw_input(lack)], f"{_FORWARD} at {size}")


def no_raw_input(lack: str) -> str:
    return f"The model has no {lack}, so no raw input was tried."


class Pairing(SingleCalls):
    """An image and texts. The file embeds them in two methods, and transformers in one call."""

    def theirs(self, model: Any) -> Results:
        return self._results(lambda given: self.their_embeddings(model, given))

    def ours(self, run: Run) -> Results:
        return self._results(lambda given: self.our_embeddings(run, given))

    @staticmethod
    def their_embeddings(model: Any, given: dict[str, Tensor]) -> list[Tensor]:
        outputs = model(**given, return_dict=True)
        return [outputs.image_embeds, outputs.text_embeds]

    @staticmethod
    def our_embeddings(run: Run, given: dict[str, Tensor]) -> list[Tensor]:
        pixels, *text = map(torch.clone, given.values())
        return [run("image_encoder", pixels), run("text_encoder", *text)]


class Generation:
    """Two texts in a row. The file takes them in pieces, and transformers each in one pass.

    One pass is what a model was trained as, and needs no positions or masks from us.
    """

    subject = _FORWARD

    def __init__(self, config: Any, slots: int, most_at_once: int, last_only: bool) -> None:
        # The file may have more logits, for a tokenizer that has more tokens.
        self._width: int | None = config.vocab_size
        self.slots, self.most_at_once, self.last_only = slots, most_at_once, last_only
        lengths = (getattr(config, name, None) for name in _WINDOWS)
        windows = [size for size in lengths if isinstance(size, int) and 0 < size < slots]
        self.notes: Sequence[str] = [
            f"No text was as long as the model's window of {size:,} tokens."
            for size in windows
            if size > _LONGEST_WINDOW
        ]
        longest = max((size for size in windows if size <= _LONGEST_WINDOW), default=0)
        # A rolling cache comes round after the window and one call's tokens, in whole pages.
        around = longest + most_at_once + _TOKENS
        longest = around if longest and around < min(slots, 2 * _LONGEST_WINDOW) else longest
        count = min(slots, max(_TOKENS if most_at_once > 1 else _STEPS, longest + _STEPS))
        # A prompt, two steps, a second turn of five tokens, and two more steps.
        turns = {max(0, count - left) for left in (9, 8, 7, 2, 1, 0)} | {0}
        edges = [e for a, b in pairwise(sorted(turns)) for e in range(a, b, most_at_once)]
        short = min(slots - 1, 3) or 1
        self._texts = {
            f"a text of {count} tokens": (some_tokens(config, count), [*edges, count]),
            "the start of a second text": (some_tokens(config, short), list(range(short + 1))),
        }

    def _compared(self, edges: list[int]) -> Tensor:
        """The tokens whose logits are kept, since a long text's would take gigabytes."""
        rows = torch.tensor(edges[1:]) - 1 if self.last_only else torch.arange(edges[-1])
        return rows[rows >= edges[-1] - _TOKENS]

    def theirs(self, model: Any) -> Results:
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        results: Results = {}
        for name, (tokens, edges) in self._texts.items():
            skipping = {"logits_to_keep": _TOKENS} if can_skip and edges[-1] > _TOKENS else {}
            logits = model(tokens, return_dict=True, **skipping).logits
            results[name] = logits[:, self._compared(edges) - edges[-1]]
        return results

    def ours(self, run: Run) -> Results:
        results: Results = {}
        for name, (tokens, edges) in self._texts.items():
            count = len(self._compared(edges))
            for start, end in pairwise(edges):
                logits = run("forward", tokens[:, start:end], torch.arange(start, end))
                logits = logits[:, -count:, : self._width]
                results[name] = torch.cat([results.get(name, logits[:, :0]), logits], 1)[:, -count:]
        return results


def last_logits(logits: Tensor) -> Tensor:
    """Comparing those of every token of a long text would take gigabytes."""
    return logits[:, -_TOKENS:].clone()


def some_target(config: Any, count: int) -> Tensor:
    """A speech model's text that starts with token 0 would get `generate`'s rules."""
    tokens = some_tokens(config, count)
    return tokens.where(tokens > 0, 2 if getattr(config, "pad_token_id", None) == 1 else 1)


class Translation:
    """Sources in a row, each with several decoder steps, which transformers takes at once."""

    notes: Sequence[str] = ()
    subject = _FORWARD

    def __init__(self, config: Any, sources: list[Tensor], slots: int) -> None:
        self.slots, self.target = slots, some_target(config, min(slots, _STEPS))
        self.sources = {
            f"source {number + 1}, of length {source.shape[-1]}": source
            for number, source in enumerate(sources)
        }

    def theirs(self, model: Any) -> Results:
        return {
            name: model(source, decoder_input_ids=self.target, return_dict=True).logits
            for name, source in self.sources.items()
        }

    def ours(self, run: Run) -> Results:
        return {name: self.logits(run, one, self.target) for name, one in self.sources.items()}

    @staticmethod
    def logits(run: Run, source: Tensor, target: Tensor) -> Tensor:
        return Translation.decoded(run, run("encoder", source), target)

    @staticmethod
    def decoded(run: Run, encoded: Tensor, target: Tensor) -> Tensor:
        steps = [
            run("text_decoder", token.clone(), encoded, torch.tensor([position]))
            for position, token in enumerate(target.split(1, dim=1))
        ]
        return torch.cat(steps, 1)
