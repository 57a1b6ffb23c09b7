"""CLIP and its like: a method for images and one for texts, whose embeddings can be compared."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from unclone.backends.quantization.settings import COSINE
from unclone.backends.quantization.workload import Run
from unclone.scripts.huggingface import pretrained, samples
from unclone.scripts.huggingface.kind import Exportable, Kind, Wrapped, Wrapper
from unclone.scripts.huggingface.kinds import images, text_encoders
from unclone.scripts.huggingface.options import IMAGES_AND_TEXTS
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import Call
from unclone.scripts.huggingface.trials import HubTrial, no_raw_input


def _of_unit_length(outputs: Any) -> Tensor:
    features = outputs if isinstance(outputs, Tensor) else outputs.pooler_output
    # The sum of squares could overflow float16.
    return nn.functional.normalize(features.float(), dim=-1).to(features.dtype)


class ImageEmbedder(Wrapper):
    def forward(self, pixel_values: Tensor) -> Tensor:
        return _of_unit_length(self.model.get_image_features(pixel_values=pixel_values))


class TextEmbedder(Wrapper):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        return _of_unit_length(self.model.get_text_features(**given))


def _by_keyword(run: Run, given: Call) -> list[Tensor]:
    """Both methods get all that the processor gave."""
    return [run(method, **given) for method in ("image_encoder", "text_encoder")]


class DualEncoder(Kind):
    called = "CLIP and its like"
    flags = ("max_seq_len", "max_batch_size", "image_size")

    @staticmethod
    def own_task(config: Any) -> str | None:
        classes: Any = transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING
        dual = classes.get(type(config), None)
        is_whole = dual and pretrained.architecture(config) in ("", dual.__name__)
        return IMAGES_AND_TEXTS if is_whole else None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return task == IMAGES_AND_TEXTS

    def wrap(self) -> Wrapped:
        model, self.length = self.model, text_encoders.library_length(self)
        sizes = replace(self.options, max_seq_len=self.length)
        self.pixels = pixels = images.ImageInputs(model, self.options)
        self.texts = texts = text_encoders.TextInputs(model.config.get_text_config(), sizes, False)
        pairs = zip(texts.calls.items(), (pixels.example, -pixels.example), strict=False)
        self.cases = {name: {"pixel_values": image} | text for (name, text), image in pairs}
        methods = {
            "image_encoder": Exportable(
                ImageEmbedder(model), (pixels.example,), ("image_embeds",), pixels.dynamic_shapes
            ),
            "text_encoder": Exportable(
                TextEmbedder(model), texts.example, ("text_embeds",), texts.dynamic_shapes
            ),
        }
        scale, bias = (getattr(model, name, None) for name in ("logit_scale", "logit_bias"))
        facts = {
            "get_max_seq_len": self.length,
            "get_logit_scale": None if scale is None else scale.float().exp().item(),
            "get_logit_bias": None if bias is None else bias.item(),
        }
        return Wrapped(methods, facts, text_encoders.implied(model) | images.IMPLIED)

    def theirs(self, model: Any, case: Call) -> list[Tensor]:
        outputs = model(**case, return_dict=True)
        return [outputs.image_embeds, outputs.text_embeds]

    def ours(self, run: Run, case: Call) -> list[Tensor]:
        pixels, *text = case.values()
        return [run("image_encoder", pixels), run("text_encoder", *text)]

    def whole_trial(self) -> HubTrial:
        notes, texts = [], self.texts.longest
        if isinstance(image := self.pixels.from_raw(self.options), str):
            notes.append(image)
            image = {"pixel_values": self.pixels.example / 2}
        if self.tokenizer is None:
            notes.append(no_raw_input("tokenizer"))
        else:
            texts = text_encoders.library_calls(self, self.length)
        name, longest = next(iter(texts.items()))
        raw = "" if notes else " from a raw image and text,"
        subject = f"transformers{raw} at {self.length:,} tokens"
        return HubTrial({name: image | longest}, self.theirs, _by_keyword, subject, notes)

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        def calls(pairs: Iterable[Any]) -> list[Call]:
            return [
                {"pixel_values": image} | sampling.in_a_batch("text_encoder", text)
                for image, text in pairs
            ]

        pictures = samples.images(path, sampling.name, sampling.shape("image_encoder"))
        texts = samples.captions(path, sampling.name, sampling.lengths("text_encoder")[1])
        # Split apart, since the fewer kind is repeated, and must not both calibrate and measure.
        fitted, held_out = zip(sampling.split(pictures), sampling.split(texts), strict=True)
        repeated = zip(*map(itertools.cycle, fitted), strict=False)
        calibration = calls(itertools.islice(repeated, max(map(len, fitted))))
        return calibration, calls(zip(*held_out, strict=False))

    def measure(self) -> str:
        return COSINE

    def measured(self, results: list[Tensor], case: Call) -> list[Tensor]:
        return [torch.cat(results).float()]

    def pixel_statistics(self) -> dict[str, Any]:
        return images.pixel_statistics(self.model.config)
