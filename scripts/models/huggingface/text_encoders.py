"""Text encoders, with or without a head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.scripts.models.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.huggingface.trials import SingleCalls, main_result, some_tokens
from unclone.scripts.models.huggingface.wrapping import Exportable, Wrapped, length_for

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


def _inputs(config: Any, length: int, segmented: bool) -> dict[str, Tensor]:
    positions = torch.arange(length)[None]
    inputs = {
        "input_ids": some_tokens(config, length),
        # With some padding, so that verification exercises the mask.
        "attention_mask": (positions < length - length // 8).long(),
    }
    return inputs | {"token_type_ids": (positions >= length // 2).long()} if segmented else inputs


def wrap(model: Any, task: str, options: HuggingFaceOptions) -> Wrapped:
    config = model.config.get_text_config()
    length = length_for(config, options, _ENCODER_LENGTH)
    model.config.use_cache = config.use_cache = False
    reads_pairs = task in ("text-classification", "question-answering")
    segmented = reads_pairs and getattr(config, "type_vocab_size", 0) > 1
    inputs = tuple(_inputs(config, length, segmented).values())
    shapes, sizes = None, [length]
    if not options.disable_dynamic_shapes and length > 2:
        shapes = ({1: Dim("tokens", min=1, max=length)},) * len(inputs)
        sizes.append(min(length - 1, 11))
    encoder = (SegmentedTextEncoder if segmented else TextEncoder)(model)
    calls = {f"{size} tokens": _inputs(config, size, segmented) for size in sizes}
    return Wrapped({"forward": Exportable(encoder, inputs, shapes)}, SingleCalls(calls))
