"""Sentence embeddings, with the pooling and the other steps that sentence-transformers adds."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library, limits, pretrained
from unclone.scripts.huggingface.kind import Wrapped, is_encoder_decoder
from unclone.scripts.huggingface.kinds import text_encoders
from unclone.scripts.huggingface.options import FEATURES, SENTENCES, HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.trials import HubTrial

_TEXTS_IN_A_BATCH = 8
# A prompt's last token may merge with any of these, or with none.
_STARTS = ("a", "The", "12", "(a")


class LibraryModel(nn.Module):
    """The library's own modules, called as a model of transformers is, and what `encode` adds."""

    main_input_name = "input_ids"

    def __init__(self, library: Any, config: Any) -> None:
        super().__init__()
        self.library, self.config = library, config
        # The tokens of the prompt, and how many special ones come before them.
        self.prompt: list[int] = []
        self.prompt_at = 0

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def with_prompt(self, rows: Tensor, inserted: list[int]) -> Tensor:
        if not inserted:
            return rows
        middle = torch.tensor([inserted]).expand(rows.shape[0], -1)
        # One gather, since slices of a dynamic size would each need a guard.
        joined, at, count = torch.cat([middle, rows], 1), self.prompt_at, len(inserted)
        places = torch.arange(joined.shape[1])
        moved = torch.where(places < at, places + count, places - at)
        return joined.index_select(1, torch.where(places < at + count, moved, places))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        given = {
            "input_ids": self.with_prompt(input_ids, self.prompt),
            "attention_mask": self.with_prompt(attention_mask, [1] * len(self.prompt)),
        }
        embeddings = self.library(given)["sentence_embedding"]
        return BaseModelOutput(embeddings[..., : self.library.truncate_dim])


def _set_prompt(model: LibraryModel, given: str | None) -> None:
    """Make the model take what its plain tokenizer gives, or refuse if that cannot be done."""
    whole, config = model.library, model.config
    prompt = whole.prompts.get(whole.default_prompt_name, "") if given is None else given
    skips_prompts = any(not getattr(step, "include_prompt", True) for step in whole)
    if skips_prompts and (prompt or any(whole.prompts.values())):
        reason = "leaves its prompt out of the pooling, and a file is not told how long that is"
        raise Unsupported(config, reason, f"Pool the result of --task {FEATURES}.")
    tokenizer = library.tokenizer(config.name_or_path)
    texts = [f"{start} {library.SHORT_TEXT}" for start in _STARTS]
    texts.append(library.some_text(tokenizer))

    def tokens(text: str, prompt: str) -> Tensor:
        no_limit = {"text": {"truncation": False}}
        return whole.preprocess([text], prompt=prompt, processing_kwargs=no_limit)["input_ids"]

    plain = [tokenizer(text, return_tensors="pt", verbose=False)["input_ids"] for text in texts]
    if not all(torch.equal(tokens(text, ""), own) for text, own in zip(texts, plain, strict=True)):
        reason = (
            "changes a text before its tokenizer gets it, as do_lower_case does, and a file takes "
            "only tokens"
        )
        raise Unsupported(config, reason, "Save it with a tokenizer that does so itself.")
    if not prompt:
        return
    special = tokenizer(texts[0], return_special_tokens_mask=True)["special_tokens_mask"]
    prompted, model.prompt_at = tokens(texts[0], prompt)[0], special.index(0)
    model.prompt = prompted[model.prompt_at :][: len(prompted) - plain[0].shape[1]].tolist()
    joined = (model.with_prompt(own, model.prompt) for own in plain)
    is_apart = all(torch.equal(tokens(t, prompt), j) for t, j in zip(texts, joined, strict=True))
    if not is_apart or tokenizer.padding_side != "right":
        reason = f"has the prompt {prompt!r}, whose tokens a file cannot put before a text's"
        raise Unsupported(config, reason, 'Give --prompt "", and put it before each text yourself.')


class SentenceModel(text_encoders.TextModel):
    called = "sentence models"
    flags = (*text_encoders.TextModel.flags, "prompt")

    @staticmethod
    def own_task(config: Any) -> str | None:
        if not library.later_steps(config):
            return None
        # That library also saves rerankers and sparse encoders.
        saved = library.settings(config.name_or_path, "config_sentence_transformers.json") or {}
        embeds = saved.get("model_type", "SentenceTransformer") == "SentenceTransformer"
        return SENTENCES if embeds else None

    @staticmethod
    def load(config: Any, task: str, options: HuggingFaceOptions) -> LibraryModel | None:
        if task != SENTENCES:
            return None
        # Loaded alone first, since the library does not say whether weights are missing.
        dtype = pretrained.load("AutoModel", config, task, replace(options, task=task)).dtype
        if importlib.util.find_spec("sentence_transformers") is None:
            raise UncloneError(f"{SENTENCES} needs a library: pip install sentence-transformers")
        from sentence_transformers import SentenceTransformer

        settings: Any = {"model_kwargs": {"dtype": dtype}, "trust_remote_code": False}
        whole: Any = SentenceTransformer(config.name_or_path, device="cpu", **settings)
        model = LibraryModel(whole.to(dtype), whole[0].auto_model.config)
        _set_prompt(model, options.prompt)
        return model

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return task == SENTENCES and not is_encoder_decoder(model)

    def wrap(self) -> Wrapped:
        model, options = self.model, self.options
        self.length = limits.library_length(model, options, model.library.max_seq_length)
        if (room := self.length - len(model.prompt)) <= model.prompt_at:
            raise UncloneError(f"The prompt leaves no room for a text in {self.length} tokens.")
        batch = options.max_batch_size or _TEXTS_IN_A_BATCH
        self.sizes = replace(options, max_seq_len=room, max_batch_size=batch)
        keywords = text_encoders.implied(model.library[0].auto_model)
        return self._wrap_sized(self.sizes, keywords, segmented=False)

    def whole_trial(self) -> HubTrial:
        """Texts through the library's `encode`, and through the tokenizer and the file."""
        longest = self.options.max_seq_len or self.model.library.max_seq_length or self.length
        cases = text_encoders.raw_texts(self.tokenizer, self.sizes, longer_than=longest)
        subject = f"sentence-transformers' encode from raw text, at {self.length:,} tokens"
        return HubTrial(cases, self._encoded, lambda run, case: run("forward", **case[1]), subject)

    def _encoded(self, model: Any, case: tuple[list[str], Any]) -> Tensor:
        whole = model.library
        whole.max_seq_length = self.options.max_seq_len or whole.max_seq_length
        return whole.encode(case[0], prompt=self.options.prompt, convert_to_tensor=True)
