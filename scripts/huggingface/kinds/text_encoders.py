"""Text encoders, with or without a head."""

from __future__ import annotations

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import library, limits, samples
from unclone.scripts.huggingface.kind import Exportable, Kind, Wrapped, Wrapper, is_encoder_decoder
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import Call, SingleCallModel, by_keyword, main_result
from unclone.scripts.huggingface.trials import HubTrial, some_tokens

# Verification calls the example several times, and the longest input only once.
EXAMPLE_TOKENS = 32
_READ_PAIRS = ("text-classification", "question-answering")


class TextEncoder(Wrapper):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        return main_result(self.model(**given, return_dict=True))


class SegmentedTextEncoder(Wrapper):
    """For heads that read a pair of texts, which give wrong answers without the segment ids."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Any:
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        return main_result(self.model(**given, token_type_ids=token_type_ids, return_dict=True))


class TextInputs:
    """A text encoder's example inputs, their dynamic sizes, and the calls that try those."""

    def __init__(self, config: Any, sizes: HuggingFaceOptions, segmented: bool) -> None:
        self._config, self._segmented = config, segmented
        batch, most = sizes.max_batch_size or 1, sizes.max_seq_len or 1
        limits.require_room_to_attend(config, batch, most, "--max_seq_len or --max_batch_size")
        dims: dict[int, Any] = {}
        if not sizes.disable_dynamic_shapes:
            dims |= {0: Dim("batch", min=1, max=batch)} if batch > 1 else {}
            dims |= {1: Dim("tokens", min=1, max=most)} if most > 2 else {}
        length, short = (min(most, EXAMPLE_TOKENS), min(most - 1, 11)) if 1 in dims else (most,) * 2
        self.example = tuple(self._inputs(batch, length).values())
        self.dynamic_shapes = (dims,) * len(self.example) if dims else None
        fewest = 1 if 0 in dims else batch
        self.calls = self._calls((batch, length), (batch, short), (fewest, short))
        self.longest = self._calls((fewest, most))

    def _calls(self, *sizes: tuple[int, int]) -> dict[str, Call]:
        return {
            f"{f'{rows} texts of ' * (rows > 1)}{size} tokens": self._inputs(rows, size)
            for rows, size in sizes
        }

    def _inputs(self, batch: int, length: int) -> Call:
        positions = torch.arange(length).expand(batch, length)
        # Each text has some padding of its own, so that verification exercises the mask.
        ends = length - length // 8 - torch.arange(batch)[:, None] * length // (2 * batch)
        inputs = {
            "input_ids": some_tokens(self._config, batch * length).view(batch, length),
            "attention_mask": (positions < ends).long(),
        }
        segments = {"token_type_ids": (positions >= length // 2).long()}
        return inputs | segments if self._segmented else inputs


def raw_texts(
    tokenizer: Any, sizes: HuggingFaceOptions, in_pairs: bool = False, longer_than: int = 0
) -> dict[str, tuple[list[str], Call]]:
    """A text that has to be cut off and short ones, each with what the tokenizer makes of it."""
    batch, length = sizes.max_batch_size or 1, sizes.max_seq_len or 1
    is_fixed = sizes.disable_dynamic_shapes or length <= 2
    can_pad, rows = tokenizer.pad_token is not None, batch if sizes.disable_dynamic_shapes else 1
    batches = {"the longest text": [library.some_text(tokenizer, max(length, longer_than))] * rows}
    if can_pad or not is_fixed:
        count = max(rows, min(batch, 2) if can_pad else 1)
        batches["a short text"] = [library.SHORT_TEXT[: 5 if n else None] for n in range(count)]
    padding = can_pad and ("max_length" if is_fixed else "longest")
    settings = {"truncation": True, "max_length": length, "padding": padding}

    def tokens(texts: list[str]) -> Call:
        second = [[library.SHORT_TEXT] * len(texts)] if in_pairs else []
        return dict(tokenizer(texts, *second, return_tensors="pt", **settings))

    return {name: (texts, tokens(texts)) for name, texts in batches.items()}


def library_calls(kind: Kind, length: int, in_pairs: bool = False) -> dict[str, Call]:
    """What a trial gives a file of `length` tokens: all that the tokenizer lets through."""
    cut_at = library.most_tokens(kind.tokenizer) or length
    sizes = replace(kind.options, max_seq_len=limits.length_for(kind.model, kind.options, cut_at))
    return {name: given for name, (_, given) in raw_texts(kind.tokenizer, sizes, in_pairs).items()}


def library_length(kind: Kind) -> int:
    return limits.library_length(kind.model, kind.options, library.most_tokens(kind.tokenizer))


def implied(model: Any) -> dict[str, Implied]:
    """What transformers takes these to be when they are left out."""
    has_segments = "token_type_ids" in inspect.signature(model.forward).parameters
    segments = Implied("constant", 0) if has_segments else Implied("unused")
    return {"attention_mask": Implied("constant", 1), "token_type_ids": segments}


class TextModel(SingleCallModel):
    called = "text encoders"
    flags: ClassVar[tuple[str, ...]] = ("max_seq_len", "max_batch_size")

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return model.main_input_name == "input_ids" and not is_encoder_decoder(model)

    def wrap(self) -> Wrapped:
        self.length = library_length(self)
        sizes = replace(self.options, max_seq_len=self.length)
        return self._wrap_sized(sizes, implied(self.model), self._reads_segments())

    def _reads_segments(self) -> bool:
        reads_pairs = self.task in _READ_PAIRS
        if reads_pairs and getattr(self.model.config.get_text_config(), "type_vocab_size", 0) > 1:
            return True
        if self.tokenizer is None or implied(self.model)["token_type_ids"].kind == "unused":
            return False
        # Some tokenizers give a single text several segments, as XLNet's does.
        probe = self.tokenizer(*[library.SHORT_TEXT] * (2 if reads_pairs else 1))
        return any(probe.get("token_type_ids", ()))

    def _wrap_sized(
        self, sizes: HuggingFaceOptions, keywords: dict[str, Implied], segmented: bool
    ) -> Wrapped:
        config = self.model.config.get_text_config()
        self.model.config.use_cache = config.use_cache = False
        self.texts = TextInputs(config, sizes, segmented)
        self.cases = self.texts.calls
        encoder = (SegmentedTextEncoder if segmented else TextEncoder)(self.model)
        method = Exportable(encoder, self.texts.example, self.outputs, self.texts.dynamic_shapes)
        batch = sizes.max_batch_size or 1
        facts = {"get_max_seq_len": sizes.max_seq_len, "get_max_batch_size": batch}
        return Wrapped({"forward": method}, facts, keywords)

    def whole_trial(self) -> HubTrial:
        size = f"{self.length:,} tokens"
        if self.tokenizer is None:
            return self._without_raw_input(self.texts.longest, size, "tokenizer")
        calls = library_calls(self, self.length, in_pairs=self.task in _READ_PAIRS)
        return HubTrial(calls, self.theirs, by_keyword, f"transformers from raw text, at {size}")

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        names = next(iter(self.cases.values()))
        found = samples.lines(path, sampling.name, *sampling.lengths("forward"))
        texts = ({name: one[name] for name in names} for one in found)
        return sampling.split([sampling.in_a_batch("forward", text) for text in texts])
