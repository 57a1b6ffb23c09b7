"""VITS, from the tokens of a text to a waveform whose length the model chooses."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from unclone.backends.quantization.workload import Run
from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.kind import Exportable, Kind, Wrapped, Wrapper
from unclone.scripts.huggingface.options import TEXT_TO_SPEECH
from unclone.scripts.huggingface.pretrained import sharing_weights
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import Call, by_keyword
from unclone.scripts.huggingface.trials import HubTrial, no_raw_input, some_tokens

# With a blank after each letter, that many tokens take some 20 seconds to say.
_TOKENS, _SECONDS = 512, 30
_EXAMPLE_TOKENS = 9


def _speak(model: Any, variation: Any, input_ids: Tensor, **more: Any) -> Tensor:
    """The model reads how much noise it adds from two attributes."""
    usual = model.noise_scale, model.noise_scale_duration
    model.noise_scale, model.noise_scale_duration = (scale * variation for scale in usual)
    try:
        return model(input_ids, **more, return_dict=True).waveform
    finally:
        model.noise_scale, model.noise_scale_duration = usual


class Voice(Wrapper):
    def forward(self, input_ids: Tensor, variation: Tensor) -> Tensor:
        return _speak(self.model, variation, input_ids)


class Voices(Wrapper):
    """transformers tests a speaker's number in Python, so the embedding is looked up here."""

    def __init__(self, model: Any) -> None:
        super().__init__(sharing_weights(model))
        self.speakers, self.model.embed_speaker = model.embed_speaker, torch.nn.Identity()

    def forward(self, input_ids: Tensor, variation: Tensor, speaker_id: Tensor) -> Tensor:
        voice = self.speakers(speaker_id)
        with self.model.embed_speaker.register_forward_hook(lambda *_: voice):
            return _speak(self.model, variation, input_ids, speaker_id=0)


class SpeechModel(Kind):
    called = "speech synthesizers"
    flags = ("max_seq_len",)
    tries_largest_call = False

    @staticmethod
    def own_task(config: Any) -> str | None:
        return TEXT_TO_SPEECH if config.model_type == "vits" else None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return model.config.model_type == "vits"

    def wrap(self) -> Wrapped:
        if self.is_quantized or self.model.dtype != torch.float32:
            raise UncloneError(
                "Rounding changes how long each sound lasts, so the speech could not be compared "
                "with the original's. Leave out the flags for quantization and --dtype."
            )
        config, most = self.model.config, self.options.max_seq_len or _TOKENS
        is_fixed = self.options.disable_dynamic_shapes or most < 2
        counts = [most] if is_fixed else [min(most, _EXAMPLE_TOKENS), min(most, 31), 1]
        self.cases = {f"{n} tokens": self._call(some_tokens(config, n)) for n in counts}
        example = self._call(some_tokens(config, counts[0])) | {"variation": torch.tensor(1.0)}
        shapes = ({1: Dim.DYNAMIC(min=1, max=most)}, *[None] * (len(example) - 1))
        voice = (Voices if config.num_speakers > 1 else Voice)(self.model)
        method = Exportable(
            voice, (*example.values(),), ("waveform",), None if is_fixed else shapes
        )
        frames = _SECONDS * config.sampling_rate / math.prod(config.upsample_rates)
        return Wrapped(
            {"forward": method},
            {"get_sampling_rate": config.sampling_rate},
            {"attention_mask": Implied("constant", 1)},
            max_data_size=math.ceil(frames),
        )

    def _call(self, input_ids: Tensor) -> Call:
        """Without noise, since the file draws other numbers than PyTorch."""
        speakers = self.model.config.num_speakers
        last = {"speaker_id": torch.tensor([speakers - 1])} if speakers > 1 else {}
        return {"input_ids": input_ids, "variation": torch.tensor(0.0), **last}

    def theirs(self, model: Any, case: Call) -> list[Tensor]:
        model.noise_scale = model.noise_scale_duration = 0.0
        speaker = int(case["speaker_id"]) if "speaker_id" in case else None
        return [model(case["input_ids"], speaker_id=speaker, return_dict=True).waveform]

    def ours(self, run: Run, case: Call) -> list[Tensor]:
        return by_keyword(run, case)

    def trial(self) -> HubTrial:
        notes = [] if self.tokenizer else [no_raw_input("tokenizer")]
        return HubTrial(self.cases, self.theirs, self.ours, notes=notes)

    def whole_trial(self) -> HubTrial | None:
        if not self.tokenizer or self.options.disable_dynamic_shapes:
            return None
        tokens = self.tokenizer(library.SHORT_TEXT, return_tensors="pt")["input_ids"]
        # A tokenizer drops the letters that its language lacks.
        if not tokens.numel():
            return None
        call = self._call(tokens[:, : self.options.max_seq_len or _TOKENS])
        return HubTrial({"a text": call}, self.theirs, self.ours, "transformers from raw text")

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        raise UncloneError("Speech is not quantized, so --samples has no use. Leave it out.")
