"""For each kind of hub model: its samples, its measure, and how both sides run a sample.

The float side is transformers' own forward.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization.autograd import with_copies_for_autograd
from unclone.backends.quantization.settings import COSINE, KL, NOISE, TOP1
from unclone.backends.quantization.workload import GENERATED, GIVEN, RANDOM, Run, Workload, split
from unclone.backends.runtime.samples import evaluate_size, size_ranges, user_inputs
from unclone.fx_passes.core.compat import pytree
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import samples, whisper
from unclone.scripts.huggingface.options import SENTENCES
from unclone.scripts.huggingface.trials import (
    Generation,
    HubTrial,
    Pairing,
    SingleCalls,
    Translation,
    main_result,
    some_tokens,
)
from unclone.scripts.huggingface.wrapping import sharing_weights
from unclone.scripts.wording import cause

_TEXT_TOKENS, _HELD_OUT_TEXTS = 256, 4
# GPTQ needs several times as many tokens as the widest layer has inputs.
_TOKENS_PER_INPUT, _MOST_TEXTS = 6, 64
_ANSWER_TOKENS = 128
# An encoder and a decoder take seconds for each sample.
_MOST_SOURCES = 32
_MEASURES = {"feature-extraction": COSINE, SENTENCES: COSINE, "object-detection": NOISE}


@dataclass
class FloatModel:
    """A hub model in float32, with what is known of the programs that were exported from it."""

    name: str
    model: Any
    task: str
    trial: HubTrial
    # The method that takes the raw input, and the last one, which may be the same.
    first: ExportedProgram
    last: ExportedProgram

    def workload(
        self, path: Path | None, calibrates: bool, progress: Callable[[str], None]
    ) -> Workload:
        with torch.no_grad():
            if isinstance(self.trial, Generation):
                return self._generation(self.trial, path, calibrates, progress)
            if isinstance(self.trial, Translation):
                return self._translation(self.trial, path, calibrates)
            if isinstance(self.trial, Pairing):
                return self._pairing(self.trial, path, calibrates)
            assert isinstance(self.trial, SingleCalls)
            return self._single_calls(self.trial, path, calibrates)

    def _lengths(self, method: ExportedProgram | None = None) -> tuple[int, int]:
        """The least and the largest last size of the first input."""
        method = method or self.first
        size, ranges = user_inputs(method)[0].shape[-1], size_ranges(method)
        least, most = ({symbol: own[end] for symbol, own in ranges.items()} for end in (0, 2))
        return evaluate_size(size, least), evaluate_size(size, most)

    def _image_shape(self) -> list[int | None]:
        """None for a dynamic size."""
        return [
            size if isinstance(size, int) else None for size in user_inputs(self.first)[0].shape
        ]

    def _made(
        self,
        source: str,
        measure: str,
        found: Sequence[Any],
        calibrates: bool,
        forward: Callable[[Any, Any], list[Tensor]],
        drive: Callable[[Run, Any], list[Tensor]],
    ) -> Workload:
        parts = (found, found) if source == RANDOM else _parts(found, calibrates)

        def float_model() -> Callable[[Any], list[Tensor]]:
            # On a copy, since a model may change itself.
            return with_copies_for_autograd(
                lambda sample: forward(sharing_weights(self.model), sample), self.model.parameters()
            )

        return Workload(source, measure, *parts, float_model, drive)

    def _generation(
        self,
        trial: Generation,
        path: Path | None,
        calibrates: bool,
        progress: Callable[[str], None],
    ) -> Workload:
        length = min(_TEXT_TOKENS, trial.slots)
        layers = (
            one for one in self.model.modules() if hasattr(one, "in_features") or hasattr(one, "nx")
        )
        widest = max((getattr(one, "in_features", None) or one.nx for one in layers), default=1)
        fitted = min(max(3, _TOKENS_PER_INPUT * widest // length), _MOST_TEXTS) * calibrates
        if path:
            source, texts = GIVEN, samples.texts(path, self.name, length)
        else:
            source, texts = GENERATED, self._written(fitted + _HELD_OUT_TEXTS, length, progress)
        step = 1 if trial.last_only else trial.most_at_once

        def drive(run: Run, tokens: Tensor) -> list[Tensor]:
            pieces = zip(
                tokens.split(step, 1), torch.arange(tokens.shape[1]).split(step), strict=True
            )
            logits = torch.cat([run("forward", *map(torch.clone, piece)) for piece in pieces], 1)
            # The file has logits for all of the tokenizer's tokens, which may be more.
            return [logits[..., : self.model.config.get_text_config().vocab_size]]

        def forward(model: Any, tokens: Tensor) -> list[Tensor]:
            return [model(tokens, use_cache=False, return_dict=True).logits]

        workload = self._made(source, KL, texts, calibrates, forward, drive)
        held_out = texts if source == GENERATED else workload.held_out
        workload.held_out = held_out[-_HELD_OUT_TEXTS:]
        workload.calibration = texts[: -len(workload.held_out)][:fitted]
        workload.has_texts = True
        return workload

    def _written(self, count: int, length: int, progress: Callable[[str], None]) -> list[Tensor]:
        """Texts that the model samples. Each starts with a random token, so that they differ."""
        starts = some_tokens(self.model.config, count).T
        if (first := self.model.generation_config.bos_token_id) is not None:
            starts[::2] = first
        settings = {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 50,
            "top_p": 1.0,
            "num_beams": 1,
        }
        settings |= {"min_new_tokens": length - 1, "max_new_tokens": length - 1}
        progress(f"writing {count} sample texts")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, mask = sharing_weights(self.model), torch.ones_like(starts)
            try:
                return list(model.generate(starts, attention_mask=mask, **settings).split(1))
            except Exception as error:
                raise UncloneError(
                    f"The float model cannot write its own samples: {cause(error)} "
                    "Give a text file as --samples."
                ) from error

    def _translation(self, trial: Translation, path: Path | None, calibrates: bool) -> Workload:
        """The decoder gets the float model's own answer, so equal top tokens mean equal text."""
        if not path:
            pairs = [(source, trial.target) for source in trial.sources.values()]
        else:
            if (key := self.model.main_input_name) == "input_ids":
                sources = [one[key] for one in samples.lines(path, self.name, *self._lengths())]
            else:
                frames = self._lengths()[1]
                sources = [one[..., :frames] for one in samples.sounds(path, self.name, key)]
            sources = sources[:_MOST_SOURCES]
            pairs = [(one, self._answer(one, trial.slots)) for one in sources]

        def forward(model: Any, pair: tuple[Tensor, Tensor]) -> list[Tensor]:
            settings = {"decoder_input_ids": pair[1], "use_cache": False, "return_dict": True}
            return [model(**self._whole(pair[0]), **settings).logits]

        def drive(run: Run, pair: tuple[Tensor, Tensor]) -> list[Tensor]:
            return [Translation.logits(run, pair[0].clone(), pair[1])]

        return self._made(GIVEN if path else RANDOM, KL, pairs, calibrates, forward, drive)

    def _whole(self, source: Tensor) -> dict[str, Tensor]:
        """The float model hears its own window, and does not read what fills a short text."""
        config, key = self.model.config, self.model.main_input_name
        if source.is_floating_point():
            return {key: whisper.with_silence(source.float(), 2 * config.max_source_positions)}
        if isinstance(user_inputs(self.first)[0].shape[-1], int):
            return {key: source, "attention_mask": (source != config.pad_token_id).long()}
        return {key: source}

    def _answer(self, source: Tensor, slots: int) -> Tensor:
        settings: dict[str, Any] = {
            "do_sample": False,
            "num_beams": 1,
            "return_dict_in_generate": True,
        }
        settings |= {"max_length": min(slots, _ANSWER_TOKENS)}
        try:
            answer = self.model.generate(**self._whole(source), **settings)
        except Exception as error:
            raise UncloneError(f"The float model cannot answer a sample: {cause(error)}") from error
        return answer.sequences[:, :-1][:, :slots]

    def _pairing(self, trial: Pairing, path: Path | None, calibrates: bool) -> Workload:
        def forward(model: Any, given: dict[str, Tensor]) -> list[Tensor]:
            inputs = {name: _as_float32(value) for name, value in given.items()}
            return [torch.cat(trial.their_embeddings(model, inputs))]

        def drive(run: Run, given: dict[str, Tensor]) -> list[Tensor]:
            return [torch.cat(trial.our_embeddings(run, given)).float()]

        workload = self._made(RANDOM, COSINE, [*trial.calls.values()], calibrates, forward, drive)
        if not path:
            return workload
        images = samples.images(path, self.name, self._image_shape())
        texts = samples.captions(path, self.name, self._lengths(self.last)[1])
        # Split apart, since the fewer kind is repeated, and must not both calibrate and measure.
        fitted, held_out = zip(*(_parts(one, calibrates) for one in (images, texts)), strict=True)
        repeated = zip(*map(itertools.cycle, fitted), strict=False)

        def calls(pairs: Iterable[Any]) -> list[dict[str, Tensor]]:
            return [{"pixel_values": image} | self._in_a_batch(text) for image, text in pairs]

        return replace(
            workload,
            source=GIVEN,
            calibration=calls(itertools.islice(repeated, max(map(len, fitted)))),
            held_out=calls(zip(*held_out, strict=False)),
        )

    def _in_a_batch(self, text: dict[str, Tensor]) -> dict[str, Tensor]:
        """One text, repeated if the file takes a fixed number of them."""
        rows = user_inputs(self.last)[0].shape[0]
        return {
            name: one.repeat(rows if isinstance(rows, int) else 1, 1) for name, one in text.items()
        }

    def _single_calls(self, trial: SingleCalls, path: Path | None, calibrates: bool) -> Workload:
        calls = (
            self._read(path, next(iter(trial.calls.values()))) if path else [*trial.calls.values()]
        )
        measure = _MEASURES.get(self.task, TOP1)
        if "classification" in self.task and self.model.config.num_labels == 1:
            measure = NOISE

        def forward(model: Any, given: dict[str, Tensor]) -> list[Tensor]:
            inputs = {name: _as_float32(value) for name, value in given.items()}
            return _compared(main_result(model(**inputs, return_dict=True)), given, measure)

        def drive(run: Run, given: dict[str, Tensor]) -> list[Tensor]:
            return _compared(run("forward", *map(torch.clone, given.values())), given, measure)

        return self._made(GIVEN if path else RANDOM, measure, calls, calibrates, forward, drive)

    def _read(self, path: Path, example: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        key, (least, most) = next(iter(example)), self._lengths()
        if key == "input_ids":
            found = samples.lines(path, self.name, least, most)
            return [self._in_a_batch({name: one[name] for name in example}) for one in found]
        if key == "pixel_values":
            return [{key: image} for image in samples.images(path, self.name, self._image_shape())]
        waves = itertools.chain(
            *(one.split(most, 1) for one in samples.sounds(path, self.name, key))
        )
        pad = torch.nn.functional.pad
        return [{key: pad(wave, (0, max(0, least - wave.shape[1])))} for wave in waves]


def _parts(found: Sequence[Any], calibrates: bool) -> tuple[Sequence[Any], Sequence[Any]]:
    return split(found) if calibrates else ((), found)


def _as_float32(value: Tensor) -> Tensor:
    return value.float() if value.is_floating_point() else value


def _compared(result: Any, given: dict[str, Tensor], measure: str) -> list[Tensor]:
    """Without padding. Features are led by their mean, which is what is used as an embedding."""
    outputs = [output.float() for output in pytree.tree_leaves(result)]
    if (mask := given.get("attention_mask")) is not None:
        # The last text of a batch has the most padding.
        outputs = [
            o[:, mask[-1] > 0] if o.dim() == 3 and o.shape[:2] == mask.shape else o for o in outputs
        ]
    if measure != COSINE or outputs[0].dim() < 3:
        return outputs
    features = outputs[0]
    return [features.mean(1) if features.dim() == 3 else features.flatten(2).mean(2), *outputs]
