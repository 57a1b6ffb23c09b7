"""The Fourier transforms on real and imaginary parts, through the runtime's two real kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from unclone.fx_passes.core import compat

Parts = tuple[Tensor, Tensor]


def as_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    """No kernel joins two parts, so it takes arithmetic. An infinite `imaginary` spoils `real`."""
    dtype = real.dtype.to_complex()
    return real.to(dtype) + imaginary.to(dtype) * torch.tensor(1j, dtype=dtype)


def as_parts(numbers: Tensor) -> Parts:
    both = torch.view_as_real_copy(numbers)
    return both.select(-1, 0), both.select(-1, 1)


def _half_spectrum(rows: Tensor, normalization: int) -> Parts:
    return as_parts(compat.REAL_FFT(rows.contiguous(), [rows.dim() - 1], normalization, True))


def _whole_spectrum(rows: Tensor, normalization: int) -> Parts:
    """The other half of a real signal's is `X[k] = conj(X[n - k])`."""
    length = rows.shape[-1]
    bins = torch.arange(length)
    mirrored = bins.minimum(length - bins)
    real, imaginary = (
        part.index_select(-1, mirrored) for part in _half_spectrum(rows, normalization)
    )
    return real, imaginary * (1 - 2 * (mirrored != bins)).to(imaginary.dtype)


def of_complex(parts: Parts, dims: Sequence[int], normalization: int, forward: bool) -> Parts:
    """`F(a + ib) = F(a) + i F(b)`. The inverse is the same with the two parts swapped."""
    real, imaginary = parts if forward else parts[::-1]
    for dim in dims:
        both = torch.stack([real.movedim(dim, -1), imaginary.movedim(dim, -1)])
        reals, imaginaries = _whole_spectrum(both, normalization)
        real, imaginary = (
            part.movedim(-1, dim) for part in (reals[0] - imaginaries[1], imaginaries[0] + reals[1])
        )
    return (real, imaginary) if forward else (imaginary, real)


def of_real(signal: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Parts:
    *others, last = dims
    transform = _half_spectrum if onesided else _whole_spectrum
    real, imaginary = transform(signal.movedim(last, -1), normalization)
    return of_complex(
        (real.movedim(-1, last), imaginary.movedim(-1, last)), others, normalization, True
    )


def to_real(parts: Parts, dims: Sequence[int], normalization: int, last_dim_size: int) -> Tensor:
    *others, last = dims
    parts = of_complex(parts, others, normalization, False)
    rows = as_complex(*(part.movedim(last, -1).contiguous() for part in parts))
    signal = compat.INVERSE_REAL_FFT(rows, [rows.dim() - 1], normalization, last_dim_size)
    return signal.movedim(-1, last)
