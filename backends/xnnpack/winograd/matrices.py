"""The matrices of Winograd's F(m, r): m outputs of a kernel of r taps, in m + r - 1 products.

    outputs = output_matrix @ ((weight_matrix @ taps) * (input_matrix @ pixels))

Each product belongs to one point at which a polynomial is evaluated. The last point is infinity.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

# With these, the input and output matrices hold no rounded number, and most rows are short.
POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# The product at this position enters every output once, so it can carry the bias.
UNIT_POINT = POINTS.index(1)


class Matrices(NamedTuple):
    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray

    @property
    def amplification(self) -> float:
        """How much larger the rounding errors are than a plain sum's, for unrelated values."""
        products = (self.input**2).sum(1) * (self.weight**2).sum(1)
        return float(np.sqrt((self.output**2 @ products).mean() / self.weight.shape[1]))


@functools.cache
def matrices(outputs: int, taps: int) -> Matrices:
    points = np.array(POINTS[: outputs + taps - 2], float)
    others = [np.delete(points, at) for at in range(len(points))]
    # A row of the input matrix is the polynomial that is zero at all other points.
    rows = [[*np.poly(roots)[::-1], 0] for roots in others]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Matrices(
        np.array([*rows, np.poly(points)[::-1]]),
        powers(taps) / np.array([*divisors, 1])[:, None],
        powers(outputs).T,
    )
