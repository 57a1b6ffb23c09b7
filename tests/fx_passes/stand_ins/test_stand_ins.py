"""Operators that have no kernel, written with others. A program holds a whole family."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
from harness import (
    BACKENDS,
    assert_matches_everywhere,
    calls,
    checked,
    decisions,
    export,
    instructions,
    module,
    pure,
)
from parameterized import parameterized
from torch import nn
from torch.export import Dim

from unclone.backends import Runner, UncloneError, lower

NAN, INF = float("nan"), float("inf")
LENGTH = Dim("length", min=3, max=40)


def with_ties(*lengths):
    """Few distinct values, and all the special ones. The rows lie along the last dimension."""
    all_calls = [((x * 2).round(),) for length in lengths for (x,) in calls((3, length), count=1)]
    for (x,) in all_calls[1:]:
        x[0, 1], x[1, 0], x[1, -1], x[2, -1] = NAN, INF, -INF, NAN
    return all_calls


def boxes(*counts):
    all_calls = []
    for seed, count in enumerate(counts):
        torch.manual_seed(seed)
        corners = torch.rand(count, 2) * 8
        sides = torch.cat([corners, corners + 1 + torch.rand(count, 2) * 5], 1)
        all_calls.append((sides, torch.randperm(count).float(), torch.randint(3, (count,))))
    return all_calls


def stood_in(lowered):
    return {d.op for d in decisions(lowered, "rewritten") if "no kernel for" in d.reason}


def _ordering(x):
    return (
        x.sort(stable=True, dim=-1),
        x.sort(stable=True, dim=0, descending=True),
        x.nan_to_num(0, 9, -9).long().argsort(stable=True, dim=1, descending=True),
        x.kthvalue(2).values,
        x.median(1).values,
        x.nanmedian(),
    )


def _searching(x):
    ordered = x.nan_to_num(0).sort().values
    return (
        torch.searchsorted(ordered, x[:, :2].contiguous()),
        torch.searchsorted(ordered[0], x, right=True, out_int32=True),
        torch.unique(ordered, return_inverse=True, return_counts=True),
    )


def _running(x):
    sizes = x.hypot(x.flip(0))
    return x.cumprod(1), (x > 0).int().add(1).cumprod(1), x.cummax(1), x.logcumsumexp(1), sizes


def _scattering(x):
    index = (x.nan_to_num(0, 0, 0).abs().long() % 2).contiguous()
    return [
        x[:, :2].scatter_reduce(1, index, x, how, include_self=own)
        for how, own in zip(
            ("sum", "prod", "mean", "amax", "amin"), (False, True) * 3, strict=False
        )
    ]


@parameterized.expand(
    [
        (function.__name__, function, names, backend)
        for function, names in (
            (_ordering, "sort argsort kthvalue median nanmedian"),
            (_searching, "sort searchsorted _unique2"),
            (_running, "cumprod cummax logcumsumexp hypot"),
            (_scattering, "scatter_reduce"),
        )
        for backend in BACKENDS
    ]
)
@pytest.mark.long
def test_with_ties_special_values_and_a_dynamic_length(_, function, names, backend):
    lowered = checked(pure(function), with_ties(7, 40, 3, 33), [{1: LENGTH}], backend=backend)
    assert stood_in(lowered) == {f"aten.{name}" for name in names.split()}


def test_overloads_without_a_kernel_also_in_place():
    def forward(x):
        index = torch.tensor([1, 0, 1])
        return x.clone().scatter_(0, index, 2.0, reduce="multiply"), x.clone().round_(decimals=1)

    checked(pure(forward), calls((3,)), backend="portable")


def test_the_record_names_the_line():
    def forward(x):
        return x.cumprod(0)

    lowered = checked(pure(forward), calls((5,)), backend="portable")
    (decision,) = (d for d in lowered.report.decisions if "no kernel for cumprod" in d.reason)
    assert "test_stand_ins.py" in str(decision.source)


def test_operators_with_a_kernel_are_left_as_they_are():
    def forward(x):
        return x.topk(2), x.cumsum(0), torch.fft.irfft(torch.fft.rfft(x) * 2)

    lowered = checked(pure(forward), calls((8,)), backend="portable")
    assert not stood_in(lowered)
    assert instructions(lowered).count("topk") == 1 and "select_copy" not in instructions(lowered)


@parameterized.expand(BACKENDS)
def test_pools(backend):
    def forward(x):
        return (
            F.max_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0), ceil_mode=True),
            F.max_pool3d(x, 2, dilation=(2, 1, 1), return_indices=True),
            F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool3d(x[0], 2, divisor_override=3),
            F.adaptive_avg_pool3d(x, (2, 3, 7)),
            F.adaptive_max_pool3d(x, (2, 4, 3), return_indices=True),
            F.adaptive_max_pool1d(x[0, 0], 3),
        )

    all_calls = [calls((batch, 2, 5, 8, 7))[0] for batch in (2, 3)]
    checked(pure(forward), all_calls, [{0: Dim("batch", min=1, max=3)}], backend=backend)


@parameterized.expand([("sum", None), ("mean", 2), ("max", 2)])
def test_bags_of_which_some_are_empty(mode, padding):
    bag = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=padding)
    model = module(lambda self, *given: self.bag(*given), bag=bag)
    given = ([1, 2, 4, 5, 8], [0, 2, 2]), ([2, 2, 7], [0, 2, 3]), ([0, 3, 3], [0, 0, 0])
    all_calls = [tuple(map(torch.tensor, pair)) for pair in given]
    checked(model, all_calls, [{0: LENGTH}], backend="portable")


@parameterized.expand([(torch.float32,), (torch.float16,), (torch.float64,)])
def test_indices_behind_the_last_offset_count_as_in_pytorch(dtype):
    def bags(_, table, indices, offsets, factors):
        def bag(table=table, mode="sum", **more):
            bagged = torch.nn.functional.embedding_bag
            return bagged(indices, table, offsets, mode=mode, include_last_offset=True, **more)

        return (
            *(bag(mode=m, padding_idx=p) for m in ("sum", "mean", "max") for p in (None, 1)),
            bag(table[:, ::2]),
            bag(per_sample_weights=factors[0]),
            bag(per_sample_weights=factors.view(6, 2)[:, 0]),
        )

    table, factors = (torch.randint(1, 9, shape).to(dtype) for shape in ((9, 4), (2, 6)))
    all_calls = [
        (table, torch.tensor([0, 1, 2, 5, 8, 3]), torch.tensor(offsets), factors)
        for offsets in ([0, 2, 6], [0, 2, 4], [0, 3, 3], [0, 0, 0])
    ]
    checked(module(bags), all_calls, backend="portable")


def _arithmetic(x, y):
    z, w = torch.complex(x, y), torch.polar(y.abs() + 1, x)
    rotated = torch.view_as_complex(x.view(3, 4, 2)) * w[:, :4].conj()
    mixed = ((z - 2j) / w + z.exp() * (1 + 1j)).sum(0)
    return torch.view_as_real(rotated).flatten(1), mixed, z.angle(), (z @ w.T).abs(), (x * 1j).imag


def _transforms(x, y):
    spectrum = torch.fft.fft2(torch.complex(x, y), norm="ortho")
    return (
        torch.fft.ifft(spectrum, 5, 0),
        torch.fft.irfft2(torch.fft.rfft2(x) * 1j),
        torch.fft.fftn(y),
    )


@parameterized.expand(
    [(_arithmetic, "portable"), (_transforms, "portable"), (_arithmetic, "xnnpack")]
)
@pytest.mark.slow
@pytest.mark.long
def test_complex_numbers(function, backend):
    assert stood_in(checked(pure(function), calls((3, 8), (3, 8)), backend=backend))


def test_a_complex_operator_whose_kernel_takes_only_reals():
    model = pure(lambda x: torch.fft.rfft(x).sin().cumsum(0).abs())
    assert stood_in(checked(model, calls((3, 8))))


@parameterized.expand(
    [
        ("arithmetic", lambda z: (1 - z * 0.25) / (2 - 1j)),
        ("through_hypot", lambda z: (z**1.5).log()),
        ("inverse_fft", lambda z: torch.fft.irfft(z, 3)),
    ]
)
def test_complex_numbers_meet_python_numbers_in_a_branch(_, function):
    def forward(x):
        return torch.cond(x.sum() > 0, lambda x: function(x * (1 + 2j)).abs(), torch.sin, (x,))

    checked(pure(forward), [(torch.rand(2, 3) * sign,) for sign in (1, -1, 2)], backend="portable")


@pytest.mark.slow
def test_complex_numbers_beside_a_donated_input_whose_example_is_transposed():
    model = pure(lambda x: torch.fft.rfft(x.add_(1)).abs())
    lowered = lower(export(model, (torch.randn(4, 2).T,)), donate=[0])
    assert_matches_everywhere(lowered, model, calls((2, 4)))


@pytest.mark.slow
@pytest.mark.long
def test_a_filter_on_the_spectrum_of_any_length_with_state():
    def forward(self, sound):
        spectrum = torch.stft(sound, 16, 6, window=self.window, return_complex=True)
        self.noise.lerp_(spectrum.abs().mean(-1, keepdim=True), 0.5)
        quieter = torch.polar((spectrum.abs() - self.noise * 0.1).relu(), spectrum.angle())
        return torch.istft(quieter, 16, 6, window=self.window)

    model = module(forward, window=torch.hann_window(16), noise=torch.zeros(9, 1))
    all_calls = [calls((length,))[0] for length in (50, 100, 33)]
    checked(model, all_calls, [{0: Dim.DYNAMIC(min=32, max=100)}])


@parameterized.expand(BACKENDS)
@pytest.mark.slow
def test_box_suppression_needs_no_check_of_the_count(backend):
    def forward(sides, scores, classes):
        kept = torchvision.ops.batched_nms(sides, scores, classes, 0.2)
        return kept, sides[torchvision.ops.nms(sides, scores, 0.3)]

    lowered = checked(pure(forward), boxes(9, 40, 3), [{0: LENGTH}] * 3, backend=backend)
    assert stood_in(lowered) == {"torchvision.nms"}


@parameterized.expand([(1,), (2,)])
def test_box_suppression_of_one_or_two(count):
    def forward(sides, scores, _):
        return torchvision.ops.nms(sides, scores, 0.01), scores.unique()

    checked(pure(forward), boxes(count, count, count), backend="portable")


@pytest.mark.long
def test_box_suppression_of_those_that_pass_a_threshold_even_if_none_does():
    def forward(sides, scores, _):
        good = scores > 5
        kept = torchvision.ops.nms(sides[good], scores[good], 0.3)
        regions = F.pad(sides[good][kept], (1, 0))
        return kept, torchvision.ops.roi_align(sides[None, None], regions, 2)

    all_calls = boxes(12, 12)
    all_calls.append((all_calls[0][0], torch.zeros(12), all_calls[0][2]))
    checked(pure(forward), all_calls, backend="portable")


@parameterized.expand([(2, True, "xnnpack"), (-1, False, "portable")])
@pytest.mark.slow
@pytest.mark.long
def test_regions_of_which_some_reach_outside(ratio, aligned, backend):
    def forward(features, regions):
        return torchvision.ops.roi_align(features, regions, (2, 3), 0.8, ratio, aligned)

    all_calls = [
        (calls((2, 3, 7, len(sides) + 4))[0][0], torch.cat([classes[:, None] % 2, sides - 2], 1))
        for sides, _, classes in boxes(5, 12, 3)
    ]
    checked(
        pure(forward), all_calls, [{3: Dim("width", min=3, max=20)}, {0: LENGTH}], backend=backend
    )


def test_sampling_follows_the_shares():
    def forward(shares):
        return torch.multinomial(shares, 500, True), torch.multinomial(shares.expand(500, 5), 3)

    shares = torch.tensor([0, 1, 6, 0, 3.0])
    runner = Runner(lower(export(pure(forward), (shares,))))
    drawn, without = (torch.cat(rows) for rows in zip(*map(runner, [shares] * 8), strict=True))
    for first in (drawn, without[:, 0]):
        # Six standard deviations.
        torch.testing.assert_close(first.bincount() / 4000, shares / 10, rtol=0, atol=0.047)
        assert set(first.tolist()) == {1, 2, 4}
    assert without.sort().values.unique(dim=0).tolist() == [[1, 2, 4]]


def test_all_that_is_refused_is_listed_at_once_with_its_line():
    def forward(x):
        inverse = torch.linalg.inv(x)
        sums = torch.fft.fft(x).logcumsumexp(0).real
        return inverse, sums, x.lgamma(), x.digamma(), x.i0(), x.erfinv(), x.mode(), x.sort()

    with pytest.raises(UncloneError) as refusal:
        lower(export(pure(forward), calls((3, 3))[0]))
    expected = {"inv": 1, "logcumsumexp": 2}
    expected |= dict.fromkeys("lgamma digamma i0 erfinv mode".split(), 3)
    for name, offset in expected.items():
        line = forward.__code__.co_firstlineno + offset
        assert re.search(f"{name}.* at .*test_stand_ins.py:{line}", str(refusal.value)), (
            refusal.value
        )
    assert "sort" not in str(refusal.value)


def test_a_refusal_names_nothing_that_lowers():
    def lowers(x):
        image, ones = x.expand(2, 2, 3, 3), torch.ones(2)
        return (
            F.batch_norm(image, ones * 0, ones) + F.instance_norm(image),
            F.scaled_dot_product_attention(x[None], x[None], x[None]),
            F.cosine_similarity(x, F.dropout(x, training=False).flip(0)),
            x.diagonal_scatter(x[0]).int().isclose(x.int()),
        )

    def forward(x):
        return lowers(x), x.lgamma(), torch.linalg.inv(x)

    checked(pure(lowers), calls((3, 3)))
    with pytest.raises(UncloneError) as refusal:
        lower(export(pure(forward), calls((3, 3))[0]))
    lines = set(map(int, re.findall(r"test_stand_ins.py:(\d+)", str(refusal.value))))
    assert lines == {forward.__code__.co_firstlineno + 1}, refusal.value
    assert "lgamma" in str(refusal.value)
