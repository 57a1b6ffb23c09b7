"""Lets a program take an image as a camera gives it: uint8, with the channels last."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization.exporting import export_like
from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.workload import Run, Workload
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.errors import UncloneError

_CHANNELS = (1, 3, 4)
# Resizing overshoots a little.
_STRAY_STEPS = 8


class CameraInput:
    def __init__(self, methods: Mapping[str, ExportedProgram], settings: Quantization) -> None:
        found = [
            (name, position, fake.shape[1])
            for name, method in methods.items()
            for position, fake in enumerate(user_inputs(method))
            if isinstance(fake, Tensor) and fake.dtype == torch.float32 and fake.dim() == 4
            if isinstance(fake.shape[1], int) and fake.shape[1] in _CHANNELS
        ]
        if len(found) != 1:
            raise UncloneError(
                "--uint8-image needs one float32 input of shape [batch, channels, height, width] "
                f"with 1, 3 or 4 channels, but the model has {len(found)}."
            )
        ((self._method, self._position, channels),) = found
        mean = torch.tensor(settings.pixel_mean or [0.0], dtype=torch.float32)
        spread = torch.tensor(settings.pixel_std or [1.0], dtype=torch.float32)
        if not {len(mean), len(spread)} <= {1, channels}:
            raise UncloneError(
                f"The image has {channels} channels. Give --pixel-mean and --pixel-std one "
                "number, or one for each."
            )
        self._scale, self._shift = 1 / (255 * spread), -mean / spread
        self._is_flipped = settings.flip_channels

    def _exact_pixels(self, image: Tensor) -> Tensor:
        image = image.flip(1) if self._is_flipped else image
        return (image.permute(0, 2, 3, 1) - self._shift) / self._scale

    def _pixels(self, image: Tensor) -> Tensor:
        return self._exact_pixels(image).round().clamp(0, 255).to(torch.uint8).contiguous()

    def checking(self, workload: Workload) -> Workload:
        """The same workload, but it refuses a sample that no camera could have given."""
        return self._passing_through(workload, self._checked)

    def driving(self, workload: Workload) -> Workload:
        """The same workload, for the programs that `added_to` gives."""
        return self._passing_through(workload, self._pixels)

    def _checked(self, image: Tensor) -> Tensor:
        least, most = self._exact_pixels(image).aminmax()
        if least < -_STRAY_STEPS or most > 255 + _STRAY_STEPS:
            raise UncloneError(
                f"As pixels, a sample goes from {least:.0f} to {most:.0f}, and not from 0 to 255. "
                "Give the --pixel-mean and --pixel-std that the model expects."
            )
        return image

    def _passing_through(self, workload: Workload, change: Callable[[Tensor], Tensor]) -> Workload:
        def drive(run: Run, sample: Any) -> list[Tensor]:
            def run_changed(method: str, *given: Any) -> Any:
                inputs = list(given)
                if method == self._method:
                    inputs[self._position] = change(inputs[self._position])
                return run(method, *inputs)

            return workload.drive(run_changed, sample)

        return dataclasses.replace(workload, drive=drive)

    def added_to(self, methods: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
        program = methods[self._method]
        module = program.module(check_guards=False)
        graph = module.graph
        placeholders = graph.find_nodes(op="placeholder")
        pixels = placeholders[self._position]
        readers = list(pixels.users)
        module.register_buffer("pixel_scale", self._scale)
        module.register_buffer("pixel_shift", self._shift)
        with graph.inserting_before(placeholders[-1].next):
            image = graph.call_function(aten.to.dtype, (pixels, torch.float32))
            image = graph.call_function(aten.mul.Tensor, (image, graph.get_attr("pixel_scale")))
            image = graph.call_function(aten.add.Tensor, (image, graph.get_attr("pixel_shift")))
            image = graph.call_function(aten.permute.default, (image, [0, 3, 1, 2]))
            if self._is_flipped:
                image = graph.call_function(aten.flip.default, (image, [1]))
            image = graph.call_function(aten.contiguous.default, (image,))
        for reader in readers:
            reader.replace_input_with(pixels, image)
        # A plain module, without the hook that checks inputs against the old shapes.
        edited = torch.fx.GraphModule(module, graph)
        return {
            **methods,
            self._method: export_like(edited, program, {self._position: self._pixels}),
        }
