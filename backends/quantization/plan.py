"""What quantization has decided, which `writing.py` then puts into the programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from unclone.backends.quantization.layers import Layer
from unclone.backends.quantization.rounding import Rounded


class Grid(NamedTuple):
    """An int8 `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


class Activation(NamedTuple):
    """A value that is rounded to int8, with a range that is fixed in the file."""

    grid: Grid
    # The operators that get it rounded. Any others get the float.
    readers: tuple[Node, ...]


@dataclass(frozen=True)
class QuantizationPlan:
    # A precision also says how the layer's input is rounded. A layer that is not here stays float.
    weights: Mapping[Layer, Rounded]
    # What each of them adds to the error, where that is known.
    costs: Mapping[Layer, float]
    activations: Mapping[Node, Activation] = field(default_factory=dict)
