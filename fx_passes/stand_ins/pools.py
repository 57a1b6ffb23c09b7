"""Pools in three dimensions, and adaptive maxima. Each is a pool of fewer dimensions, repeated."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from unclone.fx_passes.core import shapes

aten = torch.ops.aten
Sizes = Sequence[int]
# Beyond so many passes, one scatter does the work, so that the graph stays small.
_MOST_PIECES = 16


def _triple(sizes: Sizes) -> list[int]:
    return list(sizes) * (3 // len(sizes))


def _planes(x: Tensor) -> Tensor:
    """[..., channels, depth, height, width] as one image for each channel and depth."""
    return x.reshape(-1, x.shape[-3], *x.shape[-2:])


def _columns(planes: Tensor) -> Tensor:
    """The pooled planes as images whose height is the depth."""
    return planes.flatten(2)[:, None]


def _volumes(columns: Tensor, x: Tensor, planes: Tensor) -> Tensor:
    return columns.reshape(*x.shape[:-3], columns.shape[2], *planes.shape[-2:])


def _in_two_steps(x: Tensor, across: Callable[[Tensor], Tensor], deep: Callable) -> Tensor:
    planes = across(_planes(x))
    return _volumes(deep(_columns(planes)), x, planes)


def _split(*settings: Sizes) -> tuple[list[list[int]], list[list[int]]]:
    """Kernel, stride, padding and dilation: for the planes, and for the depth."""
    triples = [_triple(one or settings[0]) for one in settings]
    deep = [[one[0], neutral] for one, neutral in zip(triples, (1, 1, 0, 1), strict=False)]
    return [one[1:] for one in triples], deep


def avg_pool3d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if not x.is_floating_point():
        # Integers would be rounded twice.
        return NotImplemented
    across, deep = _split(kernel_size, stride, padding)
    rest = ceil_mode, count_include_pad
    return _in_two_steps(
        x,
        lambda planes: aten.avg_pool2d(planes, *across, *rest, divisor_override),
        lambda columns: aten.avg_pool2d(columns, *deep, *rest, divisor_override and 1),
    )


def adaptive_avg_pool3d(x: Tensor, output_size: Sizes) -> Tensor:
    depth, *plane = output_size
    return _in_two_steps(
        x,
        lambda planes: functional.adaptive_avg_pool2d(planes, plane),  # type: ignore[arg-type]
        lambda columns: functional.adaptive_avg_pool2d(columns, (depth, columns.shape[-1])),
    )


def max_pool3d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    """Without indices, which XNNPACK does not give."""
    across, deep = _split(kernel_size, stride, padding, dilation)
    return _in_two_steps(
        x,
        lambda planes: aten.max_pool2d(planes, *across, ceil_mode),
        lambda columns: aten.max_pool2d(columns, *deep, ceil_mode),
    )


def max_pool3d_with_indices(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    across, deep = _split(kernel_size, stride, padding, dilation)
    planes, in_plane = aten.max_pool2d_with_indices(_planes(x), *across, ceil_mode)
    values, in_column = aten.max_pool2d_with_indices(_columns(planes), *deep, ceil_mode)
    depths = in_column // values.shape[-1]
    positions = depths * (x.shape[-2] * x.shape[-1]) + _columns(in_plane).gather(2, depths)
    return _volumes(values, x, planes), _volumes(positions, x, planes)


def adaptive_max_pool(x: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
    """Along the last dimension first, so that of equal values the earliest is found."""
    positions, step = None, 1
    for dim, count in zip(range(-1, -4, -1), reversed(output_size), strict=False):
        x, places = _adaptive_max(x, dim, count, size := x.shape[dim])
        positions = places if positions is None else places * step + positions.gather(dim, places)
        step *= size
    assert positions is not None
    return x, positions


def _adaptive_max(x: Tensor, dim: int, count: int, size: int) -> tuple[Tensor, Tensor]:
    """A shorter window repeats its last element."""
    is_even = isinstance(size, int) and size % count == 0
    widest = size // count + 2 * (not is_even)
    edges = torch.arange(count + 1) * size
    starts, lasts = edges[:-1] // count, (edges[1:] - 1) // count
    taken = (starts[:, None] + torch.arange(widest)).minimum(lasts[:, None])
    windows = x if is_even else x.index_select(dim, taken.flatten())
    values, offsets = windows.unflatten(dim, (count, widest)).max(dim)
    return values, offsets + starts.reshape(-1, *[1] * (-1 - dim))


def unfold_backward(frames: Tensor, input_sizes: Sizes, dim: int, size: int, step: int) -> Tensor:
    """Adds overlapping frames up, as `istft` does. Each piece of `step` samples is one pass."""
    length, pieces = input_sizes[dim], -(-size // step)
    frames = frames.movedim(dim % len(input_sizes), -2)
    if pieces > _MOST_PIECES:
        places = torch.arange(frames.shape[-2])[:, None] * step + torch.arange(size)
        zeros = frames.new_zeros(*frames.shape[:-2], length)
        terms = frames.flatten(-2)
        signal = zeros.scatter_add(-1, places.flatten().expand(terms.shape), terms)
        return signal.movedim(-1, dim).contiguous()
    frames = functional.pad(frames, (0, pieces * step - size))
    total, *others = (
        functional.pad(piece, (0, 0, at, pieces - 1 - at))
        for at, piece in enumerate(frames.split(step, -1))
    )
    signal = sum(others, total).flatten(-2)
    if not shapes.equal(missing := length - signal.shape[-1], 0):
        signal = functional.pad(signal, (0, missing))
    return signal.movedim(-1, dim).contiguous()
