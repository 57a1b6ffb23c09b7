"""Text encoders, with or without a head."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import library, limits
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    KeywordCalls,
    SingleCalls,
    main_result,
    result_names,
    some_tokens,
    without_raw_input,
)
from unclone.scripts.huggingface.wrapping import Exportable, Wrapped

# Verification calls the example several times, and the longest input only once.
EXAMPLE_TOKENS = 32
_READ_PAIRS = ("text-classification", "question-answering")


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return main_result(
            self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)
        )


class SegmentedTextEncoder(TextEncoder):
    """For heads that read a pair of texts, which give wrong answers without the segment ids."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
    ) -> Any:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            return_dict=True,
        )
        return main_result(outputs)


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

    def _calls(self, *sizes: tuple[int, int]) -> dict[str, dict[str, Tensor]]:
        return {
            f"{f'{rows} texts of ' * (rows > 1)}{size} tokens": self._inputs(rows, size)
            for rows, size in sizes
        }

    def _inputs(self, batch: int, length: int) -> dict[str, Tensor]:
        positions = torch.arange(length).expand(batch, length)
        # Each text has some padding of its own, so that verification exercises the mask.
        ends = length - length // 8 - torch.arange(batch)[:, None] * length // (2 * batch)
        inputs = {
            "input_ids": some_tokens(self._config, batch * length).view(batch, length),
            "attention_mask": (positions < ends).long(),
        }
        segments = {"token_type_ids": (positions >= length // 2).long()}
        return inputs | segments if self._segmented else inputs


def library_sizes(
    model: Any, options: HuggingFaceOptions, tokenizer: Any, length: int
) -> HuggingFaceOptions:
    """What a trial gives a file of `length` tokens: all that the tokenizer lets through."""
    cut_at = library.most_tokens(tokenizer) or length
    return replace(options, max_seq_len=limits.length_for(model, options, cut_at))


def raw_texts(
    tokenizer: Any, sizes: HuggingFaceOptions, in_pairs: bool = False, longer_than: int = 0
) -> dict[str, tuple[list[str], dict[str, Tensor]]]:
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

    def tokens(texts: list[str]) -> dict[str, Tensor]:
        second = [[library.SHORT_TEXT] * len(texts)] if in_pairs else []
        return dict(tokenizer(texts, *second, return_tensors="pt", **settings))

    return {name: (texts, tokens(texts)) for name, texts in batches.items()}


def implied(model: Any) -> dict[str, Implied]:
    """What transformers takes these to be when they are left out."""
    has_segments = "token_type_ids" in inspect.signature(model.forward).parameters
    segments = Implied("constant", 0) if has_segments else Implied("unused")
    return {"attention_mask": Implied("constant", 1), "token_type_ids": segments}


def wrap_sized(
    model: Any,
    task: str,
    sizes: HuggingFaceOptions,
    keywords: dict[str, Implied],
    segmented: bool = False,
) -> Wrapped:
    config = model.config.get_text_config()
    model.config.use_cache = config.use_cache = False
    texts = TextInputs(config, sizes, segmented)
    encoder = (SegmentedTextEncoder if segmented else TextEncoder)(model)
    method = Exportable(encoder, texts.example, result_names(task), texts.dynamic_shapes)
    facts = {"get_max_seq_len": sizes.max_seq_len, "get_max_batch_size": sizes.max_batch_size or 1}
    longest = without_raw_input(texts.longest, f"{sizes.max_seq_len:,} tokens", "tokenizer")
    return Wrapped({"forward": method}, SingleCalls(texts.calls), longest, facts, keywords)


def wrap(model: Any, options: HuggingFaceOptions, task: str) -> Wrapped:
    tokenizer = library.tokenizer(model.config.name_or_path)
    length = limits.library_length(model, options, library.most_tokens(tokenizer))
    sizes, keywords = replace(options, max_seq_len=length), implied(model)
    reads_pairs = task in _READ_PAIRS
    segmented = reads_pairs and getattr(model.config.get_text_config(), "type_vocab_size", 0) > 1
    if tokenizer is None:
        return wrap_sized(model, task, sizes, keywords, segmented)
    is_read = keywords["token_type_ids"].kind != "unused"
    # Some tokenizers give a single text several segments, as XLNet's does.
    probe = tokenizer(*[library.SHORT_TEXT] * (2 if reads_pairs else 1))
    segmented |= is_read and any(probe.get("token_type_ids", ()))
    wrapped = wrap_sized(model, task, sizes, keywords, segmented)
    texts = raw_texts(tokenizer, library_sizes(model, options, tokenizer, length), reads_pairs)
    calls = {name: given for name, (_, given) in texts.items()}
    subject = f"transformers from raw text, at {length:,} tokens"
    return replace(wrapped, whole_trial=KeywordCalls(calls, subject=subject))
