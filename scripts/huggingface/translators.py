"""Text models with an encoder and a decoder, such as T5."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import encoder_decoders, library, limits, text_encoders
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    Results,
    Run,
    Translation,
    last_logits,
    no_raw_input,
    some_tokens,
)
from unclone.scripts.huggingface.wrapping import Exportable, Unsupported, Wrapped

_SHORT_TARGET = 2


class SourceEncoder(nn.Module):
    """Masks padding, as `generate` does when it is given no mask.

    Padding gets rows of zeros, from which the decoder knows it without an input of its own.
    """

    def __init__(self, model: Any, padding: int | None) -> None:
        super().__init__()
        self.encoder, self._padding = model.get_encoder(), padding

    def forward(self, input_ids: Tensor) -> Tensor:
        if self._padding is None:
            return self.encoder(input_ids, return_dict=True).last_hidden_state
        is_token = input_ids != self._padding
        outputs = self.encoder(input_ids, attention_mask=is_token.long(), return_dict=True)
        return outputs.last_hidden_state * is_token[..., None].to(outputs.last_hidden_state.dtype)


def _padding(model: Any) -> int | None:
    """The token that pads, unless it also ends a text."""
    padding, ends = model.config.pad_token_id, model.generation_config.eos_token_id
    return None if padding in (ends if isinstance(ends, list) else [ends]) else padding


@dataclass
class RawSources:
    """Sources as a tokenizer gives them, each with a target."""

    calls: dict[str, tuple[dict[str, Tensor], Tensor]]
    subject: str
    notes: Sequence[str]

    def theirs(self, model: Any) -> Results:
        return {
            name: last_logits(model(**source, decoder_input_ids=target, return_dict=True).logits)
            for name, (source, target) in self.calls.items()
        }

    def ours(self, run: Run) -> Results:
        return {
            name: last_logits(Translation.decoded(run, run("encoder", **source), target))
            for name, (source, target) in self.calls.items()
        }


def _whole_trial(
    model: Any, tokenizer: Any, options: HuggingFaceOptions, length: int
) -> RawSources:
    target, notes = encoder_decoders.longest_target(model, length)
    if tokenizer:
        sizes = text_encoders.library_sizes(model, options, tokenizer, length)
        sources = [given for _, given in text_encoders.raw_texts(tokenizer, sizes).values()]
    else:
        sources = [{"input_ids": some_tokens(model.config, length)}]
        notes.append(no_raw_input("tokenizer"))
    calls = {"the longest text": (sources[0], target)}
    if sources[1:]:
        calls["a short text"] = (sources[1], target[:, :_SHORT_TARGET])
    subject = f"transformers{' from raw text,' * bool(tokenizer)} at {length:,} tokens"
    return RawSources(calls, subject, notes)


def wrap(model: Any, options: HuggingFaceOptions, is_quantized: bool = False) -> Wrapped:
    config, tokenizer = model.config, library.tokenizer(model.config.name_or_path)
    length = limits.library_length(model, options, library.most_tokens(tokenizer))
    limits.require_room_to_attend(config, 1, length, "--max_seq_len")
    padding, rows, counts = _padding(model), None, (length, length)
    if not options.disable_dynamic_shapes and length > 2:
        rows = {1: Dim("tokens", min=1, max=length)}
        counts = (min(length, text_encoders.EXAMPLE_TOKENS), min(length - 1, 5))
    elif padding is None:
        reason = "has no token that only pads, and would attend to what fills a short text"
        raise Unsupported(config, reason, "Leave --disable_dynamic_shapes out.")
    encoder = SourceEncoder(model, padding)
    source = some_tokens(config, min(length, 7) if rows else length)
    with torch.no_grad():
        encoded = encoder(source)
    decoder = encoder_decoders.TextDecoder(model, length, encoded, length, is_quantized)
    methods = {
        "encoder": Exportable(encoder, (source,), ("encoder_output",), (rows,) if rows else None),
        "text_decoder": encoder_decoders.as_method(decoder, config, encoded, rows),
    }
    sources = [some_tokens(config, counts[0]), some_tokens(config, counts[1]).flip(1)]
    whole = _whole_trial(model, tokenizer, options, length)
    mask = Implied("constant", 1) if padding is None else Implied("unpadded", padding)
    return Wrapped(
        methods,
        Translation(config, sources, length),
        whole,
        encoder_decoders.facts_of(model, length),
        text_encoders.implied(model) | {"attention_mask": mask},
        # A planned input would be copied at every token.
        borrows_inputs=True,
    )
