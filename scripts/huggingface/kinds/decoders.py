"""Causal language models, with a static cache as state."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.quantization.kept import KeptResults
from unclone.backends.quantization.workload import GENERATED, RANDOM, Run
from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import (
    caches,
    library,
    limits,
    own_texts,
    refusals,
    repairs,
    samples,
)
from unclone.scripts.huggingface.kind import (
    Exportable,
    Kind,
    Wrapped,
    is_encoder_decoder,
)
from unclone.scripts.huggingface.options import GENERATION, LOGITS, HuggingFaceOptions
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import main_result
from unclone.scripts.huggingface.trials import (
    STEPS,
    TOKENS,
    HubTrial,
    Results,
    no_raw_input,
    some_tokens,
)

_IMPLIED = {
    "cache_position": Implied("positions"),
    "attention_mask": Implied("constant", 1),
    "token_type_ids": Implied("constant", 0),
}
# However large the model, the longest text of a trial has this many tokens.
_FEWEST_TOKENS = 16
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")
# A text outgrows a window of attention up to this length. Beyond, that would take minutes.
_LONGEST_WINDOW = 1024
_SAMPLE_TOKENS, _HELD_OUT_TEXTS = 128, 8
# GPTQ needs several times as many tokens as the widest layer has inputs. For given texts and for
# the model's own, which it must first write: how many times, and the most tokens.
_GIVEN_TOKENS, _WRITTEN_TOKENS = (6, 16384), (3, 8192)
# Random tokens say little, however many they are.
_RANDOM_TOKENS = 32


class Decoder(nn.Module):
    """Gives logits for tokens at consecutive positions, and keeps their keys and values.

    With `logits="last"`, it gives those of the last token only. A call at position 0 zeroes the
    last text's keys and values, so that no NaN among them reaches the new one. That takes a size
    that depends on data, which `lower` allows. For other backends, turn `clears_slots` off.
    """

    def __init__(
        self, model: Any, cache_length: int, logits: str = "all", *, clears_slots: bool = True
    ) -> None:
        super().__init__()
        if logits not in LOGITS:
            raise UncloneError(f"`logits` is {logits!r}. Give 'last' or 'all'.")
        self.model, self._logits = repairs.for_a_fixed_cache(model), logits
        self._argument = caches.cache_argument(model)
        repairs.require_one_rope(model.config, cache_length)
        token = self._some_token()
        cache = caches.filled_cache(
            model.config, cache_length, lambda empty: self._call(token, torch.arange(1), empty)
        )
        self.cache = caches.CacheBuffers(cache)
        self.used = caches.UsedSlots() if clears_slots else None

    def _some_token(self) -> Tensor:
        return some_tokens(self.model.config, 1)

    def _call(self, input_ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        given = {self._argument: cache, **repairs.missing_arguments(self.model, positions)}
        return main_result(self.model(input_ids, use_cache=True, **given))

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        first, last = cache_position[0], cache_position[-1]
        self.cache.advance(first, last)
        if self.used:
            self.used(self.cache.keys_and_values(), first == 0, first, last)
        logits = self._call(input_ids, cache_position, self.cache.at(first))
        return logits[:, -1:] if self._logits == "last" else logits


class _WithEveryToken(nn.Module):
    """ExecuTorch's runner reads, and writes, a logit for each token that the tokenizer has."""

    def __init__(self, decoder: nn.Module, width: int) -> None:
        super().__init__()
        self.decoder, self._width = decoder, width

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        return _widened(self.decoder(input_ids, cache_position), self._width)


def _widened(logits: Tensor, width: int) -> Tensor:
    if (missing := width - logits.shape[-1]) <= 0:
        return logits
    return torch.cat([logits, logits.new_full((*logits.shape[:2], missing), -torch.inf)], -1)


class Text(NamedTuple):
    """The file takes it in pieces, and transformers in one pass.

    One pass is what a model was trained as, and needs no positions or masks from us.
    """

    tokens: Tensor
    # Where each piece starts, and where the last ends.
    edges: list[int]
    # What transformers gets besides the tokens, such as the pixels of images.
    more: Mapping[str, Tensor] = MappingProxyType({})

    @staticmethod
    def in_turns(tokens: Tensor, turns: set[int], most_at_once: int) -> Text:
        """A piece starts at each of `turns`."""
        count = tokens.shape[1]
        spans = pairwise(sorted({0, count, *(turn for turn in turns if 0 < turn < count)}))
        return Text(tokens, [*(e for a, b in spans for e in range(a, b, most_at_once)), count])


class CausalModel(Kind):
    called = "language models"
    flags = flags_of_the_file_alone = ("max_seq_len", "max_prompt_len", "logits")
    # A large model's longest text is cut short.
    tries_largest_call = False
    has_texts = True
    # The defaults of --max_seq_len and --logits.
    usual_slots: ClassVar[int] = 1024
    usual_logits: ClassVar[str] = "all"
    decoder: ClassVar[type[Decoder]] = Decoder

    @staticmethod
    def load(config: Any, task: str, options: HuggingFaceOptions) -> Any:
        """transformers loads the language model of some vision-language models, but not of all."""
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if task == GENERATION and not is_causal and refusals.is_vision_language(config):
            reason = "is a vision-language model, whose language model does not load alone"
            raise refusals.Unsupported(config, reason, "Leave --task out.")
        return None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        takes_text = model.main_input_name == "input_ids" and not is_encoder_decoder(model)
        return takes_text and task == GENERATION

    def wrap(self) -> Wrapped:
        model, options = self.model, self.options
        self.config = config = model.config.get_text_config()
        # A runner samples from as many logits as the tokenizer has tokens.
        self.known = len(self.tokenizer or ())
        default = min(self.usual_slots, repairs.rope_switch(config) or self.usual_slots)
        self.slots = slots = limits.length_for(model, options, default)
        self.sample_length = min(_SAMPLE_TOKENS, slots)
        logits = options.logits or self.usual_logits
        decoder = self.decoder(model, slots, logits)
        self.most_at_once = most = self._most_at_once(decoder)
        self.last_only, width = logits == "last", max(config.vocab_size, self.known)
        count, shapes = min(3, most), None
        if most > 1:
            per_token = slots + (0 if self.last_only else width)
            what = f"The mask and the logits of {most:,} tokens"
            limits.require_room(what, 4 * most * per_token, "--max_prompt_len")
            tokens = Dim("tokens", min=1, max=most)
            shapes = ({1: tokens}, {0: tokens})
        # What ExecuTorch's LLM runner asks a program.
        facts = {
            # With less than the context's length, the runner no longer stops at the cache's end.
            "get_max_seq_len": most if 1 < most < slots - 1 else slots,
            "get_max_context_len": slots,
            "get_vocab_size": width,
            "get_bos_id": model.generation_config.bos_token_id,
            "get_eos_ids": model.generation_config.eos_token_id,
            "use_kv_cache": True,
            "enable_dynamic_shape": most > 1,
        }
        inputs = (some_tokens(config, count), torch.arange(count))
        module = _WithEveryToken(decoder, width) if width > config.vocab_size else decoder
        method = Exportable(module, inputs, ("logits",), shapes)
        return Wrapped({"forward": method}, facts, _IMPLIED)

    def _most_at_once(self, decoder: Decoder) -> int:
        asked, slots = self.options.max_prompt_len, self.slots
        # transformers writes a recurrence as a Python loop over the tokens.
        takes_one = self.options.disable_dynamic_shapes or decoder.cache.is_recurrent
        if takes_one and (asked or 1) > 1:
            raise UncloneError(
                "This program takes one token in a call. Leave --max_prompt_len out."
            )
        if (asked or 0) > slots:
            raise UncloneError(
                f"The cache has {slots} slots. Give --max_prompt_len {slots} or less."
            )
        # Export cannot prove its guards for a call that fills the whole cache at once.
        return 1 if takes_one or slots <= 4 else min(asked or slots, slots - 1)

    def _call(self, run: Run, tokens: Tensor, start: int) -> Tensor:
        return run("forward", tokens, torch.arange(start, start + tokens.shape[1]))

    def _fed(self, run: Run, text: Text) -> Iterator[Tensor]:
        """The logits of each piece."""
        for start, end in pairwise(text.edges):
            yield self._call(run, text.tokens[:, start:end], start)

    def trial(self) -> HubTrial:
        """Two texts in a row, which unlike samples are fed in uneven pieces."""
        config, slots, most = self.config, self.slots, self.most_at_once
        lengths = (getattr(config, name, None) for name in _WINDOWS)
        windows = [size for size in lengths if isinstance(size, int) and 0 < size < slots]
        notes = [
            f"No text was as long as the model's window of {size:,} tokens."
            for size in windows
            if size > _LONGEST_WINDOW
        ]
        longest = max((size for size in windows if size <= _LONGEST_WINDOW), default=0)
        # A rolling cache comes round after the window and one call's tokens, in whole pages.
        around = longest + most + TOKENS
        longest = around if longest and around < min(slots, 2 * _LONGEST_WINDOW) else longest
        count = min(slots, max(TOKENS if most > 1 else STEPS, longest + STEPS))
        # A prompt, two steps, a second turn of five tokens, and two more steps.
        turns = {count - left for left in (9, 8, 7, 2, 1)}
        second = some_tokens(config, min(slots - 1, 3) or 1)
        texts = {
            f"a text of {count} tokens": Text.in_turns(some_tokens(config, count), turns, most),
            "the start of a second text": Text.in_turns(second, set(), 1),
        }

        def ours(run: Run, text: Text) -> Tensor:
            return self._our_logits(run, text)[..., : config.vocab_size]

        return HubTrial(texts, self._their_logits, ours, notes=notes)

    def whole_trial(self) -> HubTrial:
        """One text that fills the cache, and then a step back, which must be right or fail."""
        slots, most, tokenizer = self.slots, self.most_at_once, self.tokenizer
        count = min(slots, max(_FEWEST_TOKENS, limits.affordable_tokens(self.model, most)))
        tokens, notes = some_tokens(self.config, count), []
        if tokenizer:
            raw = library.some_text(tokenizer, count)
            read = tokenizer(raw, return_tensors="pt", verbose=False)["input_ids"][:, :count]
            tokens = read.where(read < self.config.vocab_size, tokens)
        else:
            notes.append(no_raw_input("tokenizer"))
        if count < slots:
            notes.append(f"To save time, no text filled all {slots:,} slots.")

        def theirs(model: Any, text: Text) -> Results:
            logits = _widened(self._their_logits(model, text), self.known)
            return {"the longest text": logits, "a step back": logits[:, -2:][:, :1]}

        def ours(run: Run, text: Text) -> Results:
            logits, back = self._our_logits(run, text), max(0, count - 2)
            try:
                again = self._call(run, tokens[:, back : back + 1], back)
            except (UncloneError, RuntimeError):
                # The file may refuse, as may the wrapper. Only another answer is a fault.
                again = logits[:, -2:][:, :1]
            return {"the longest text": logits, "a step back": again}

        # A short prompt leaves keys from before any length at which the model changes its ways.
        text = Text.in_turns(tokens, {4, count - 2, count - 1}, most)
        subject = f"transformers{' from raw text,' * bool(tokenizer)} at {count:,} tokens"
        return HubTrial({"the longest text": text}, theirs, ours, subject, notes)

    def _compared(self, text: Text) -> Tensor:
        """The tokens whose logits are kept, counted from the text's end."""
        count = text.edges[-1]
        rows = torch.tensor(text.edges[1:]) - 1 if self.last_only else torch.arange(count)
        return rows[rows >= count - TOKENS] - count

    def _their_logits(self, model: Any, text: Text) -> Tensor:
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        skipping = {"logits_to_keep": TOKENS} if can_skip and text.edges[-1] > TOKENS else {}
        logits = model(text.tokens, return_dict=True, **text.more, **skipping).logits
        return logits[:, self._compared(text)]

    def _our_logits(self, run: Run, text: Text) -> Tensor:
        kept: deque[Tensor] = deque(maxlen=len(self._compared(text)))
        for logits in self._fed(run, text):
            kept.extend(logits.split(1, dim=1))
        return torch.cat([*kept], 1)

    def theirs(self, model: Any, case: Tensor) -> list[Tensor]:
        return [model(case, use_cache=False, return_dict=True).logits]

    def ours(self, run: Run, case: Tensor) -> list[Tensor]:
        text = Text.in_turns(case, set(), 1 if self.last_only else self.most_at_once)
        return [torch.cat([*self._fed(run, text)], 1)[..., : self.config.vocab_size]]

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        texts = samples.texts(path, sampling.name, self.sample_length)
        held_out = sampling.split(texts)[1][-_HELD_OUT_TEXTS:]
        return texts[: -len(held_out)][: self._texts_to_fit(sampling, *_GIVEN_TOKENS)], held_out

    def own_samples(self, sampling: Sampling) -> tuple[str, Parts]:
        if sampling.settings.no_calibration:
            texts = [some_tokens(self.config, min(_RANDOM_TOKENS, self.slots))]
            return RANDOM, (texts, texts)
        fitted = self._texts_to_fit(sampling, *_WRITTEN_TOKENS)
        size = fitted + _HELD_OUT_TEXTS, self.sample_length
        texts = KeptResults().get_or_make(
            lambda: ("texts", sampling.fingerprint(), size),
            lambda: own_texts.written(sampling.model, *size, sampling.progress),
        )
        return GENERATED, (texts[:fitted], texts[fitted:])

    def _texts_to_fit(self, sampling: Sampling, per_input: int, most_tokens: int) -> int:
        # GPT-2's own linear layer calls its inputs `nx`.
        layers = sampling.model.modules()
        widest = max(getattr(one, "in_features", None) or getattr(one, "nx", 1) for one in layers)
        wanted = max(3, min(per_input * widest, most_tokens) // self.sample_length)
        return min(wanted, most_tokens // _SAMPLE_TOKENS) if sampling.settings.is_asked else 0
