"""The ways to say how far a model's results are from the float model's."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from unclone.backends.quantization.settings import COSINE, KL, NOISE, TOP1
from unclone.backends.verify.closeness import distance, kind_mismatch
from unclone.fx_passes.core.errors import UncloneError
from unclone.fx_passes.core.lazy_weights import pieces

# Larger values are taken for the fill of a mask.
_LARGEST_ORDINARY = 6e4
# JSON has no infinity.
_WORST, _BEST_DECIBELS = 1e30, 200.0
_ENOUGH_CHOICES, _ENOUGH_SAMPLES = 400, 8


def _rows(output: Tensor, measure: str) -> Tensor:
    """One row for each embedding, or for each choice among classes or tokens."""
    output = torch.atleast_2d(output.float())
    return output.flatten(1) if measure == COSINE else output.flatten(0, -2)


def _ordinary(output: Tensor) -> Tensor:
    output = output.float()
    return output.where(output.abs() < _LARGEST_ORDINARY, 0) if output.min() < -1e4 else output


def _first_floats(outputs: list[Tensor], measure: str) -> int:
    for position, output in enumerate(outputs):
        if output.is_floating_point():
            if measure != COSINE and torch.atleast_1d(output).shape[-1] < 2:
                raise UncloneError(
                    f"The measure {measure} needs scores of several classes in the last dimension, "
                    f"but the result has shape {list(output.shape)}. Use --measure snr."
                )
            return position
    raise UncloneError(f"The measure {measure} needs a floating-point result. Use --measure snr.")


def has_blown_up(actual: Tensor, expected: Tensor) -> bool:
    """Whether there is NaN, or an infinity that is neither expected nor the fill of a mask."""
    is_masked = actual.isneginf() & (expected <= -_LARGEST_ORDINARY)
    return not (actual.isfinite() | (actual == expected) | is_masked).all()


class Tally:
    """Adds up the differences over samples, so that no result needs to be kept."""

    def __init__(self, measure: str) -> None:
        self._measure = measure
        self._by_row: dict[str, list[Tensor]] = defaultdict(list)
        # For each output, the sums of the squared errors and of the squared values.
        self._energies: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(
        self, actual: list[Tensor], expected: list[Tensor], text: Tensor | None, label: Any = None
    ) -> None:
        """With a language model's `text` it measures perplexity too, and with a label accuracy."""
        for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            if problem := kind_mismatch(got.float(), wanted.float()):
                raise UncloneError(f"Cannot compare with the float model: a result {problem}.")
            if self._measure != KL and wanted.numel():
                finite = wanted.double().nan_to_num(0, 0, 0)
                sums = (
                    distance(got, wanted).square().sum(),
                    _ordinary(finite).double().square().sum(),
                )
                self._energies[position] += torch.stack(sums)
        if self._measure == NOISE:
            return
        first = _first_floats(expected, self._measure)
        got, wanted = _rows(actual[first], self._measure), _rows(expected[first], self._measure)
        if self._measure == COSINE:
            self._by_row["cosine"].append(torch.cosine_similarity(got, wanted, eps=1e-20))
            return
        if label is not None:
            self._add_accuracy(got, wanted, torch.as_tensor(label).flatten())
        following = None if text is None else text.flatten()[1:, None]
        # In pieces, since the logits of a text take 65 MB, and each step makes another such tensor.
        for rows, piece in pieces(got) if len(got) else [(slice(0), got)]:
            self._add_choices(piece, wanted[rows], None if following is None else following[rows])

    def _add_accuracy(self, got: Tensor, wanted: Tensor, right: Tensor) -> None:
        if len(right) != len(got) or not ((right >= 0) & (right < got.shape[1])).all():
            raise UncloneError(
                f"A sample has the label {right.tolist()}, but its result needs {len(got)} from 0 "
                f"to {got.shape[1] - 1}."
            )
        self._by_row["accuracy"].append(got.argmax(1) == right)
        self._by_row["float_accuracy"].append(wanted.argmax(1) == right)

    def doubts(self, samples: int) -> list[str]:
        """Whether there were too few samples to trust the figures."""
        if 0 < (choices := sum(map(len, self._by_row.get("agreement", ())))) < _ENOUGH_CHOICES:
            # Two standard errors of a share near a half, where they are largest.
            margin = f"{min(100 / math.sqrt(choices), 100):.0f} points"
            return [f"Too few samples to trust the percentages: each may be off by {margin}."]
        return ["Too few samples to trust these figures."] * (samples < _ENOUGH_SAMPLES)

    def _add_choices(self, got: Tensor, wanted: Tensor, following: Tensor | None) -> None:
        self._by_row["agreement"].append(got.argmax(1) == wanted.argmax(1))
        got, wanted = got.log_softmax(1), wanted.log_softmax(1)
        chances = wanted.exp()
        self._by_row["kl"].append((chances * (wanted - got)).where(chances > 0, 0).sum(1))
        if following is not None:
            self._by_row["perplexity"].append(-got.gather(1, following).flatten())
            self._by_row["float_perplexity"].append(-wanted.gather(1, following).flatten())

    def result(self) -> tuple[float, dict[str, float]]:
        """The error, which a budget limits, and all figures by name."""
        means = {name: torch.cat(rows).double().mean() for name, rows in self._by_row.items()}
        figures = {name: float(m.exp() if "perplexity" in name else m) for name, m in means.items()}
        ratios = [float(error / size.clamp(min=1e-60)) for error, size in self._energies.values()]
        noise = math.sqrt(max(ratios, default=0))
        if ratios:
            figures["snr_db"] = -20 * math.log10(noise) if noise else _BEST_DECIBELS
        error = {
            KL: lambda: figures["kl"],
            COSINE: lambda: 1 - figures["cosine"],
            TOP1: lambda: 1 - figures["agreement"],
            NOISE: lambda: noise,
        }[self._measure]()
        # A NaN among the results must not pass for agreement.
        is_broken = not all(map(math.isfinite, (noise, figures.get("kl", 0), error)))
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        return _WORST if is_broken else max(error, 0.0), finite


def probe(outputs: list[Tensor], measure: str, generator: torch.Generator) -> Tensor:
    """A random sum of the outputs. When they change a little, its squared change is the error.

    That holds on average, and lets one backward pass show what a change to any layer would cost.
    """

    def signs(like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=generator) * 2.0 - 1

    if measure == NOISE:
        floats = [_ordinary(one) for one in outputs if one.is_floating_point() and one.numel()]
        sums = [(one * signs(one)).sum() / one.detach().norm().clamp(min=1e-30) for one in floats]
        return sum(sums, torch.zeros(()))
    rows = _rows(outputs[_first_floats(outputs, measure)], measure)
    if measure == COSINE:
        total = (torch.nn.functional.normalize(rows) * signs(rows)).sum()
    else:
        # Agreement changes in jumps, so KL divergence is used in its place.
        chances = rows.detach().softmax(1)
        weights = chances.sqrt().mul_(signs(rows[:1])).mul_(signs(rows[:, :1]))
        # Raising all logits alike changes nothing, so each row's weights must add up to 0.
        weights.addcmul_(chances, weights.sum(1, keepdim=True), value=-1)
        total = rows.flatten().dot(weights.flatten())
    return total / math.sqrt(2 * len(rows))
