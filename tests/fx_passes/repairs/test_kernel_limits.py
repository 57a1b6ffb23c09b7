"""Operators whose kernels fail or go wrong as they are written are right, or refused by name."""

import pytest
import torch
import torch.nn.functional as F
from harness import BACKENDS, calls, checked, export, pure
from parameterized import parameterized

from unclone.backends import lower
from unclone.fx_passes.core.errors import UncloneError

_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@pytest.mark.long
def test_spectra_and_complex_casts_with_a_dynamic_batch():
    def forward(x):
        half, k = torch.fft.rfft(x), (x * 4).long()
        spectra = (
            torch.fft.fft(x),
            torch.fft.fft(x, dim=1),
            torch.fft.ifft(x, dim=1),
            torch.fft.fft(x, 2),
        )
        casts = k.cfloat(), (x > 0).cdouble(), (k.cfloat() * 2).to(torch.int32)
        return *spectra, *casts, torch.fft.irfft(k), half / 3, (half + half[0]) / (x[0, 0, :4] + 9)

    all_calls = [calls((batch, 5, 6))[0] for batch in (3, 2, 4)]
    checked(pure(forward), all_calls, ({0: torch.export.Dim("batch", min=2, max=4)},))


@parameterized.expand(BACKENDS)
def test_dtypes_that_a_kernel_lacks(backend):
    def forward(x):
        k = (x * 4).long()
        return (
            F.pairwise_distance(k, k.flip(0)),
            x * x[0, 0].half().item(),
            x[0, 0].sum(0),
            x[0, 0].cumsum(0),
            torch.arange(-1.5, 4, 1.5, dtype=torch.int32),
            torch.ops.aten.native_dropout_backward(x[0, 0].half(), x[0, 1] > 0, 2.0),
            x[0, 0].half().subtract(1.5),
        )

    checked(pure(forward), calls((2, 3)), backend=backend)


@parameterized.expand(
    [
        ("second_result", lambda x: _FLASH(*[x[None, None]] * 3)[1], "second result"),
        ("broadcast", lambda x: x[0].masked_select(x > 9), "Expand the input first"),
        ("effect", lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(2)), "torch.linalg|linalg_"),
        ("precision", lambda x: torch.fft.rfft(x).cdouble(), "complex64 to torch.complex128"),
        ("kernel", lambda x: x.abs().to(torch.uint32) == 1, r"cannot run .* on float32, uint32"),
    ]
)
@pytest.mark.version_independent
def test_what_cannot_be_mended_is_refused(_, forward, message):
    with pytest.raises(UncloneError, match=message):
        lower(export(pure(forward), calls((2, 4))[0]))
