"""Text models with an encoder and a decoder, such as T5."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.quantization.workload import Run
from unclone.backends.runtime.keywords import Implied
from unclone.scripts.huggingface import encoder_decoders, limits, pretrained, samples
from unclone.scripts.huggingface.encoder_decoders import decoded, last_logits
from unclone.scripts.huggingface.kind import Exportable, Wrapped, is_encoder_decoder
from unclone.scripts.huggingface.kinds import text_encoders
from unclone.scripts.huggingface.options import SPEECH, TRANSLATION
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.samples import Sampling
from unclone.scripts.huggingface.single_calls import Call
from unclone.scripts.huggingface.trials import HubTrial, no_raw_input, some_tokens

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


class Translator(encoder_decoders.EncoderDecoder):
    called = "T5 and its like"
    flags = ("max_seq_len",)

    @staticmethod
    def own_task(config: Any) -> str | None:
        # Models of text and images or sound have such an ending too.
        writes = pretrained.architecture(config).endswith(("ForConditionalGeneration", "MTModel"))
        return TRANSLATION if writes and getattr(config, "is_encoder_decoder", False) else None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        takes_text = model.main_input_name == "input_ids"
        return task in (TRANSLATION, SPEECH) and takes_text and is_encoder_decoder(model)

    def wrap(self) -> Wrapped:
        model, config = self.model, self.model.config
        self.slots = length = text_encoders.library_length(self)
        limits.require_room_to_attend(config, 1, length, "--max_seq_len")
        padding, shapes, counts = _padding(model), None, (length, length)
        self.is_padded = self.options.disable_dynamic_shapes or length <= 2
        if not self.is_padded:
            shapes = ({1: Dim("tokens", min=1, max=length)},)
            counts = (min(length, text_encoders.EXAMPLE_TOKENS), min(length - 1, 5))
        elif padding is None:
            reason = "has no token that only pads, and would attend to what fills a short text"
            raise Unsupported(config, reason, "Leave --disable_dynamic_shapes out.")
        first, second = (some_tokens(config, count) for count in counts)
        self.cases = self._cases(first, second.flip(1))
        source = some_tokens(config, length if self.is_padded else min(length, 7))
        encoder = Exportable(SourceEncoder(model, padding), (source,), ("encoder_output",), shapes)
        with torch.no_grad():
            encoded = encoder.module(source)
        decoder = encoder_decoders.TextDecoder(model, length, encoded, length, self.is_quantized)
        mask = Implied("constant", 1) if padding is None else Implied("unpadded", padding)
        implied = text_encoders.implied(model) | {"attention_mask": mask}
        return self._wrapped(encoder, decoder, encoded, implied)

    def whole_trial(self) -> HubTrial:
        target, notes = self._longest_target()
        if self.tokenizer:
            sources = text_encoders.library_calls(self, self.slots)
        else:
            sources = {
                "the longest text": {"input_ids": some_tokens(self.model.config, self.slots)}
            }
            notes.append(no_raw_input("tokenizer"))
        targets = target, target[:, :_SHORT_TARGET]
        pairs = dict(zip(sources, zip(sources.values(), targets, strict=False), strict=True))

        def theirs(model: Any, pair: tuple[Call, Tensor]) -> Tensor:
            return last_logits(model(**pair[0], decoder_input_ids=pair[1], return_dict=True).logits)

        def ours(run: Run, pair: tuple[Call, Tensor]) -> Tensor:
            return last_logits(decoded(run, run("encoder", **pair[0]), pair[1]))

        subject = f"transformers{' from raw text,' * bool(self.tokenizer)} at {self.slots:,} tokens"
        return HubTrial(pairs, theirs, ours, subject, notes)

    def read_sources(self, path: Path, sampling: Sampling) -> list[Tensor]:
        found = samples.lines(path, sampling.name, *sampling.lengths("encoder"))
        return [one["input_ids"] for one in found]

    def their_inputs(self, model: Any, source: Tensor) -> Call:
        """It does not read what fills a short text."""
        if not self.is_padded:
            return {"input_ids": source}
        return {"input_ids": source, "attention_mask": (source != model.config.pad_token_id).long()}
