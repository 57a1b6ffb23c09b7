"""Lets a language model write the samples that it is then calibrated and measured on."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

from unclone.backends.quantization.progress import Countdown, Progress
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface.pretrained import sharing_weights
from unclone.scripts.huggingface.trials import some_tokens
from unclone.scripts.wording import cause

_LIKELIEST = 50


def written(model: Any, count: int, length: int, progress: Progress) -> list[Tensor]:
    """Each starts with a random token, so that they differ, or with the start of a text."""
    starts, own = some_tokens(model.config, count).T, model.generation_config
    if own.bos_token_id is not None:
        starts[::2] = own.bos_token_id
    ends = torch.tensor(own.eos_token_id if own.eos_token_id is not None else [], dtype=torch.int64)
    countdown, generator = Countdown(progress, length - 1), torch.Generator().manual_seed(0)

    def draw(tokens: Tensor, scores: Tensor) -> Tensor:
        """Makes a drawn token the best. transformers would draw a number for every token."""
        countdown.starting(f"writing {count} sample texts, token {tokens.shape[1]} of {length}")
        scores[:, ends[ends < scores.shape[1]]] = -torch.inf
        best, places = scores.topk(min(_LIKELIEST, scores.shape[1]))
        drawn = places.gather(1, best.softmax(1).multinomial(1, generator=generator))
        return scores.scatter_(1, drawn, 2 * best[:, :1].abs() + 1)

    try:
        texts = sharing_weights(model).generate(
            starts,
            attention_mask=torch.ones_like(starts),
            logits_processor=transformers.LogitsProcessorList([draw]),
            do_sample=False,
            num_beams=1,
            max_new_tokens=length - 1,
        )
    except Exception as error:
        raise UncloneError(
            f"The float model cannot write its own samples: {cause(error)} "
            "Give a text file as --samples."
        ) from error
    return [text.clone() for text in texts.split(1)]
