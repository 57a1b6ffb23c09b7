"""What the kinds share whose file has the methods `encoder` and `text_decoder`."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor, nn
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from unclone.backends.quantization.workload import Run
from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import caches, limits, repairs
from unclone.scripts.huggingface.kind import Exportable, Kind, Wrapped
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.trials import STEPS, TOKENS, some_tokens
from unclone.scripts.wording import cause

# A row of the encoder's output is padding if it starts with this many zeros.
_ZEROS_OF_PADDING = 8
# The target gets one share of a trial's work. The others are for the longest source.
_SHARES_OF_THE_WORK = 3
# An encoder and a decoder take seconds for each sample.
_MOST_SOURCES = 32
_ANSWER_TOKENS = 128


class _CrossLayer(cache_utils.DynamicLayer):
    """Writes the rows that it is given over the first ones, and gives all."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values = keys, values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        rows = torch.arange(key_states.shape[-2])
        assert self.keys is not None and self.values is not None
        if self.values.is_contiguous():
            self.values.index_copy_(2, rows, value_states)
        else:
            self.values.mT.index_copy_(3, rows, value_states.mT)
        return self.keys.index_copy_(2, rows, key_states), self.values


class TextDecoder(nn.Module):
    """Gives the logits after one token. The encoder's keys and values are computed at position 0.

    A branch would have to copy them at every other position. So there, `fewest_rows` are computed
    again.
    """

    def __init__(
        self,
        model: Any,
        length: int,
        encoded: Tensor,
        source_length: int | None,
        is_quantized: bool,
    ) -> None:
        """`source_length` is the most rows that the encoder gives, if they vary or are padded."""
        super().__init__()
        # torchao asks whether a linear has one row, which export cannot say if it depends on data.
        self._fewest_rows = min(2, encoded.shape[1]) if is_quantized else 1
        self.model, self._source_length = repairs.for_a_fixed_cache(model), source_length
        self._argument = caches.cache_argument(model)
        cross: Any = None

        def fill(own: Any) -> None:
            nonlocal cross
            cross = cache_utils.DynamicCache()
            self._call(torch.zeros(1, 1, dtype=torch.int64), encoded, own, cross, None)

        self.cache = caches.CacheBuffers(caches.filled_cache(model.config, length, fill))
        self.used, self.used_by_source = caches.UsedSlots(), caches.UsedSlots()
        self._layers = len(cross.layers)
        for index, layer in enumerate(cross.layers):
            batch, heads, rows, width = layer.keys.shape
            keys = layer.keys.new_zeros(batch, heads, source_length or rows, width)
            self.register_buffer(f"cross_keys_{index}", keys, persistent=False)
            # Transposed, XNNPACK reads them where they lie. With a mask, only some are read anyway.
            values = torch.zeros_like(keys) if source_length else keys.mT.contiguous()
            self.register_buffer(f"cross_values_{index}", values, persistent=False)

    def _call(
        self, token: Tensor, rows: Tensor, own: Any, cross: Any, mask: Tensor | None
    ) -> Tensor:
        cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
        cache.cross_attention_cache = cross
        return self.model(
            decoder_input_ids=token,
            encoder_outputs=BaseModelOutput(rows),
            attention_mask=mask,
            use_cache=True,
            **{self._argument: cache},
        ).logits

    def forward(self, input_ids: Tensor, encoder_output: Tensor, cache_position: Tensor) -> Tensor:
        position, length, mask = cache_position[0], encoder_output.shape[1], None
        is_new = position == 0
        self.cache.advance(position, position)
        self.used(self.cache.keys_and_values(), is_new, position, position)
        rows = self._rows_to_project(encoder_output, is_new)
        if self._source_length:
            held = [state for _, state in self.named_buffers(recurse=False)]
            self.used_by_source(held, is_new, 0, torch.full((1,), length - 1))
            slots = torch.arange(self._source_length)
            is_token = (encoder_output[0, :, :_ZEROS_OF_PADDING] != 0).any(-1)
            is_open = (slots < length) & is_token.index_select(0, slots.clamp(max=length - 1))
            mask = self._mask(is_open, encoder_output.dtype)
        cross = cache_utils.Cache(layers=list(map(self._cross_layer, range(self._layers))))
        return self._call(input_ids, rows, self.cache.at(position), cross, mask)

    def _rows_to_project(self, encoder_output: Tensor, is_new: Tensor) -> Tensor:
        length = encoder_output.shape[1]
        count: Any = (is_new * length).clamp(min=self._fewest_rows).item()
        compat.assume(count >= self._fewest_rows)
        compat.assume(count <= (self._source_length or length))
        if self._source_length and self._fewest_rows > 1:
            # A source of one token has its row twice. The mask hides the second.
            return encoder_output.index_select(1, torch.arange(count).clamp(max=length - 1))
        compat.assume(count <= length)
        return encoder_output[:, :count]

    def _mask(self, is_open: Tensor, dtype: torch.dtype) -> Tensor:
        """transformers passes this mask on as it is, and its eager attention adds it to scores."""
        is_open = is_open.view(1, 1, 1, -1)
        decoder = self.model.get_decoder()
        config = getattr(decoder, "config", self.model.config)
        # transformers documents this attribute, despite its underscore.
        if config._attn_implementation == "sdpa":  # noqa: SLF001
            return is_open
        return torch.where(is_open, 0.0, torch.finfo(dtype).min).to(dtype)

    def _cross_layer(self, index: int) -> _CrossLayer:
        keys, values = (getattr(self, f"cross_{name}_{index}") for name in ("keys", "values"))
        return _CrossLayer(keys, values if self._source_length else values.mT)


def decoded(run: Run, encoded: Tensor, target: Tensor) -> Tensor:
    """The logits after each token of `target`."""
    steps = [
        run("text_decoder", token, encoded, torch.tensor([position]))
        for position, token in enumerate(target.split(1, dim=1))
    ]
    return torch.cat(steps, 1)


def last_logits(logits: Tensor) -> Tensor:
    return logits[:, -TOKENS:].clone()


class EncoderDecoder(Kind):
    """A case or a sample is a source with a target, which transformers takes at once."""

    # What `generate` needs besides, to give one sequence with its prompt.
    generating: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # The length of the decoder's cache, which `wrap` sets.
    slots: int

    def _wrapped(
        self, encoder: Exportable, decoder: nn.Module, encoded: Tensor, implied: dict[str, Implied]
    ) -> Wrapped:
        config, settings = self.model.config, self.model.generation_config
        step = (some_tokens(config, 1), encoded, torch.zeros(1, dtype=torch.int64))
        (rows,) = encoder.dynamic_shapes or (None,)
        method = Exportable(decoder, step, ("logits",), (None, rows, None))
        facts = {
            "get_max_seq_len": self.slots,
            "get_vocab_size": config.vocab_size,
            "get_eos_ids": settings.eos_token_id,
            "decoder_start_token_id": settings.decoder_start_token_id,
        }
        methods = {"encoder": encoder, "text_decoder": method}
        # A planned input would be copied at every token.
        borrowing = MemoryPlanningPass(alloc_graph_input=False)
        backend_config = ExecutorchBackendConfig(memory_planning_pass=borrowing)
        return Wrapped(methods, facts, implied, backend_config)

    def _cases(self, *sources: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        return {
            f"source {number}, of length {source.shape[-1]}": (source, self._some_target(STEPS))
            for number, source in enumerate(sources, start=1)
        }

    def _some_target(self, most: int) -> Tensor:
        """A speech model's text that starts with token 0 would get `generate`'s rules."""
        config = self.model.config
        tokens = some_tokens(config, min(self.slots, most))
        return tokens.where(tokens > 0, 2 if getattr(config, "pad_token_id", None) == 1 else 1)

    def _longest_target(self) -> tuple[Tensor, list[str]]:
        """Tokens that fill the decoder's cache, or as many as are affordable and a note of that."""
        affordable = limits.affordable_tokens(self.model.get_decoder(), 1) // _SHARES_OF_THE_WORK
        target = self._some_target(max(STEPS, affordable))
        count, slots = target.shape[1], self.slots
        note = f"To save time, the decoder was tried up to {count:,} of its {slots:,} tokens."
        return target, [note] * (count < slots)

    @abstractmethod
    def read_sources(self, path: Path, sampling: Sampling) -> list[Tensor]: ...

    @abstractmethod
    def their_inputs(self, model: Any, source: Tensor) -> dict[str, Tensor]:
        """What `model` gets where the file gets `source`."""

    def theirs(self, model: Any, case: tuple[Tensor, Tensor]) -> list[Tensor]:
        settings = {"decoder_input_ids": case[1], "use_cache": False, "return_dict": True}
        return [model(**self.their_inputs(model, case[0]), **settings).logits]

    def ours(self, run: Run, case: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [decoded(run, run("encoder", case[0]), case[1])]

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        """The decoder gets the float model's own answer, so equal top tokens mean equal text."""
        sources = self.read_sources(path, sampling)[:_MOST_SOURCES]
        return sampling.split([(one, self._answer(sampling.model, one)) for one in sources])

    def _answer(self, model: Any, source: Tensor) -> Tensor:
        given, most = self.their_inputs(model, source), min(self.slots, _ANSWER_TOKENS)
        settings = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        try:
            answer = model.generate(**given, **settings, **dict(self.generating), max_length=most)
        except Exception as error:
            raise UncloneError(f"The float model cannot answer a sample: {cause(error)}") from error
        return answer.sequences[:, :-1][:, : self.slots]
