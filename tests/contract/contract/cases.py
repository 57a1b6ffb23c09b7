"""For each inexact rule, form and stand-in, a function that it rewrites.

A function takes one input, in whose shape `N` is the size that varies. A second parameter is `w`,
which makes a weight of the given shape. `covers` are names in the registries of `contract.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan, while_loop
from torchvision.ops import deform_conv2d, nms, roi_align

from contract.inputs import DTYPES, EXTREME, FLOATS
from unclone.fx_passes.core.programs import SWAPPABLE
from unclone.fx_passes.stand_ins import table

N = None
WIDE = (torch.float32, torch.float64)
HALF_FIRST = (torch.float16, torch.float32, *FLOATS[2:])


@dataclass(frozen=True)
class Case:
    function: Callable
    shape: tuple
    covers: tuple[str, ...]
    # Those in which PyTorch itself has the operators. In the first, all of `covers` apply.
    dtypes: tuple = FLOATS
    # The least size for which it exports, and the long one.
    least: int = 0
    long: int = 301
    # Whether each size gets a program of its own, since the rewrite needs fixed ones.
    is_static: bool = False
    # For a function that draws random numbers: whether its results are possible for this input.
    allows: Callable | None = None
    # Whether it adds up many terms. In another order, those may overflow, or give another NaN.
    adds_up: bool = False
    # For its convolutions, as `only_scheme` takes it.
    scheme: str | None = None
    # The values that a backend's own kernels treat otherwise: docs/internals/xnnpack.md lists them.
    beyond_xnnpack: tuple[str, ...] = ()
    beyond_portable: tuple[str, ...] = ()


CASES = {}


def case(shape, covers="", **settings):
    def register(function):
        CASES[function.__name__] = Case(function, shape, tuple(covers.split()), **settings)

    return register


def _positions(x, count):
    return (torch.arange(x.shape[-1]) * 5 % count).expand(x.shape)


# Rules that round differently.


@case((1, 2, N, 8), "rewrite_attention attend_in_pieces", least=1, long=67, adds_up=True)
def attention(x):
    mask = torch.arange(x.shape[2])[:, None] >= torch.arange(x.shape[2])
    return F.scaled_dot_product_attention(x * 0.1, x.flip(1), x, mask)


@case(
    (1, 2, N, 4), "attend_over_filled_part", beyond_xnnpack=EXTREME, least=1, long=67, adds_up=True
)
def attention_over_a_cache(x):
    at = torch.arange(x.shape[2])
    cache = x.new_zeros(1, 2, 128, 4).index_copy(2, at, x)
    return F.scaled_dot_product_attention(x * 0.1, cache, cache, torch.arange(128) <= at[:, None])


@case((N, 16), "slice_early", least=1, adds_up=True)
def last_row(x, w):
    return F.linear(x, w(8, 16), w(8))[-1:]


@case((N, 1, 8), "project_all_turns_at_once", least=1, adds_up=True)
def loop_over_rows(x, w):
    weight = w(4, 8)

    def turn(state, row):
        new = state * 0.5 + F.linear(row, weight)
        return new, new.clone()

    return scan(turn, x.new_zeros(1, 4), x)


@case((8, N), "multiply_vectors_as_matrices", dtypes=DTYPES[:-1], adds_up=True)
def matrix_times_vector(x):
    return x @ x[0]


@case((1, N, 8), "join_swappable_products", adds_up=True)
def products_of_an_adapter(x, w):
    return [x.bmm(w(1, 8, rank, suffix=SWAPPABLE)) for rank in (4, 1, 3)]


# Forms.


@case((N, 64), "spell_out_layer_norms", adds_up=True)
def layer_norm(x, w):
    return F.layer_norm(x, [64], w(64), w(64), 1e-12)


@case((3, N), "spell_out_layer_norms", least=1, long=1001, is_static=True, adds_up=True)
def layer_norm_before_a_linear(x, w):
    width = x.shape[1]
    return F.linear(F.layer_norm(x, [width], w(width), w(width)), w(4, width))


@case((2, 6, N), "spell_out_group_norms", least=1, adds_up=True)
def group_norm(x, w):
    return F.group_norm(x, 2, w(6), w(6))


@case((1, 3, N, 5), "spell_out_group_norms", least=1, adds_up=True)
def instance_norm(x):
    return F.instance_norm(x)


@case((2, N), "mean_squares_to_linears", long=3001, is_static=True, adds_up=True)
def mean_of_squares(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


@case((2, N), "row_means_to_pooling", long=3001, is_static=True, adds_up=True)
def mean_of_rows(x):
    return x.mean(-1)


@case((4, N), "products_to_batches", dtypes=DTYPES[:-1], is_static=True, adds_up=True)
def product_of_inputs(x):
    return x @ x[:2].T.contiguous()


@case((N,), "widen_float16_operators casts_to_converts scalars_to_tensors", dtypes=HALF_FIRST)
def arithmetic_with_numbers(x):
    return F.gelu(x), 1 - x * 0.3, x**3, x.reciprocal(), x / 1e5, x.float().half()


@case((N, 4), "round_rows_by_converting", least=1, dtypes=FLOATS[:1], beyond_xnnpack=("NaN",))
def rows_rounded_for_a_cache(x):
    rows = x.clamp(-127, 127).round().to(torch.int8)
    return torch.zeros(400, 4, dtype=torch.int8).index_put((torch.arange(x.shape[0]),), rows)


@case((1, 4, N, 6), "spell_out_gathers parts_to_slices", least=1, long=33, is_static=True)
def moves(x):
    padded = F.pad(x, (2, 1, 0, 0), "reflect").roll(1, 3)
    return F.interpolate(padded, scale_factor=2)[0], x.repeat(1, 2, 1, 1), x[..., ::2]


@case((N,), "pass_infinity_through_logs", beyond_xnnpack=EXTREME)
def logarithm(x):
    return x.log()


@case((N, 4), "fence_repeated_parts")
def joined_to_itself(x):
    doubled = x * 2
    return torch.cat([doubled, doubled], 1)


@case((1, 2, N, 8), "rotate_by_halves", least=1, long=33, is_static=True)
def rotation(x):
    angles = torch.arange(x.shape[2])[:, None] * torch.arange(8.0)
    angles = angles.to(torch.promote_types(x.dtype, angles.dtype))
    cos, sin = (table(angles).to(x.dtype)[None, None] for table in (torch.cos, torch.sin))
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


@case((1, 8, N), "folds_to_sums", least=1, long=33, is_static=True, adds_up=True)
def fold(x):
    return F.fold(x, (2, x.shape[2] + 1), 2)


@case((1, 3, N, 9), "split_large_depthwise", least=1, long=33, adds_up=True)
def large_depthwise(x, w):
    return F.conv2d(x, w(3, 1, 7, 7), w(3), padding=3, groups=3)


@case((1, 2, N, 8), "convolve_as_product", least=2, long=33, is_static=True, adds_up=True)
def patches(x, w):
    return F.conv2d(x, w(4, 2, 2, 2), w(4), 2)


@case((1, 2, N, 5), "convolve_parts", least=1, long=33, adds_up=True)
def convolution_of_parts(x, w):
    joined = F.conv2d(torch.cat([x, x * 0.5], 1), w(4, 4, 3, 3), w(4), padding=1)
    return joined, F.conv2d(F.interpolate(x, scale_factor=2), w(2, 2, 3, 3), padding=1)


# A value near the dtype's largest overflows in a tile's transform, or drowns the rest of the tile.
_TILED = {"least": 1, "long": 9, "adds_up": True, "beyond_xnnpack": EXTREME}


@case((N, 24, 7, 9), "multiply_less", scheme="h43 w43", dtypes=FLOATS[:1], **_TILED)
def tiled_convolution(x, w):
    edges = w(4, 24, 3, 3)
    # The second cancels a large mean.
    return F.conv2d(x, w(4, 24, 3, 3), w(4), padding=1), F.conv2d(x, edges - edges.flip(2, 3))


@case(
    (1, 24, N, 9),
    "multiply_less",
    scheme="h43b w43b computed",
    dtypes=FLOATS[:1],
    is_static=True,
    **_TILED,
)
def tiled_with_computed_weights(x, w):
    return F.conv2d(x, w(4, 24, 3, 3), w(4), padding=1)


@case((N, 2, 7, 9), "multiply_less", scheme="h23", dtypes=HALF_FIRST[:1], **_TILED)
def tiled_rows(x, w):
    return F.conv2d(x, w(4, 2, 3, 3), w(4), padding=1)


@case((N, 8, 40), "multiply_less", scheme="h44 h43", dtypes=FLOATS[:1], **_TILED)
def long_kernel_tiled_twice(x, w):
    return F.conv1d(x, w(4, 8, 11), w(4), padding=15, dilation=3)


@case((2, 4, N), "multiply_less", scheme="", least=1, adds_up=True, dtypes=FLOATS[:1])
def transposed_by_phases(x, w):
    return F.conv_transpose1d(x, w(4, 3, 5), w(3), 2, 1)


@case((N, 8), "multiply_parts slice_weights", adds_up=True)
def linear_of_parts(x, w):
    both = F.linear(x, w(32, 8), w(32))
    return F.linear(torch.cat([x, x * 0.5], 1), w(4, 16), w(4)), both[:, :16] - both[:, 16:]


@case((1, 2, N, 4, 4), "convolve_planes", least=1, long=19, is_static=True, adds_up=True)
def volume(x, w):
    return F.conv3d(x, w(3, 2, 3, 3, 3), w(3), padding=1)


@case((1, 2, N, 4), "pack_convolution_weights", least=1, long=33, adds_up=True)
def channels_last_weight(x, w):
    return F.conv2d(x, w(3, 2, 3, 3, layout=torch.channels_last), padding=1)


@case(
    (1, 2, N, 5), "sample_whole_pixels", least=1, long=33, is_static=True, dtypes=WIDE, adds_up=True
)
def sampling(x, w):
    return F.grid_sample(x, w(1, 6, 6, 2) * 8, padding_mode="border", align_corners=False)


def _dequantized(integers, group, dtype):
    scales = torch.full((len(integers), integers.shape[1] // group), 1 / 64, dtype=dtype)
    settings = (
        [1, group],
        scales,
        torch.zeros_like(scales, dtype=torch.int8),
        torch.int8,
        -128,
        127,
        dtype,
    )
    if dtype == torch.float64:
        return integers.double() / 64
    return torch.ops.torchao.dequantize_affine(integers, *settings)


@case(
    (N, 32),
    "multiply_widened_weights_from_the_left widen_quantized_linears",
    dtypes=HALF_FIRST[:3],
    adds_up=True,
)
def weight_only_linears(x, w):
    weights = (_dequantized(w(8, 32, dtype=torch.int8), group, x.dtype) for group in (32, 16))
    return [F.linear(x, weight) for weight in weights]


# Operators whose kernels are repaired, or that XNNPACK must not get as they are.


@case((1, N), long=96_000)
def running_sum(x):
    return x.cumsum(1)


@case((2, N), least=1, long=30_000, adds_up=True)
def sums(x):
    return x.sum(1), x.mean(), x.var(1, correction=0), x.softmax(1), x.log_softmax(1)


@case((2, 6, N), least=1, adds_up=True)
def norms_on_portable_kernels(x):
    # The forms leave a norm alone if its statistics are read.
    grouped = torch.native_group_norm(x, None, None, 2, 6, x.shape[2], 2, 1e-5)
    return *grouped[:2], *torch.native_layer_norm(x.mT, [6], None, None, 1e-5)[:2]


@case((1, 2, N, 64), least=1, long=64, is_static=True, dtypes=HALF_FIRST, adds_up=True)
def wide_pools(x):
    return F.avg_pool2d(x, x.shape[2:]), F.adaptive_avg_pool2d(x, 1)


@case((N,), dtypes=DTYPES[:-1])
def signs_and_buckets(x):
    edges = torch.tensor([0, 1, 5], dtype=x.dtype)
    return x.sign(), torch.bucketize(x, edges), torch.bucketize(x, edges, right=True)


@case((N,), dtypes=DTYPES[:-1])
def arithmetic_on_a_size(x):
    return x + (x.shape[0] - 2) % 4, x + (x.shape[0] - 2) // 4


@case((N, 4), least=1, long=33)
def loop_to_a_size(x):
    def turn(at, total):
        return at + 1, total + x.index_select(0, at[None])[0]

    return while_loop(lambda at, _: at < x.shape[0], turn, (torch.tensor(1), x[0].clone()))[1]


# Stand-ins.


@case((2, N), "sort.default sort.stable", dtypes=DTYPES)
def sorting(x):
    return x.sort().values, *x.sort(stable=True, descending=True)


@case((2, N), "kthvalue.default median.dim nanmedian.dim", least=1, dtypes=DTYPES[:-1])
def ranks(x):
    return x.kthvalue(1).values, x.median(1).values, x.nanmedian(1).values


@case((N,), "median.default nanmedian.default")
def medians(x):
    return x.median(), x.nanmedian()


@case((N,), "searchsorted.Tensor searchsorted.Scalar", dtypes=DTYPES[:-1], long=33)
def searching(x):
    edges = torch.tensor([0, 1, 1, 23, 100], dtype=x.dtype)
    return torch.searchsorted(edges, x), torch.searchsorted(edges, 1, right=True)


@case((N,), "unique_consecutive.default _unique2.default", dtypes=DTYPES, is_static=True)
def distinct_values(x):
    return *x.unique_consecutive(return_counts=True), x.unique()


@case((2, N), "cumprod.default", dtypes=(torch.float64, *FLOATS[:3], *DTYPES[4:]), long=33)
def running_product(x):
    counts = torch.arange(x.shape[1]) + 1
    factorials = counts.where(counts < 6, 1).to(x.dtype).cumprod(0)
    return x.cumprod(1), factorials.long()


@case((2, N), "cummax.default", dtypes=DTYPES)
def running_maximum(x):
    return x.cummax(1)


@case((2, N), "logcumsumexp.default", long=33)
def running_logsumexp(x):
    return x.logcumsumexp(1)


@case((2, N), "scatter_reduce.two", adds_up=True, dtypes=DTYPES[:-1], least=1, long=33)
def scattering(x):
    base, index = x.new_ones(2, 3), _positions(x, 3)
    ways = ["sum", "mean", "amax", "prod"]
    return [base.scatter_reduce(1, index, x, way, include_self=way != "mean") for way in ways]


@case((N,), "scatter.reduce scatter.value_reduce index_reduce.default put.default", long=33)
def other_scatters(x):
    base, index = x.new_ones(3), _positions(x, 3)
    return (
        base.scatter(0, index, x, reduce="add"),
        base.scatter(0, index, 2, reduce="multiply"),
        base.index_reduce(0, index, x, "amin"),
        base.put(index, x, accumulate=True),
    )


@case((N, 2), "_embedding_bag.default _embedding_bag_forward_only.default", least=1, long=33)
def bags(x):
    indices, offsets = torch.arange(x.shape[0]), torch.tensor([0, 0, 1])
    pooled = torch.ops.aten._embedding_bag_forward_only(x, indices, offsets, False, 1)[0]
    return torch.ops.aten._embedding_bag(x, indices, offsets)[0], pooled


@case((N,), "histc.default", is_static=True, dtypes=HALF_FIRST)
def histogram(x):
    return x.histc(256, 0, 1024)


@case((2, N), "nonzero_static.default", dtypes=DTYPES, is_static=True)
def first_nonzeros(x):
    return x.nonzero_static(size=5)


@case(
    (1, N, 4, 6, 6),
    "avg_pool3d.default _adaptive_avg_pool3d.default",
    least=1,
    long=9,
    dtypes=WIDE,
    adds_up=True,
)
def averages_of_volumes(x):
    return F.avg_pool3d(x, 3, 2, 1), F.adaptive_avg_pool3d(x, (3, 4, 2))


@case(
    (1, N, 4, 6, 6),
    "max_pool3d.default max_pool3d_with_indices.default",
    least=1,
    long=9,
    beyond_xnnpack=("NaN",),
    beyond_portable=("NaN",),
)
def maxima_of_volumes(x):
    return F.max_pool3d(x, 2), *F.max_pool3d(x, 3, 1, return_indices=True)


@case((N, 2, 4, 5), "adaptive_max_pool2d.default adaptive_max_pool3d.default", least=1, long=9)
def adaptive_maxima(x):
    return F.adaptive_max_pool2d(x, (2, 3)), F.adaptive_max_pool3d(x, (1, 3, 2))


@case((N, 8), "unfold_backward.default", least=1, long=33, is_static=True, adds_up=True)
def overlapping_frames(x):
    return torch.ops.aten.unfold_backward(x, [3 * x.shape[0] + 5], 0, 8, 3)


@case((2, N), "signbit.default copysign.Tensor copysign.Scalar angle.default", dtypes=DTYPES[:-1])
def signs(x):
    numbers = x[0].where(x[0] == x[0], 1)
    return numbers.signbit(), x[1].copysign(numbers), x.copysign(-0.0), x.angle()


@case((2, N), "fmax.default fmin.default", dtypes=DTYPES)
def larger_and_smaller(x):
    return x[0].fmax(x[1]), x[0].fmin(x[1])


@case((2, N), "round.decimals exp2.default erfc.default hypot.default rrelu.default ldexp.Tensor")
def small_functions(x):
    steps = _positions(x, 9) - 4
    rounded = (steps * 0.37).to(x.dtype).round(decimals=1)
    return rounded, x.exp2(), x.erfc(), x[0].hypot(x[1]), F.rrelu(x), x.ldexp(steps)


@case((2, 3, N), "addbmm.default addmv.default dist.default", least=1, adds_up=True)
def products(x):
    ones = x.new_ones(3)
    return ones.addbmm(x, x.mT * 0.5, beta=2), ones.addmv(x[0], x[1, 0]), x[0].dist(x[1] * 0.5)


@case((N, 4), "bilinear.default", least=1, adds_up=True)
def bilinear(x, w):
    return F.bilinear(x, x * 0.5, w(3, 4, 4), w(3))


@case((N, 4), "nms", least=1, long=33, dtypes=WIDE, is_static=True)
def suppression(x):
    corners = _positions(x.T, 7).T[:, :2].to(x.dtype)
    return nms(torch.cat([corners, corners + 4], 1), x[:, 0], 0.3)


@case((1, 2, N, 6), "roi_align", least=1, long=9, dtypes=(*WIDE, torch.float16))
def regions(x):
    boxes = torch.tensor([[0, 0.5, 0, 3, 1], [0, 20, 20, 30, 30]], dtype=x.dtype)
    # For a sample outside the image, torchvision itself multiplies the first pixel by 0.
    pooled = roi_align(x.masked_fill(torch.arange(6) == 0, 1), boxes, 1, 1.0, 1)
    # It also makes a NaN of an infinity whose neighbour has the weight 0.
    return pooled.where(pooled.isfinite(), 9)


@case((N, 40), "unfold_backward.default", least=1, long=33, is_static=True, adds_up=True)
def frames_that_overlap_many_others(x):
    return torch.ops.aten.unfold_backward(x, [2 * x.shape[0] + 38], 0, 40, 2)


@case((2, N), "sort.stable", least=1, long=2100, dtypes=(torch.float32, torch.float16))
def long_sort(x):
    return x.sort(stable=True, dim=1), x.sort(stable=True, dim=1, descending=True)


@case((1, 2, N, 4), "deform_conv2d", least=1, long=9, dtypes=WIDE, is_static=True, adds_up=True)
def deformed(x, w):
    offsets = (_positions(x, 7) - 3.3).to(x.dtype).repeat(1, 2, 1, 1)[..., 1:]
    return deform_conv2d(x, offsets, w(2, 2, 1, 2))


@case((N, 4), "_grouped_mm.default", least=1, long=33, dtypes=FLOATS[:1], adds_up=True)
def grouped_products(x, w):
    ends = (torch.arange(1, 4) * x.shape[0] // 3).int()
    if x.dtype == torch.float64:
        # For the exact result. PyTorch has no such kernel.
        return torch.cat(list(map(torch.mm, x.tensor_split(ends[:2].tolist()), w(3, 4, 4))))
    return F.grouped_mm(x, w(3, 4, 4), offs=ends)


@case((N,), "bincount.default", dtypes=WIDE, adds_up=True)
def counts(x):
    # For no values, PyTorch gives integers even with weights.
    return _positions(x, 3).bincount(minlength=4), _positions(x, 7).bincount(x).to(x.dtype)


def _named(*names):
    return " ".join(name for name in table._OURS if any(part in name for part in names))


@case((2, N), _named("shift"), dtypes=(torch.int64, torch.int32, torch.uint8))
def shifts(x):
    bits = (_positions(x, 73) - 3).to(x.dtype)
    return x << 3, x >> 70, x << bits, x >> bits, 5 << bits, 99 >> bits


@case((N,), _named("_window"), least=1, long=33, dtypes=WIDE, is_static=True)
def windows(x):
    settings = {"hamming": (0.6, 0.3), "kaiser": (5.0,), "blackman": (), "bartlett": ()}
    return [
        getattr(torch, f"{name}_window")(x.shape[0], *(False, *more)[:given], dtype=x.dtype)
        for name, more in settings.items()
        for given in range(len(more) + 2)
    ]


def _are_spread(x, uniform, *normal):
    is_inside = ((uniform >= 2) & (uniform < 3)).all()
    fit = (abs(one.mean() - 5) < 0.7 and 1.4 < one.std() < 2.6 for one in normal)
    return is_inside and (x.numel() < 300 or all(fit))


@case((N,), _named("normal", "uniform"), allows=_are_spread, dtypes=WIDE)
def spread_draws(x):
    means, spreads = torch.full_like(x, 5), torch.full_like(x, 2)
    drawn = [torch.normal(*pair) for pair in ((means, 2.0), (5.0, spreads), (means, spreads))]
    sized = torch.normal(5.0, 2.0, x.shape, dtype=x.dtype)
    return x.clone().uniform_(2, 3), x.clone().normal_(5, 2), sized, *drawn


@case(
    (6, N),
    "add_a_sample_to_batches add_a_row_to_products",
    least=1,
    long=9,
    dtypes=FLOATS[:1],
    is_static=True,
    adds_up=True,
)
def selected_rows(x, w):
    rows = x[x[:, 0] > 0][None]
    return F.conv1d(rows.transpose(0, 1), w(2, 1, 1)), rows.mT @ rows, rows.mT.tanh().softmax(-1)


@case((2, N), "complex polar angle abs view_as_real view_as_complex", dtypes=WIDE, least=1)
def complex_parts(x):
    z = torch.complex(x[0], x[1])
    paired = torch.view_as_complex(torch.stack([x[0], x[1]], 1))
    return (
        z.angle(),
        z.abs(),
        torch.view_as_real(paired),
        torch.polar(x[0], _positions(x[0], 7).to(x.dtype)).real,
        z,
    )


@case((2, N), "_to_copy _conj", dtypes=WIDE, long=33)
def complex_joined_to_reals(x):
    z, whole = torch.complex(x[0], x[1]), _positions(x[0], 7)
    return torch.view_as_real(torch.cat([z.conj(), whole, whole > 2, x[0]]).to(torch.complex128))


@case((2, N), dtypes=WIDE, long=33)
def complex_beside_reals(x):
    z = torch.complex(x[0], x[1])
    zeros = torch.zeros_like(z, dtype=x.dtype)
    return (_positions(x[0], 7) * (1 + 2j)).imag + z.conj_physical().imag, zeros


def _finite_complex(x):
    """PyTorch has its own rules for the parts of a complex infinity or NaN, as `1 / 0` gives."""
    x = x.where(x.isfinite() & (x != 0), 1)
    return torch.complex(x[0], x[1].clamp(-1, 1))


@case((2, N), "div reciprocal tanh tan", dtypes=WIDE, long=33)
def complex_quotients(x):
    z = _finite_complex(x)
    return [torch.view_as_real(one) for one in (z.tanh(), (z * 1j).tan(), z.flip(0) / z, 1 / z)]


@case((2, N), "sigmoid", dtypes=WIDE, long=33)
def complex_sigmoid(x):
    return torch.view_as_real(_finite_complex(x.clamp(-600, 600)).sigmoid())


@case(
    (2, N),
    "_fft_r2c _fft_c2c _fft_c2r",
    least=2,
    long=33,
    dtypes=WIDE,
    is_static=True,
    adds_up=True,
)
def transforms(x):
    spectrum = torch.fft.fft(torch.complex(x[0], x[1]))
    return torch.view_as_real(spectrum), torch.fft.irfft(torch.fft.rfft(x) * 1j)


# Draws. A result is held to what PyTorch could have drawn.


def _are_possible(x, uniform, plain, normal, times, flags, kept):
    is_scaled = (kept == 0) | (kept == 2)
    in_range = all(((one >= 0) & (one < 1)).all() for one in (uniform, plain))
    is_varied = x.numel() < 100 or all(0.3 < one.double().mean() < 0.7 for one in (uniform, flags))
    return (
        in_range and is_varied and normal.isfinite().all() and (times > 0).all() & is_scaled.all()
    )


@case(
    (N,),
    "rand_like.default randn_like.default exponential.default bernoulli.default bernoulli.p",
    long=30_000,
    allows=_are_possible,
)
def draws(x):
    halves = torch.full_like(x, 0.5)
    flags = halves.bernoulli() / 2 + halves.bernoulli(0.5) / 2
    uniform = torch.rand_like(x), torch.rand(x.shape, dtype=x.dtype)
    kept = F.dropout(halves * 2, 0.5, training=True)
    return *uniform, torch.randn_like(x), halves.clone().exponential_(), flags, kept


def _use_every_bit(x, small, large):
    in_range = ((small >= -3) & (small < 4)).all() and (large >= 0).all()
    bits = [(large >> bit & 1).double().mean() for bit in range(62)]
    return in_range and (x.numel() < 100 or all(0.3 < share < 0.7 for share in bits))


@case((N,), "randint.low randint.default", allows=_use_every_bit, dtypes=FLOATS[:1])
def whole_draws(x):
    return torch.randint(-3, 4, x.shape), torch.randint(2**62, x.shape)


def _have_a_share(x, *drawn):
    return all((one < x.shape[1]).all() and (x.abs().gather(1, one) > 0).all() for one in drawn)


@case((2, N), "multinomial.default", least=1, long=33, allows=_have_a_share)
def sampled(x):
    return torch.multinomial(x.abs(), 1), torch.multinomial(x.abs(), 3, True)
