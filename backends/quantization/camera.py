"""Lets a program take an image as a camera gives it: uint8, with the channels last."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from unclone.backends.quantization.settings import Quantization
from unclone.backends.quantization.workload import Run, Workload
from unclone.backends.runtime.samples import user_inputs
from unclone.fx_passes.conditions import size_conditions
from unclone.fx_passes.core import compat, programs, shapes
from unclone.fx_passes.core.builder import aten
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options, Rewriter

_CHANNELS = (1, 3, 4)
_NHWC = (0, 2, 3, 1)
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
        return (image.permute(_NHWC) - self._shift) / self._scale

    def _pixels(self, image: Tensor) -> Tensor:
        return self._exact_pixels(image).round().clamp(0, 255).to(torch.uint8).contiguous()

    def checking(self, workload: Workload) -> Workload:
        """The same workload, but it refuses a sample that no camera could have given."""
        return self._passing_through(workload, self._checked)

    def driving(self, workload: Workload) -> Workload:
        """The same workload, for the programs that `add_to` has changed."""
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

    def add_to(self, methods: Mapping[str, ExportedProgram]) -> None:
        """Edits functional programs in place."""
        program = methods[self._method]
        inputs = list(programs.user_inputs(program))
        pixels, conditions = inputs[self._position], size_conditions.of(program)
        readers, floats = list(pixels.users), shapes.value(pixels)
        with compat.faking(compat.fake_mode_of([floats])):
            pixels.meta["val"] = floats.new_empty(floats.permute(_NHWC).shape, dtype=torch.uint8)
        rewriter = Rewriter(program, program.graph_module, Record(), Options())
        build = rewriter.before(inputs[-1].next, pixels)
        image = build(aten._to_copy.default, pixels, dtype=torch.float32)
        image = build(aten.add.Tensor, build(aten.mul.Tensor, image, self._scale), self._shift)
        image = build(aten.permute.default, image, [0, 3, 1, 2])
        image = build(aten.flip.default, image, [1]) if self._is_flipped else image
        order = torch.contiguous_format if shapes.is_contiguous(floats) else torch.channels_last
        image = build(aten.clone.default, image, memory_format=order)
        for reader in readers:
            reader.replace_input_with(pixels, image)
        moved = [size_conditions.permuted(one, self._position, _NHWC) for one in conditions]
        size_conditions.note(program, moved)
        compat.change_input(program, self._position, self._pixels)
        programs.sync_outputs(program)
