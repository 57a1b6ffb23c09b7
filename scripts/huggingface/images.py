"""Image classifiers, encoders and detectors, at the sizes that their processors give."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from unclone.backends.runtime.keywords import Implied
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library, limits
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.huggingface.trials import (
    KeywordCalls,
    Results,
    SingleCalls,
    main_result,
    result_names,
    some_floats,
)
from unclone.scripts.huggingface.wrapping import Exportable, Unsupported, Wrapped

IMPLIED = {"pixel_mask": Implied("constant", 1)}
# For a model that says nothing of its size.
_USUAL_SIDE = 224
# A backbone halves each side five times, and export takes a size of 1 for a special case.
_LEAST_SIDE = 33
# Heights and widths of raw images. A processor that limits its sides does so for a panorama.
_SQUARE, _PHOTOGRAPH, _PANORAMA, _WIDER = (300, 300), (360, 640), (100, 800), (100, 1600)


class ImageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return main_result(self.model(pixel_values=pixel_values, return_dict=True))


class ImageInputs:
    """An image model's example, its dynamic sizes, and an image as its processor gives it."""

    def __init__(self, model: Any, options: HuggingFaceOptions) -> None:
        config = getattr(model.config, "vision_config", None) or model.config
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


def is_timm_classifier(config: Any) -> bool:
    return hasattr(config, "pretrained_cfg") and bool(config.num_labels)


def drop_repeated_setting(config: Any) -> None:
    """timm saves a fine-tuned model's number of classes twice, and transformers fails on that."""
    if hasattr(config, "pretrained_cfg") and config.model_args:
        config.model_args.pop("num_classes", None)


@dataclass
class TimmCalls(KeywordCalls):
    """The reference is timm's own model behind timm's own transform."""

    image: Any = None

    def theirs(self, model: Any) -> Results:
        import timm

        name = model.config.name_or_path
        source = f"{'local-dir' if os.path.isdir(name) else 'hf-hub'}:{name}"
        own = timm.create_model(source, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own))
        return self._results(lambda _: own(transform(self.image)[None]).to(model.dtype))


def pixel_statistics(config: Any) -> dict[str, Any]:
    """What the processor does to a pixel, for `Quantization`. It is measured, and not read from
    the processor's settings, of which each kind has its own."""
    from PIL import Image

    if (processor := library.image_processor(config.name_or_path)) is None:
        raise UncloneError(
            "The model has no image processor, which would say what it does to a pixel. "
            "Save that with the model, or leave --uint8-image out."
        )
    vision = getattr(config, "vision_config", None) or config
    mode = "L" if getattr(vision, "num_channels", 3) == 1 else "RGB"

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


def wrap(model: Any, options: HuggingFaceOptions, task: str) -> Wrapped:
    if options.max_seq_len:
        raise UncloneError("This is an image model. Leave --max_seq_len out.")
    inputs = ImageInputs(model, options)
    image, given = inputs.example, inputs.from_raw(options)
    method = Exportable(ImageModel(model), (image,), result_names(task), inputs.dynamic_shapes)
    calls = {"an image": {"pixel_values": image}, "its negative": {"pixel_values": -image}}
    if isinstance(given, str):
        return Wrapped({"forward": method}, SingleCalls(calls, [given]), None, implied=IMPLIED)
    raw, sides = {"a raw image": given}, "×".join(map(str, given["pixel_values"].shape[2:]))
    whole = KeywordCalls(raw, subject=f"transformers from a raw image, at {sides} pixels")
    if is_timm_classifier(model.config) and options.task in (None, "image-classification"):
        subject = f"timm from a raw image, at {sides} pixels"
        whole = TimmCalls(raw, subject=subject, image=inputs.raw)
    return Wrapped({"forward": method}, SingleCalls(calls), whole, implied=IMPLIED)
