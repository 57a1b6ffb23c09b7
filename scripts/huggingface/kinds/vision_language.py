"""Language models with images in their text, as the methods that `MultimodalRunner` calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from unclone.backends.quantization.workload import RANDOM, Run
from unclone.fx_passes.core import compat
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library, samples
from unclone.scripts.huggingface.kind import Exportable, Wrapped, Wrapper
from unclone.scripts.huggingface.kinds.decoders import CausalModel, Decoder, Text
from unclone.scripts.huggingface.options import IMAGES_IN_TEXT, HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.trials import HubTrial, no_raw_input, some_floats, some_tokens

# Their processor cuts an image into tiles, each of which is an image to the file.
_TILED = ("idefics3", "smolvlm")
# The tokens of an image see each other, and so also later ones.
_SEES_AHEAD = ("gemma3",)
_COVERED = (*_TILED, *_SEES_AHEAD, "llava")
# Each takes seconds to encode.
_MOST_SAMPLES, _ANSWER_TOKENS = 24, 96
_QUESTIONS = ("Describe this image in detail.", "What do you see, and what might happen next?")


def _with_column(model: Any, rows: Tensor, is_image: bool) -> Tensor:
    """The runner hands the decoder nothing but rows. So a last column says how far each sees."""
    if model.config.model_type not in _SEES_AHEAD:
        return rows
    count = rows.shape[1]
    ahead = torch.arange(count - 1, -1, -1) if is_image else torch.zeros(count)
    return torch.cat([rows, ahead.to(rows.dtype)[None, :, None]], 2)


class VisionEncoder(Wrapper):
    def forward(self, pixel_values: Tensor) -> Tensor:
        """The runner gives no float16."""
        body, pixels = self.model.model, pixel_values.to(self.model.dtype)
        if self.model.config.model_type in _TILED:
            # `get_image_features` would look for tiles that only pad a batch.
            rows = body.connector(body.vision_model(pixels).last_hidden_state)
        else:
            rows = body.get_image_features(pixels, return_dict=True).pooler_output[0][None]
        return _with_column(self.model, rows, is_image=True)


class TokenEmbedding(Wrapper):
    def forward(self, input_ids: Tensor) -> Tensor:
        rows = self.model.get_input_embeddings()(input_ids)
        return _with_column(self.model, rows, is_image=False)


class _RowDecoder(Decoder):
    """Takes what either of those gives, in place of tokens."""

    def _some_token(self) -> Tensor:
        return TokenEmbedding(self.model)(super()._some_token())

    def _call(self, input_ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        rows, given = input_ids, {self._argument: cache}
        if self.model.config.model_type in _SEES_AHEAD:
            last = positions + rows[0, :, -1].long()
            compat.assert_tensor(last.amax() == positions[-1], "an image comes in one call")
            slots = torch.arange(cache.layers[0].max_cache_len)
            is_open = slots <= last[:, None]
            is_near = slots > positions[:, None] - self.model.config.text_config.sliding_window
            masks = {"full_attention": is_open, "sliding_attention": is_open & is_near}
            given["attention_mask"] = {kind: mask[None, None] for kind, mask in masks.items()}
            rows = rows[..., :-1]
        return self.model(inputs_embeds=rows, use_cache=True, return_dict=True, **given).logits


class _Named(nn.Module):
    """Gives the decoder's first input its name."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, inputs_embeds: Tensor, cache_position: Tensor) -> Tensor:
        return self.decoder(inputs_embeds, cache_position)


def _obstacle(config: Any) -> str:
    text = config.get_text_config()
    if "mrope" in str(getattr(text, "rope_parameters", "")) or "Qwen" in type(config).__name__:
        return "gives an image's tokens a row and a column, and the runner only counts positions"
    if getattr(text, "cross_attention_layers", None) or config.is_encoder_decoder:
        return "attends to images beside its text, and the runner can only put them into it"
    return f"is a vision-language model, of which hf: covers {', '.join(_COVERED)}"


class VisionLanguageModel(CausalModel):
    """A sample is a `Text` whose last piece is an answer, and only that is measured."""

    called = "vision-language models"
    has_texts = False
    # SmolVLM makes over a thousand tokens of one photograph.
    usual_slots, usual_logits, decoder = 2048, "last", _RowDecoder

    @staticmethod
    def load(config: Any, task: str, options: HuggingFaceOptions) -> Any:
        if task == IMAGES_IN_TEXT and config.model_type not in _COVERED:
            remedy = "Choose another model."
            if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                remedy = "For its language model alone, give --task text-generation."
            raise Unsupported(config, _obstacle(config), remedy)
        if task == IMAGES_IN_TEXT and config.vision_config.model_type == "pixtral":
            raise Unsupported(config, "takes images of any size, with tokens between their rows")
        return None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return task == IMAGES_IN_TEXT

    def wrap(self) -> Wrapped:
        model, wrapped, vision = self.model, super().wrap(), self.model.config.vision_config
        self.processor = library.processor(model.config.name_or_path)
        self.image_token = model.config.image_token_id
        self.shape = (vision.num_channels, vision.image_size, vision.image_size)
        encoder, embedding, text = VisionEncoder(model), TokenEmbedding(model), wrapped.methods
        pixels, (tokens, positions) = (
            some_floats((1, *self.shape), torch.float32),
            text["forward"].inputs,
        )
        with torch.no_grad():
            self.image_tokens, rows = encoder(pixels).shape[1], embedding(tokens)
        if self.image_tokens > self.most_at_once:
            raise UncloneError(
                f"An image has {self.image_tokens} tokens, which come in one call, and this file "
                f"would take {self.most_at_once}. Raise --max_prompt_len or --max_seq_len, and "
                "leave --disable_dynamic_shapes out."
            )
        decoder, shapes = text["forward"], text["forward"].dynamic_shapes
        methods = {
            "vision_encoder": Exportable(encoder, (pixels,), ("inputs_embeds",)),
            "token_embedding": Exportable(
                embedding, (tokens,), ("inputs_embeds",), shapes and shapes[:1]
            ),
            "text_decoder": replace(
                decoder, module=_Named(decoder.module), inputs=(rows, positions)
            ),
        }
        return replace(wrapped, methods=methods)

    def _call(self, run: Run, tokens: Tensor, start: int) -> Tensor:
        return self._decode(run, run("token_embedding", tokens), start)

    def _decode(self, run: Run, rows: Tensor, start: int) -> Tensor:
        return run("text_decoder", rows, torch.arange(start, start + rows.shape[1]))

    def _fed(self, run: Run, text: Text) -> Iterator[Tensor]:
        images = iter(text.more["pixel_values"].reshape(-1, 1, *self.shape) if text.more else ())
        for start, end in itertools.pairwise(text.edges):
            if text.more and text.tokens[0, start] == self.image_token:
                yield self._decode(run, run("vision_encoder", next(images).float()), start)
            else:
                yield self._call(run, text.tokens[:, start:end], start)

    def _with_images(self, given: Mapping[str, Tensor], turns: set[int]) -> Text:
        """Each image is a piece. `given` is what a processor gives."""
        tokens = given["input_ids"]
        if (count := tokens.shape[1]) > self.slots:
            raise UncloneError(
                f"A question with an image takes {count:,} tokens. Raise --max_seq_len to that."
            )
        starts = (tokens[0] == self.image_token).nonzero()[:: self.image_tokens, 0].tolist()
        turns = turns | {*starts, *(start + self.image_tokens for start in starts)}
        more = {name: one for name, one in given.items() if name != "input_ids"}
        more["pixel_values"] = more["pixel_values"].to(self.model.dtype)
        return Text.in_turns(tokens, turns, self.most_at_once)._replace(more=more)

    def _random_text(self, images: int) -> Text:
        """Two tokens before each image, and up to three after the last."""
        each = self.image_tokens + 2
        count = min(self.slots, images * each + 3)
        tokens, places = some_tokens(self.config, count), torch.arange(count)
        tokens = tokens.masked_fill(tokens == self.image_token, self.image_token - 1 or 1)
        is_image = (places % each >= 2) & (places < images * each)
        pixels = some_floats((images, *self.shape), torch.float32)
        given = {
            "input_ids": tokens.masked_fill(is_image, self.image_token),
            "pixel_values": pixels,
        }
        if self.model.config.model_type in _TILED:
            given["pixel_values"] = pixels[None]
        if self.model.config.model_type in _SEES_AHEAD:
            given["token_type_ids"] = is_image[None].long()
        return self._with_images(given, {count - 1})

    def _question(self, image: Any, words: str, tiles_across: int) -> dict[str, Tensor]:
        processor, side = self.processor, self.shape[1]
        content = [{"type": "image"}, {"type": "text", "text": words}]
        prompt = f"{getattr(processor, 'boi_token', processor.image_token)} {words}"
        if processor.chat_template:
            messages = [{"role": "user", "content": content}]
            prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        settings: dict[str, Any] = {
            "return_tensors": "pt",
            "add_special_tokens": not processor.chat_template,
        }
        if self.model.config.model_type in _TILED:
            settings["size"] = {"longest_edge": tiles_across * side}
            settings["do_image_splitting"] = tiles_across > 1
        given = dict(processor(text=[prompt], images=[[image]], **settings))
        del given["attention_mask"]
        return given

    def trial(self) -> HubTrial:
        trial = super().trial()
        fit_two = 2 * (self.image_tokens + 2) < self.slots
        return replace(
            trial, cases={"a text with images": self._random_text(1 + fit_two), **trial.cases}
        )

    def whole_trial(self) -> HubTrial:
        trial = super().whole_trial()
        if not self.processor:
            return replace(trial, notes=[*trial.notes, no_raw_input("processor")])
        image, name = library.some_image(45, 100), "a question about an image"
        given = self._question(image, library.SHORT_TEXT, 2)
        if given["input_ids"].shape[1] > self.slots:
            given = self._question(image, library.SHORT_TEXT, 1)
        question = self._with_images(given, set())

        def theirs(model: Any, text: Text) -> Any:
            return self._their_logits(model, text) if text.more else trial.theirs(model, text)

        def ours(run: Run, text: Text) -> Any:
            if not text.more:
                return trial.ours(run, text)
            return self._our_logits(run, text)[..., : self.config.vocab_size]

        subject = trial.subject.replace("raw text", "a raw image and text")
        return HubTrial({name: question, **trial.cases}, theirs, ours, subject, trial.notes)

    def theirs(self, model: Any, case: Any) -> list[Tensor]:
        text, answer = case
        logits = model(text.tokens, use_cache=False, return_dict=True, **text.more).logits
        return [logits[:, -answer:]]

    def ours(self, run: Run, case: Any) -> list[Tensor]:
        text, answer = case
        logits = torch.cat([*self._fed(run, text)], 1)
        return [logits[:, -answer:, : self.config.vocab_size]]

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        """Each image gets a question, and the float model's own answer."""
        if not self.processor:
            raise UncloneError(f"Samples need the model's processor, and {sampling.name} has none.")
        images, found = samples.photographs(path, _MOST_SAMPLES), []
        questions = itertools.cycle(samples.questions(path) or _QUESTIONS)
        for number, (image, words) in enumerate(zip(images, questions, strict=False), start=1):
            sampling.progress(f"answering sample {number} of {len(images)}")
            given = self._question(image, words, 1)
            asked = self._with_images(given, set()).edges[-1]
            count = max(1, min(_ANSWER_TOKENS, self.slots - asked))
            settings = {"do_sample": False, "num_beams": 1, "max_new_tokens": count}
            tokens = sampling.model.generate(
                **given, **settings, suppress_tokens=[self.image_token]
            )[:, :-1]
            given["input_ids"], end = tokens, tokens.shape[1]
            if "token_type_ids" in given:
                given["token_type_ids"] = (tokens == self.image_token).long()
            found.append((self._with_images(given, {*range(asked, end)}), end - asked + 1))
        return sampling.split(found)

    def own_samples(self, sampling: Sampling) -> tuple[str, Parts]:
        found = [(self._random_text(1), 2)]
        return RANDOM, (found, found)
