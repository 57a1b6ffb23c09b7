"""`x[mask]` by positions. The kernel searches a mask from its start for each value it gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from unclone.fx_passes.core import shapes

# Below this, the gain is not worth two more kernels in a selective build.
_LONG_MASK = 32


def _is_long_mask(index: Tensor | None) -> bool:
    if index is None or index.dtype != torch.bool:
        return False
    return math.prod(map(shapes.upper_bound, index.shape)) >= _LONG_MASK


def reads_by_a_long_mask(node: Node) -> bool:
    if node.target is not torch.ops.aten.index.Tensor:
        return False
    indices: Any = map_arg(node.args[1], shapes.value)
    return any(map(_is_long_mask, indices))


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if not any(map(_is_long_mask, indices)):
        return NotImplemented
    spelled: list[Tensor | None] = []
    for one in indices:
        if one is not None and _is_long_mask(one):
            places = one.nonzero()
            spelled += [places[:, dim] for dim in range(one.dim())]
        else:
            spelled.append(one)
    return torch.ops.aten.index.Tensor(x, spelled)
