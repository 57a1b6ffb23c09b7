"""Compares a file with its model's own library, on a model that no wrapper has touched.

Verifying a file against its exported program cannot show a fault in the wrapper that was exported.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unclone.backends.quantization.layers import Layer
from unclone.backends.quantization.rounding import Rounded
from unclone.backends.quantization.watching import with_rounded_weights
from unclone.backends.quantization.workload import Run
from unclone.backends.verify.closeness import distance, in_pieces, kind_mismatch
from unclone.backends.verify.noise import Noise
from unclone.backends.verify.rounded_caches import as_stored
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface.pretrained import sharing_weights
from unclone.scripts.huggingface.refusals import Unsupported
from unclone.scripts.huggingface.trials import HubTrial, Results

# Errors are shares of a result's spread. This much is always put down to rounding.
_TOLERANCE = 2e-3
_HALF_TOLERANCE, _EIGHT_BIT_TOLERANCE = 0.03, 0.1
# A file may stray this many times as far as transformers does under rounding as coarse as its own.
_ROUNDING_MARGIN, _COARSE_RUNS = 3, 3
# Single rows of a real model stray much further than most, and a few runs may not meet one.
_OUTLIER_MARGIN = 12
# A result without information is off by 1 or more. Near that, most rows get half the margin.
_LARGE_ERROR = 0.7
# A classifier's few logits say nothing of their spread, so they are measured in their own unit.
_FEW_VALUES = 32
# Larger values are taken for the fill of a mask.
_LARGEST_ORDINARY = 6e4


class _Errors(NamedTuple):
    """Over rows, such as the logits of each token."""

    worst: float
    typical: float


@dataclass
class Expectation:
    """What transformers gives in a trial."""

    model_type: str
    trial: HubTrial
    expected: Results
    allowed: _Errors
    rounded: Mapping[Layer, Rounded] | None = None
    cache_dtype: str | None = None
    # From raw input and at the longest input, if this file can be held to the float model.
    whole: Expectation | None = None
    # What that comparison found if it was made before, with the model that was then quantized.
    earlier: tuple[str, ...] = ()

    def check(self, run: Run) -> list[str]:
        """Raise unless `run`, which calls a method by name, agrees. Return lines for the user."""
        try:
            with torch.no_grad():
                actual = self.trial.our_results(run)
            worst, typical = self._agreement(actual)
        except UncloneError as error:
            raise UncloneError(
                f"The file for this {self.model_type} model does not match {self.trial.subject}, "
                f"so nothing was written. {error}"
            ) from error
        rounded = " with the same rounded weights" if self.rounded else ""
        size = f"relative error {typical:.1e}, at most {worst:.1e}"
        verdict = f"Matches {self.trial.subject}{rounded} ({size})."
        later = self.whole.check(run) if self.whole else self.earlier
        return [verdict, *self.trial.notes, *later]

    def _agreement(self, actual: Results) -> _Errors:
        """Raises unless there is any."""
        rows = []
        for name, expected in self.expected.items():
            if problem := kind_mismatch(actual[name], expected):
                raise UncloneError(f"For {name}, its result {problem}.")
            if expected.any() and not actual[name].any():
                raise UncloneError(f"For {name}, its result is all zeros.")
            rows.append(_row_errors(actual[name], expected))
            worst = float(rows[-1].max())
            _require_within(f"For {name}, its result is", worst, self.allowed.worst)
        errors = _over(rows)
        _require_within("Half of its results are", errors.typical, self.allowed.typical)
        return errors

    def with_rounded(self, original: Any, rounded: Mapping[Layer, Rounded]) -> Expectation:
        """For a quantized file, which is held to the model with the same rounded weights."""
        with with_rounded_weights(rounded):
            expected = _own_results(original, self.trial)
            changed = replace(self, expected=expected, rounded=rounded, whole=None)
            to_eight_bits = any(weight.precision.is_dynamic for weight in rounded.values())
            return changed.allowing_for_rounding(original, True) if to_eight_bits else changed

    def of_another(self, model: Any) -> Expectation:
        """For the same file with another adapter, which `model` has."""
        own = replace(self, expected=_own_results(model, self.trial), whole=None, earlier=())
        return own.with_rounded(model, self.rounded) if self.rounded else own

    def with_cache(self, original: Any, dtype: str) -> Expectation:
        """For a file that stores keys and values in this dtype."""
        rounding = replace(self, cache_dtype=dtype, whole=None)
        return rounding.allowing_for_rounding(original, to_eight_bits=False)

    def allowing_for_rounding(self, original: Any, to_eight_bits: bool) -> Expectation:
        """For a file that rounds its activations, to float16 or to eight bits."""
        coarse = _rounding_coarsely(original, to_eight_bits)
        with _RoundedKeysAndValues(self.cache_dtype) if self.cache_dtype else nullcontext():
            runs = [
                _errors(_own_results(coarse, self.trial), self.expected)
                for _ in range(_COARSE_RUNS)
            ]
        least = _EIGHT_BIT_TOLERANCE if to_eight_bits else _HALF_TOLERANCE
        worst, typical = (
            max(least, _ROUNDING_MARGIN * max(filter(math.isfinite, own), default=0))
            for own in zip(*runs, strict=True)
        )
        if to_eight_bits:
            worst = max(worst, _OUTLIER_MARGIN * min(run.typical for run in runs))
        typical = min(typical, max(_LARGE_ERROR, typical / 2))
        return replace(self, allowed=_Errors(worst, typical))


def _require_within(subject: str, error: float, allowed: float) -> None:
    if error > allowed:
        size = f"{error:.1%} of the values' spread" if math.isfinite(error) else "NaN or infinity"
        raise UncloneError(f"{subject} off by {size}, and rounding explains {allowed:.1%}.")


def expect(original: Any, trial: HubTrial) -> Expectation:
    """Run `trial` on `original`."""
    expected = _repeatable_results(original, trial)
    if not any(result.isfinite().any() for result in expected.values()):
        remedy = "Try --dtype float32." if original.dtype == torch.float16 else "Check its weights."
        raise Unsupported(original.config, "gives only NaN or infinity in transformers", remedy)
    allowed = _Errors(_TOLERANCE, _TOLERANCE)
    return Expectation(original.config.model_type, trial, expected, allowed)


def _repeatable_results(original: Any, trial: HubTrial) -> Results:
    with torch.random.fork_rng(devices=[]):
        seed = torch.get_rng_state()
        results = _own_results(original, trial)
        # Many models draw a number for each layer, and use it only in training.
        again = (
            results if torch.equal(seed, torch.get_rng_state()) else _own_results(original, trial)
        )
    if again is not results and _errors(again, results).worst > _TOLERANCE:
        remedy = "To write it unverified, pass --no-verify."
        raise Unsupported(original.config, "gives random results, which cannot be compared", remedy)
    return results


def _own_results(original: nn.Module, trial: HubTrial) -> Results:
    with torch.no_grad():
        # On a copy, since a model may change itself: BigBird drops its sparse attention for good.
        return trial.their_results(sharing_weights(original))


def _rounding_coarsely(original: nn.Module, to_eight_bits: bool) -> nn.Module:
    """The model, with each layer's input off by about what the file's arithmetic loses."""
    noise = Noise(seed=0)

    def disturb(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (inputs and isinstance(x := inputs[0], Tensor) and x.is_floating_point()):
            return inputs
        is_linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        x = noise.disturbed(x)
        return (noise.in_eight_bits(x) if to_eight_bits and is_linear else x, *inputs[1:])

    model = sharing_weights(original)
    for layer in model.modules():
        if next(layer.parameters(recurse=False), None) is not None:
            layer.register_forward_pre_hook(disturb)
    return model


class _RoundedKeysAndValues(TorchFunctionMode):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = getattr(torch, dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            args = (*args[:1], *(as_stored(rows, self._dtype) for rows in args[1:3]), *args[3:])
        return func(*args, **kwargs or {})


def _errors(actual: Results, expected: Results) -> _Errors:
    return _over([_row_errors(actual[name], result) for name, result in expected.items()])


def _over(by_result: list[Tensor]) -> _Errors:
    rows = torch.cat(by_result)
    return _Errors(float(rows.max()), float(rows.median()))


def _row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The root mean square error of each row, such as one token's logits, over the spread."""
    width = expected.shape[-1] if expected.dim() else 1
    errors, total, count = [], 0.0, 0
    for got, wanted in in_pieces(*(x.reshape(-1, width) for x in (actual, expected)), by_rows=True):
        errors.append(distance(got, wanted).reshape(-1, width).square().mean(1).sqrt())
        rows = wanted.double()
        rows = rows.where(rows.abs() < _LARGEST_ORDINARY, torch.nan)
        if width >= _FEW_VALUES:
            # An offset that all logits share, as GPT-2's of about -100, is no part of their spread.
            rows = rows - rows.nanmean(1, keepdim=True)
        total, count = total + float(rows.square().nansum()), count + int((~rows.isnan()).sum())
    spread = math.sqrt(total / max(count, 1))
    return torch.cat(errors) / max(spread, 1.0 if expected.numel() < _FEW_VALUES else 1e-30)
