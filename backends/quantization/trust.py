"""Decides how far a layer's rounding may rely on its samples, by trying it on other samples."""

from __future__ import annotations

import torch
from torch import Tensor

from unclone.backends.quantization.rounding import InputStatistics, Precision, round_weight

# From trust to mistrust. See `InputStatistics`.
_DOUBTS = (0.003, 0.03, 0.3, 3.0)
# Fewer rows than columns leave directions unseen, in the rows that are held out as well.
_LEAST_DOUBT_OF_FEW_ROWS = 0.3
# With one sample nothing can be tried, so only its strongest directions count.
_DOUBT_OF_ONE_SAMPLE = 10.0
_HELD_OUT_ROWS, _TRIED_OUTPUTS = 512, 128
_BLOCK = 256


class SeenInputs:
    """The rows that a layer got: their moments, but for a few samples that are held out."""

    def __init__(self, width: int) -> None:
        self._moments, self._rows = torch.zeros(width, width), 0
        self._held_out: dict[int, list[Tensor]] = {}

    def add(self, rows: Tensor, sample: int) -> None:
        rows = rows.reshape(-1, len(self._moments)).float()
        # Samples on which the model gives NaN are refused, so such rows do not reach its results.
        rows = rows[rows.isfinite().all(1) & rows.any(1)]
        if not len(rows):
            return
        # Whole samples are held out, since the rows of one are alike.
        has_room = sum(map(len, self._checks())) < _HELD_OUT_ROWS
        if sample in self._held_out or (sample % 4 == 2 and has_room):
            self._held_out.setdefault(sample, []).append(rows)
        else:
            self._fit(rows)

    def _fit(self, rows: Tensor) -> None:
        # They are symmetric, so only the blocks from the diagonal on are added up.
        for start in range(0, len(self._moments), _BLOCK):
            block = slice(start, start + _BLOCK)
            self._moments[block, start:].addmm_(rows[:, block].T, rows[:, start:])
        self._rows += len(rows)

    def _checks(self) -> list[Tensor]:
        return [rows for sample in self._held_out.values() for rows in sample]

    @property
    def is_empty(self) -> bool:
        return not self._rows and not self._held_out

    @property
    def overflows(self) -> bool:
        energy = self._moments.trace() + sum(rows.square().sum() for rows in self._checks())
        return not energy.isfinite()

    def statistics(self, weight: Tensor, precision: Precision) -> InputStatistics | None:
        """Of all the rows, or None if rounding does better without them. To be called once."""
        if self.is_empty:
            return None
        can_try = self._rows and self._held_out
        doubt = self._best_doubt(weight, precision) if can_try else _DOUBT_OF_ONE_SAMPLE
        for rows in self._checks():
            self._fit(rows)
        return None if doubt is None else InputStatistics(self._whole_moments(), doubt)

    def _whole_moments(self) -> Tensor:
        for start in range(_BLOCK, len(self._moments), _BLOCK):
            block = slice(start, start + _BLOCK)
            self._moments[block, :start] = self._moments[:start, block].T
        return self._moments

    def _best_doubt(self, weight: Tensor, precision: Precision) -> float | None:
        checks = torch.cat(self._checks())
        part = weight[:: max(1, len(weight) // _TRIED_OUTPUTS)].float().flatten(1).contiguous()

        def error_with(inputs: InputStatistics | None) -> float:
            return float(
                ((round_weight(part, precision, inputs).values() - part) @ checks.T).norm()
            )

        least = _LEAST_DOUBT_OF_FEW_ROWS if self._rows < len(self._moments) else 0
        errors: dict[float | None, float] = {}
        moments = self._whole_moments()
        for doubt in (one for one in _DOUBTS if one >= least):
            errors[doubt] = error_with(InputStatistics(moments, doubt))
            # Past the best doubt, the error only rises.
            if errors[doubt] > min(errors.values()):
                break
        errors[None] = error_with(None)
        return min(errors, key=errors.__getitem__)
