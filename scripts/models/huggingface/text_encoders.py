"""Text encoders, with or without a head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.models.huggingface.options import SENTENCES, HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import SingleCalls, main_result, some_tokens
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped, length_for

_ENCODER_LENGTH, _SENTENCES_IN_A_BATCH = 128, 8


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

    def __init__(self, config: Any, options: HuggingFaceOptions, segmented: bool) -> None:
        self._config, self._segmented = config, segmented
        batch, length = options.max_batch_size or 1, length_for(config, options, _ENCODER_LENGTH)
        self.example = tuple(self._inputs(batch, length).values())
        dims: dict[int, Any] = {}
        if not options.disable_dynamic_shapes:
            dims |= {0: Dim("batch", min=1, max=batch)} if batch > 1 else {}
            dims |= {1: Dim("tokens", min=1, max=length)} if length > 2 else {}
        self.dynamic_shapes = (dims,) * len(self.example) if dims else None
        short = min(length - 1, 11) if 1 in dims else length
        sizes = [(batch, length), (batch, short), (1 if 0 in dims else batch, short)]
        self.calls = {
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


def wrap(model: Any, task: str, options: HuggingFaceOptions) -> Wrapped:
    config, facts = model.config.get_text_config(), {}
    model.config.use_cache = config.use_cache = False
    if task == SENTENCES:
        # The library cuts texts at this length.
        length = length_for(config, options, model.library.max_seq_length)
        batch = options.max_batch_size or _SENTENCES_IN_A_BATCH
        options = replace(options, max_seq_len=length, max_batch_size=batch)
        facts = {"get_max_seq_len": length, "get_max_batch_size": batch}
    reads_pairs = task in ("text-classification", "question-answering")
    segmented = reads_pairs and getattr(config, "type_vocab_size", 0) > 1
    texts = TextInputs(config, options, segmented)
    encoder = (SegmentedTextEncoder if segmented else TextEncoder)(model)
    method = Exportable(encoder, texts.example, texts.dynamic_shapes)
    return Wrapped({"forward": method}, SingleCalls(texts.calls), facts)
