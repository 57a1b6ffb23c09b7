"""Image classifiers, encoders and detectors, at the sizes that their processors give."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library, limits, samples
from unclone.scripts.huggingface.kind import Exportable, Wrapped, Wrapper, is_encoder_decoder
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.samples import Parts, Sampling
from unclone.scripts.huggingface.single_calls import Call, SingleCallModel, by_keyword, main_result
from unclone.scripts.huggingface.trials import HubTrial, some_floats

IMPLIED = {"pixel_mask": Implied("constant", 1)}
# For a model that says nothing of its size.
_USUAL_SIDE = 224
# A backbone halves each side five times, and export takes a size of 1 for a special case.
_LEAST_SIDE = 33
# Heights and widths of raw images. A processor that limits its sides does so for a panorama.
_SQUARE, _PHOTOGRAPH, _PANORAMA, _WIDER = (300, 300), (360, 640), (100, 800), (100, 1600)


class ImageEncoder(Wrapper):
    def forward(self, pixel_values: Tensor) -> Any:
        return main_result(self.model(pixel_values=pixel_values, return_dict=True))


def _vision_config(config: Any) -> Any:
    return getattr(config, "vision_config", None) or config


class ImageInputs:
    """An image model's example, its dynamic sizes, and an image as its processor gives it."""

    def __init__(self, model: Any, options: HuggingFaceOptions) -> None:
        config = _vision_config(model.config)
        self._processor = library.image_processor(model.config.name_or_path)
        self._channels, self._dtype = getattr(config, "num_channels", 3), model.dtype
        self.dynamic_shapes, self._raw_sides = None, _SQUARE
        size = options.image_size or getattr(config, "image_size", None) or _USUAL_SIDE
        sides = most = (size, size) if isinstance(size, int) else tuple(size)
        if self._processor and not options.image_size:
            sides = most = self._sides_for(_SQUARE)
            if self._sides_for(_PHOTOGRAPH) == sides:
                self._raw_sides = _PHOTOGRAPH
            elif not options.disable_dynamic_shapes:
                self._raw_sides, most = _PHOTOGRAPH, self._largest_sides(model.config, sides)
                # Verification calls the example several times. Equal sides would share a symbol.
                sides = (min(sides[0], _USUAL_SIDE - 1), min(sides[1], _USUAL_SIDE))
                ranges = (Dim.DYNAMIC(min=min(_LEAST_SIDE, side - 1), max=side) for side in most)
                self.dynamic_shapes = (dict(enumerate(ranges, start=2)),)
        if isinstance(patch := getattr(config, "patch_size", None), int):
            patches = most[0] * most[1] // patch**2
            if not hasattr(config, "window_size") and hasattr(config, "num_attention_heads"):
                limits.require_room_to_attend(config, 1, patches, "--image_size")
        self.example = some_floats((1, self._channels, *sides), model.dtype)

    def _prepared(self, sides: tuple[int, ...]) -> dict[str, Tensor]:
        image = library.some_image(sides[0], sides[1], self._channels)
        given = dict(self._processor(images=image, return_tensors="pt"))
        return given | {"pixel_values": given["pixel_values"].to(self._dtype)}

    def _sides_for(self, raw: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._prepared(raw)["pixel_values"].shape[2:])

    def _largest_sides(self, config: Any, square: tuple[int, ...]) -> tuple[int, ...]:
        wide, tall = (self._sides_for(_PANORAMA[::step]) for step in (1, -1))
        if self._sides_for(_WIDER)[1] > wide[1]:
            reason = "has a processor that gives images of any size, and a file needs a limit"
            raise Unsupported(config, reason, "Give --image_size, and resize images to that.")
        return tuple(map(max, square, wide, tall))

    @property
    def raw(self) -> Any:
        return library.some_image(*self._raw_sides, self._channels)

    def from_raw(self, options: HuggingFaceOptions) -> dict[str, Tensor] | str:
        """What the processor makes of `raw`, or why the file cannot be given that."""
        if self._processor is None:
            return "The model has no image processor, so no raw image was tried."
        given = self._prepared(self._raw_sides)
        if options.image_size and given["pixel_values"].shape != self.example.shape:
            return "The model's processor gives another size than --image_size. Resize yourself."
        return given


def pixel_statistics(config: Any) -> dict[str, Any]:
    """What the processor does to a pixel, for `Quantization`. It is measured, and not read from
    the processor's settings, of which each kind has its own."""
    from PIL import Image

    if (processor := library.image_processor(config.name_or_path)) is None:
        raise UncloneError(
            "The model has no image processor, which would say what it does to a pixel. "
            "Save that with the model, or leave --uint8-image out."
        )
    mode = "L" if getattr(_vision_config(config), "num_channels", 3) == 1 else "RGB"

    def of(*colour: int) -> Tensor:
        image = Image.new(mode, _SQUARE, colour[: len(mode)])
        pixels = processor(images=image, return_tensors="pt")["pixel_values"][0].double()
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black, colour = of(0, 0, 0), (40, 130, 220)
    span = of(255, 255, 255) - black
    found = (of(*colour) - black) / span * 255
    for flips in (False, True):
        order = [0] if flips else []
        if torch.allclose(found.flip(order), found.new_tensor(colour[: len(mode)]), atol=0.1):
            mean, spread = ((values / span).flip(order).tolist() for values in (-black, 1))
            flipping = {"flip_channels": True} if flips else {}
            return {"pixel_mean": mean, "pixel_std": spread, **flipping}
    reason = "has a processor that does more to a pixel than to scale and shift it"
    raise Unsupported(config, reason, "Leave --uint8-image out.")


class ImageModel(SingleCallModel):
    called = "image models"
    flags: ClassVar[tuple[str, ...]] = ("image_size",)

    @staticmethod
    def own_task(config: Any) -> str | None:
        return "image-classification" if _is_timm_classifier(config) else None

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        # A detector's decoder runs once, inside its forward.
        is_one_call = task == "object-detection" or not is_encoder_decoder(model)
        return model.main_input_name == "pixel_values" and is_one_call

    def wrap(self) -> Wrapped:
        self.inputs = ImageInputs(self.model, self.options)
        image, shapes = self.inputs.example, self.inputs.dynamic_shapes
        self.cases = {"an image": {"pixel_values": image}, "its negative": {"pixel_values": -image}}
        method = Exportable(ImageEncoder(self.model), (image,), self.outputs, shapes)
        return Wrapped({"forward": method}, implied=IMPLIED)

    def trial(self) -> HubTrial:
        given = self.inputs.from_raw(self.options)
        return replace(super().trial(), notes=[given] if isinstance(given, str) else [])

    def whole_trial(self) -> HubTrial | None:
        if isinstance(given := self.inputs.from_raw(self.options), str):
            return None
        sides = "×".join(map(str, given["pixel_values"].shape[2:]))
        calls, where = {"a raw image": given}, f"from a raw image, at {sides} pixels"
        if _is_timm_classifier(self.model.config) and self.task == "image-classification":
            return HubTrial(calls, self._timms_call, by_keyword, f"timm {where}")
        return HubTrial(calls, self.theirs, by_keyword, f"transformers {where}")

    def _timms_call(self, model: Any, _: Call) -> list[Tensor]:
        """timm's own model, behind timm's own transform."""
        import timm

        name = model.config.name_or_path
        source = f"{'local-dir' if os.path.isdir(name) else 'hf-hub'}:{name}"
        own = timm.create_model(source, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own))
        return [own(transform(self.inputs.raw)[None]).to(model.dtype)]

    def read_samples(self, path: Path, sampling: Sampling) -> Parts:
        def read(most: int) -> list[list[Call]]:
            found = samples.images(path, sampling.name, sampling.shape("forward"), most)
            return [[{"pixel_values": image}] for image in found]

        return sampling.by_class(path, "image", self.classifies, read)

    def pixel_statistics(self) -> dict[str, Any]:
        return pixel_statistics(self.model.config)


def _is_timm_classifier(config: Any) -> bool:
    return hasattr(config, "pretrained_cfg") and bool(config.num_labels)
