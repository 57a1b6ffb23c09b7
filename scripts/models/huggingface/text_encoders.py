"""Text encoders, with or without a head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.wrapping import (
    Wrapped,
    length_for,
    main_result,
    one_method,
    some_tokens,
)

_ENCODER_LENGTH = 128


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


def wrap(model: Any, task: str, options: HuggingFaceOptions) -> Wrapped:
    length = length_for(model.config, options, _ENCODER_LENGTH)
    model.config.use_cache = False
    positions = torch.arange(length)[None]
    # With some padding, so that verification exercises the mask.
    inputs = [some_tokens(model.config, length), (positions < length - length // 8).long()]
    reads_pairs = task in ("text-classification", "question-answering")
    segmented = reads_pairs and getattr(model.config, "type_vocab_size", 0) > 1
    if segmented:
        inputs.append((positions >= length // 2).long())
    shapes = None
    if not options.disable_dynamic_shapes and length > 2:
        shapes = ({1: Dim("tokens", min=1, max=length)},) * len(inputs)
    return one_method(
        (SegmentedTextEncoder if segmented else TextEncoder)(model), tuple(inputs), shapes
    )
