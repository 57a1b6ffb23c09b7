"""Sentence embeddings, with the pooling and the other steps that sentence-transformers adds."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.models.huggingface.options import SENTENCES
from unclone.scripts.models.huggingface.wrapping import Unsupported


class SentenceModel(nn.Module):
    """The library's own modules, called as a model of transformers is."""

    main_input_name = "input_ids"

    def __init__(self, library: Any, config: Any) -> None:
        super().__init__()
        self.library, self.config = library, config

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        features = self.library({"input_ids": input_ids, "attention_mask": attention_mask})
        return BaseModelOutput(features["sentence_embedding"])


def load(name: str, body: Any, overrides: dict[str, Any]) -> SentenceModel:
    """`body` is the same model as transformers loads it."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise UncloneError(f"--task {SENTENCES} needs a library: pip install sentence-transformers")
    from sentence_transformers import SentenceTransformer

    settings: Any = {"model_kwargs": {"dtype": body.dtype}, "config_kwargs": overrides}
    library: Any = SentenceTransformer(name, device="cpu", trust_remote_code=False, **settings)
    skips_prompts = any(not getattr(step, "include_prompt", True) for step in library)
    if skips_prompts and any(library.prompts.values()):
        reason = "leaves its prompt out of the pooling, and a file is not told how long that is"
        raise Unsupported(body.config, reason, "Pool the result of --task feature-extraction.")
    return SentenceModel(library.to(body.dtype), library[0].auto_model.config)


def advice(name: str) -> list[str]:
    """For a model that was loaded without a task."""
    with contextlib.suppress(OSError):
        transformers.utils.cached_file(name, "modules.json")
        return [f"The file gives each token's features. For embeddings, use --task {SENTENCES}."]
    return []
