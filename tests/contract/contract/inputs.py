"""The one table of hard inputs, and the verdict on a result. Eager in float64 decides."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
# A case gives the last of them, the long one.
SIZES = (0, 1, 7)
# A result may be off by this many times eager's own error, and by this share of its size. A
# Cortex-A76 adds up float16 products in float16, and kernels take `eps` and the like as float32.
_TIMES_EAGER = 8
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 6e-5, torch.float16: 3e-2, torch.bfloat16: 3e-2}


def _among(noise, *special):
    """These values at a few places, one of them the last."""
    flat = noise.flatten().clone()
    for number, value in enumerate(special):
        flat[-1 - 5 * number :][:1] = value
        flat[3 * number + 2 :: 53] = value
    return flat.view(noise.shape)


# Each takes normal noise in float64, and the limits of the dtype.
VALUES = {
    "ordinary": lambda noise, limits: noise * 3,
    "zeros": lambda noise, limits: noise * 0,
    "equal values": lambda noise, limits: noise * 0 + 23.03,
    "equal fractions": lambda noise, limits: noise * 0 + 0.7,
    "a large mean": lambda noise, limits: noise + 300,
    "small steps": lambda noise, limits: noise * 0.001 + 0.0092,
    "ties": lambda noise, limits: (noise * 2).round(),
    "large values": lambda noise, limits: noise * 200,
    "the dtype's extremes": lambda noise, limits: _among(noise, limits.max, limits.min),
    "near the dtype's largest": lambda noise, limits: noise.sigmoid() * limits.max,
    "near the dtype's least": lambda noise, limits: noise.sign() * getattr(limits, "tiny", 1) * 64,
    "NaN": lambda noise, limits: _among(noise, torch.nan),
    "infinity": lambda noise, limits: _among(noise, -torch.inf, torch.inf),
}
NOT_FINITE = ("NaN", "infinity")
EXTREME = ("the dtype's extremes", "near the dtype's largest")


def hard_input(values, shape, dtype):
    """None if the dtype has no such values."""
    noise = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    if dtype.is_floating_point:
        return VALUES[values](noise, torch.finfo(dtype)).to(dtype)
    if values in NOT_FINITE:
        return None
    limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
    wide = VALUES[values](noise, limits).round()
    # A double cannot hold int64's largest value.
    return (
        wide.to(dtype)
        .masked_fill(wide >= limits.max, limits.max)
        .masked_fill(wide <= limits.min, limits.min)
    )


def _error(one, other):
    error = (one - other).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return error.masked_fill((one == other) | (one.isnan() & other.isnan()), 0)


def nudged(x, seed):
    """In float64, and off by a few steps of its dtype."""
    steps = 4 * torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))
    return x.double() * (1 - torch.finfo(x.dtype).eps * steps.double())


def breach(actual, eager, exact, nearby=(), may_overflow=False):
    """How the file's result is wrong, or None. `exact` is eager's in float64.

    `nearby` are results for nudged inputs, which show where terms cancel. Where eager itself is far
    from `exact`, as after an overflow, any result is accepted.
    """
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {eager.dtype}{list(eager.shape)}"
    exact, *nearby = (one if one.shape == eager.shape else eager for one in (exact, *nearby))
    if eager.is_complex():
        parts = [torch.view_as_real(one.resolve_conj()) for one in (actual, eager, exact, *nearby)]
        return breach(*parts[:3], parts[3:], may_overflow)
    if eager.is_floating_point():
        wrong = _is_too_far(actual.double(), eager, exact.to(eager.dtype).double(), nearby)
        wrong &= actual.isfinite() if may_overflow else True
        # Nudged inputs are finite, so this is an overflow even in float64.
        wrong &= exact.isfinite() if nearby else True
    else:
        wrong = (actual != eager) & (eager == exact)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"is wrong in {int(wrong.sum())} of {wrong.numel()} values; at {list(at)} it is "
        f"{actual[at].item():.9g}, eager's {eager[at].item():.9g}"
    )


def _is_too_far(actual, eager, exact, nearby):
    limits, size = torch.finfo(eager.dtype), exact.abs().nan_to_num(nan=0, posinf=0)
    is_ordinary = size < limits.max / 64
    scale = size + (size[is_ordinary].mean() if is_ordinary.any() else 0)
    own = _error(eager.double(), exact)
    is_eager_right = own <= scale / 16
    if (is_eager_right & is_ordinary).any():
        own = own.maximum(own[is_eager_right & is_ordinary].max())
    for other in nearby:
        own = own.maximum(_error(other.double(), exact).where(exact.isfinite(), 0))
    rounding = _TOLERANCES[eager.dtype] * scale + max(limits.eps**2, 1e-8)
    # XNNPACK takes subnormal numbers for zero.
    return is_eager_right & (
        _error(actual, exact) > _TIMES_EAGER * own + rounding + 4 * limits.tiny
    )
