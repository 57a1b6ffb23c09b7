"""The Fourier transforms on real and imaginary parts, through the runtime's two real kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.core import compat

Parts = tuple[Tensor, Tensor]


def as_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    """Exact also for a part that is not finite, which arithmetic would spread to the other."""
    # The kernel for products fails on a single complex number, hence two more.
    parts = [torch.constant_pad_nd(part.flatten(), [0, 2]) for part in (real, imaginary)]
    kinds = [(x == math.inf) + 2 * (x == -math.inf) + 3 * x.isnan() for x in parts]
    odd = 0, math.inf, -math.inf, math.nan
    table = torch.tensor([complex(a, b) for a in odd for b in odd], dtype=real.dtype.to_complex())
    finite = _of_finite_parts(
        *(x.where(kind == 0, 0) for x, kind in zip(parts, kinds, strict=True))
    )
    # A sum multiplies its second operand by 1 + 0j, but not its first.
    joined = table.index_select(0, kinds[0] * 4 + kinds[1]) + finite
    return joined.narrow(0, 0, real.numel()).reshape(real.shape)


def _of_finite_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """No kernel joins two parts, so it takes arithmetic."""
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
    # One infinity spoils the whole signal anyway.
    rows = _of_finite_parts(*(part.movedim(last, -1).contiguous() for part in parts))
    signal = compat.INVERSE_REAL_FFT(rows, [rows.dim() - 1], normalization, last_dim_size)
    return signal.movedim(-1, last)


def istft(
    decompose: Callable[..., Tensor],
    spectra: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    *others: Any,
) -> Tensor:
    """PyTorch's decomposition, with the check that eager makes before it divides."""
    hop, width, frames = hop_length or n_fft // 4, win_length or n_fft, spectra.shape[-1]
    left, total = (n_fft - width) // 2, n_fft + hop * (frames - 1)
    squares = torch.ones(width) if window is None else window.abs() ** 2
    squares = torch.constant_pad_nd(squares, [left, n_fft - width - left]).expand(frames, n_fft)
    envelope = torch.ops.aten.unfold_backward(squares, [total], 0, n_fft, hop)
    start, samples = n_fft // 2 * center, torch.arange(total)
    is_kept = (samples >= start) & (samples < (total - start if length is None else start + length))
    compat.assert_tensor(~(is_kept & (envelope < 1e-11)).any(), "the windows cover the signal")
    settings = hop_length, win_length, window, center, normalized, onesided, length
    return decompose(spectra, n_fft, *settings, *others)
