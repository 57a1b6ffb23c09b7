"""A detector together with its processor's post-processing, which --threshold asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unclone.backends.quantization.workload import Run
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.kind import Exportable, Wrapped, Wrapper
from unclone.scripts.huggingface.kinds.images import ImageModel
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.single_calls import Call, by_keyword
from unclone.scripts.huggingface.trials import HubTrial

_RESULTS = ("boxes", "scores", "labels")
# The height and width to which the trials scale their boxes.
_SIDES = [[480, 640]]


class Detections(Wrapper):
    def __init__(self, model: Any, processor: Any, threshold: float) -> None:
        super().__init__(model)
        self._process, self._threshold = processor.post_process_object_detection, threshold

    def forward(self, pixel_values: Tensor, target_sizes: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(pixel_values=pixel_values, return_dict=True)
        (found,) = self._process(outputs, threshold=self._threshold, target_sizes=target_sizes)
        return tuple(found[name] for name in _RESULTS)


def _comparable(boxes: Tensor, scores: Tensor, labels: Tensor) -> list[Tensor]:
    """Each behind a row of ones, so that a result without detections has something to measure."""
    return [torch.cat([x.new_ones(1, *x.shape[1:]), x]).float() for x in (boxes, scores, labels)]


class Detector(ImageModel):
    called = "detectors"
    flags = (*ImageModel.flags, "threshold")

    @staticmethod
    def matches(model: Any, task: str) -> bool:
        return task == "object-detection" and ImageModel.matches(model, task)

    def wrap(self) -> Wrapped:
        wrapped, config = super().wrap(), self.model.config
        if self.options.threshold is None:
            return wrapped
        if self.is_quantized or self.model.dtype != torch.float32:
            raise UncloneError(
                "Rounding changes which boxes pass --threshold, so they could not be compared with "
                "the original's. Leave that out, or the flags for quantization and --dtype."
            )
        self._processor = library.image_processor(config.name_or_path)
        if not hasattr(self._processor, "post_process_object_detection"):
            reason = "has no image processor that turns its results into boxes"
            raise Unsupported(config, reason, "Leave --threshold out.")
        network, shapes = wrapped.methods["forward"], self.inputs.dynamic_shapes
        whole = Detections(self.model, self._processor, self.options.threshold)
        inputs = *network.inputs, torch.tensor(_SIDES)
        method = Exportable(whole, inputs, _RESULTS, shapes and (*shapes, None))
        return replace(wrapped, methods={"forward": method})

    def theirs(self, model: Any, case: Call) -> list[Tensor]:
        if (threshold := self.options.threshold) is None:
            return super().theirs(model, case)
        process = self._processor.post_process_object_detection
        (found,) = process(model(**case), threshold=threshold, target_sizes=_SIDES)
        return _comparable(*(found[name] for name in _RESULTS))

    def ours(self, run: Run, case: Call) -> list[Tensor]:
        if self.options.threshold is None:
            return super().ours(run, case)
        return _comparable(*by_keyword(run, case | {"target_sizes": torch.tensor(_SIDES)}))

    def whole_trial(self) -> HubTrial | None:
        trial = super().whole_trial()
        return (
            trial if not trial or self.options.threshold is None else replace(trial, ours=self.ours)
        )
