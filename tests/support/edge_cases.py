"""Small programs at an unusual size or value, in the form of `aliasing_cases.CASES`."""

import math

import torch
import torch.nn.functional as F
from aliasing_cases import CASES, INF, case, floats, nn, ramp, rand, rows
from torch._higher_order_ops.while_loop import while_loop
from torchvision.ops import roi_align

_EARLIER = set(CASES)
NAN = float("nan")


def short_lengths(*shape):
    return lambda step: (rand(step, *((5, 12, 2, 9)[step] if n is None else n for n in shape)),)


def inferred(dim):
    """Unlike a named Dim, this lets export keep a guard on the size instead of raising."""
    return ({dim: torch.export.Dim.DYNAMIC(min=2, max=12)},)


def around(mean, *shape, spread=1.0, dtype=torch.float32):
    return lambda step: ((rand(step, *shape) * spread + mean).to(dtype),)


def listed(*calls):
    return lambda step: (calls[step % len(calls)].clone(),)


def dim(**bounds):
    return ({0: torch.export.Dim("n", **bounds)},)


def features(corner):
    def make(step):
        x = rand(step, 1, 2, 6, 6)
        x[..., 5, 5] = corner if step else 0
        return (x,)

    return make


def flat_rows(width, *values):
    return lambda step: (
        torch.full((128, width), values[step - 1]) if step else rand(0, 128, width),
    )


@case(
    flat_rows(64, 0.1, 0.7, 23.03),
    norm=lambda: nn.LayerNorm(64, eps=1e-12),
    fc=lambda: nn.Linear(64, 8),
)
def layer_norm_of_flat_row(self, x):
    return self.fc(self.norm(x))


@case(around(300, 2, 6, 64))
def group_norm_of_large_mean(self, x):
    return F.group_norm(x, 2)


@case(around(30, 1, 4, 64, 64, dtype=torch.half))
def half_pool_overflows(self, x):
    return F.avg_pool2d(x, 64)


@case(around(0.0092, 1, 96000, spread=0.001))
def long_running_sum(self, pitch):
    return (pitch.cumsum(1) * (2 * math.pi)).sin()


@case(rows(5, 2, 1, 16), dim(min=1, max=16))
def remainder_of_size_one(self, x):
    return x + (x.shape[0] - 2) % 4


@case(floats((4,), (4,)))
def integers_joined_to_complex(self, x, y):
    return torch.view_as_real(torch.cat([torch.complex(x, y), (y * 3).long()]))


@case(listed(torch.tensor([1.0, -2]), torch.tensor([50.0, -60])))
def complex_quotient_overflows(self, x):
    return torch.view_as_real(torch.complex(x, x * 0 + 1).tanh())


@case(lambda step: (torch.arange(1.0, 9 + step).double()[step:],))
def cumprod_is_not_whole(self, x):
    return x.cumprod(0).long()


@case(features(-INF))
def roi_align_reads_skipped_pixels(self, x):
    return roi_align(x, torch.tensor([[0, 20.0, 20, 30, 30]]), 1, 1.0, 1)


@case(listed(torch.tensor([0.5, 2]), torch.tensor([NAN, 2])))
def bucketize_of_nan(self, x):
    return torch.bucketize(x, torch.tensor([-1.0, 0, 1]))


@case(short_lengths(None, 8), inferred(0), table=lambda: ramp(41, 8).sin())
def relative_shift(self, q):
    n = q.shape[0]
    scores = F.pad(q @ self.table[21 - n : 20 + n].t(), (1, 0))
    return scores.view(-1, n)[1:].reshape(n, 2 * n - 1)[:, :n]


@case(rows(3, 2, 1, 16), dim(min=1, max=16))
def counted_loop_takes_no_turn(self, x):
    def body(i, h):
        return i + 1, h + x.index_select(0, i[None])[0]

    return while_loop(lambda i, h: i < x.shape[0], body, (torch.tensor(1), x[0].clone()))[1]


@case(listed(torch.tensor([3.0, 1, 5, 4]), torch.tensor([0.0, 1, 0, 1])))
def median_of_nothing(self, x):
    return x[x > 2].median()


@case(listed(torch.tensor([1.0, 200]).half(), torch.tensor([300.0, 999]).half()))
def histc_index_out_of_range(self, x):
    return x.histc(256, 0, 1000)


@case(floats((4,), (4,)))
def integers_times_complex_number(self, x, y):
    return ((x * 3).long() * (1 + 2j) + torch.complex(x, y)).imag


@case(floats((4,), (4,)))
def real_zeros_like_complex(self, x, y):
    z = torch.complex(x, y)
    return torch.zeros_like(z, dtype=torch.float32) + z.abs()


@case(around(0, 5, dtype=torch.float64))
def numbers_stay_double(self, x):
    return ((x * 0 + 0.1) * 1e9).frac(), (0.7 - x * 0) * 1e300


@case(floats((2, 1, 4, 1)))
def copies_of_a_channels_last_column(self, x):
    column = x.clone(memory_format=torch.channels_last)
    return column.clone(), column.clone(), (column * 2).long()


@case(around(0, 2, 6, 50, spread=1e30, dtype=torch.float64))
def norms_beyond_float32(self, x):
    scales = torch.arange(6.0, dtype=x.dtype)
    return F.group_norm(x, 2, scales, scales + 1), F.layer_norm(x, [6, 50], x[0], None)


# Only `lower` repairs all of these, so they stay out of the tests of single passes.
EDGE_CASES = {name: CASES.pop(name) for name in list(CASES) if name not in _EARLIER}
